#include "sys/mounts/mount_point.h"

#include <sched.h>
#include <sys/mount.h>
#include <sys/stat.h>

#include <cstdio>
#include <functional>
#include <future>

#include "sys/error.h"
#include "sys/inode.h"
#include "sys/mounts/idmap.h"
#include "sys/mounts/mount_api.h"
#include "sys/mounts/mount_table.h"
#include "sys/open.h"

namespace sys {
namespace {

// Moves the calling thread into a mount namespace of its own, and empties that.
void leaveMounts() {
  Fd top;
  check("unshare", errorOf([] { return unshare(CLONE_NEWNS); }));
  check("open", pinTrustedDirectory("/", top));
  check("mount_setattr", setAttributes(top.get(), {0, 0, MS_PRIVATE, 0}, kRecursive));
  // In a chroot the mount above "/" may be shared, and would pass the unmount on to other namespaces. No path
  // leads to that mount, but a move of "/" onto itself is refused with ELOOP only if it is not shared.
  const int refusal = attachMount(top.get(), AT_FDCWD, "/");
  check("umount of /", refusal == ELOOP ? errorOf([] { return umount2("/", MNT_DETACH); }) : EINVAL);
}

// The kernel refuses to rename or remove a directory only if it is a mount point in the caller's namespace.
// So `call` runs on a thread that has no mounts, and reaches the directory through a descriptor. `prepare`
// runs on this thread once the other is ready, so that next to no time passes between the two.
void withoutMounts(
    const std::function<void()>& call, const std::function<void()>& prepare = [] {}) {
  std::promise<void> hasLeft;
  std::future<void> outcome;
  // Declared last: if `prepare` throws, the broken promise ends the thread before `outcome` waits for it.
  std::promise<void> isPrepared;
  outcome = std::async(std::launch::async, [&, prepared = isPrepared.get_future()]() mutable {
    try {
      leaveMounts();
      hasLeft.set_value();
    } catch (...) {
      hasLeft.set_exception(std::current_exception());
    }
    prepared.get();
    call();
  });
  hasLeft.get_future().get();
  prepare();
  isPrepared.set_value();
  outcome.get();
}

int removeDirectory(int parent, const std::string& name) {
  return errorOf([&] { return unlinkat(parent, name.c_str(), AT_REMOVEDIR); });
}

}  // namespace

// kubelet unstages no device that is mounted elsewhere, unless that path holds the whole of the staging path.
// With a prefix, a spare mount that was left behind keeps its disk from being detached under it.
MountPoint::MountPoint(const std::string& path)
    : directory_(parentOf(path)), name_(path.substr(path.rfind('/') + 1)), spareName_(".volready-" + name_) {
  check("open", pinTrustedDirectory(directory_.c_str(), parent_));
}

Fd MountPoint::pin() const {
  Fd root;
  check("open", sys::pin(parent_.get(), name_.c_str(), root));
  return root;
}

void MountPoint::put(int mount) const {
  // As kubelet and most drivers make it.
  constexpr mode_t kMode = 0750;
  const int parent = parent_.get();
  const char* spare = spareName_.c_str();
  refuseBindOntoItself();
  removeSpare();
  const auto rename = [&] {
    const int error = errorOf([&] { return renameat(parent, spare, parent, name_.c_str()); });
    if (error != ENOTDIR || !hasPlaceholder()) return check("rename", error);
    exchangeWithSpare();
    unlinkat(parent, spare, 0);
  };
  try {
    withoutMounts(rename, [&] {
      check("mkdir", errorOf([&] { return mkdirat(parent, spare, kMode); }));
      check("move_mount", attachMount(mount, parent, spare));
    });
  } catch (const Error&) {
    removeSpare();
    throw;
  }
  forgetSpare();
}

void MountPoint::remove() const {
  refuseBindOntoItself();
  removeSpare();
  try {
    withoutMounts([&] {
      check("mknod", errorOf([&] { return mknodat(parent_.get(), spareName_.c_str(), S_IFREG, 0); }));
      exchangeWithSpare();
      const int error = removeDirectory(parent_.get(), spareName_);
      if (error != 0) exchangeWithSpare();
      check("rmdir", error);
    });
  } catch (const Error&) {
    removeSpare();
    throw;
  }
}

void MountPoint::removeSpare() const {
  Stat spare;
  if (stat(Target::named(parent_.get(), spareName_.c_str()), spare) == ENOENT) return;
  if (unlinkat(parent_.get(), spareName_.c_str(), 0) == 0) return;
  const auto removeIt = [&] { return removeDirectory(parent_.get(), spareName_); };
  if (removeIt() != 0) withoutMounts([&] { check("rmdir", removeIt()); });
}

bool MountPoint::hasPlaceholder() const {
  Stat found;
  return stat(Target::named(parent_.get(), name_.c_str()), found) == 0 && found.isRegular() &&
         !found.isMountRoot;
}

void MountPoint::exchangeWithSpare() const {
  const int parent = parent_.get();
  check("rename", errorOf([&] {
          return renameat2(parent, spareName_.c_str(), parent, name_.c_str(), RENAME_EXCHANGE);
        }));
}

// The directory below such a mount is the volume itself, and an empty one could be removed.
void MountPoint::refuseBindOntoItself() const {
  Stat shown;
  Stat covered;
  Fd uncovered;
  if (stat(Target::named(parent_.get(), name_.c_str()), shown) == ENOENT) return;
  check("open_tree", cloneMount(parent_.get(), uncovered));
  check("stat", stat(Target::named(uncovered.get(), name_.c_str()), covered));
  check("rename", shown.isMountRoot && shown.id == covered.id ? EBUSY : 0);
}

// The table hears of no rename, so another thread may have listed the mount under its spare name.
void MountPoint::forgetSpare() const {
  MountTable& table = MountTable::shared();
  try {
    table.update();
    const auto listed = table.mountAt(directory_ + '/' + spareName_);
    if (listed && listed->mountPoint.ends_with(spareName_)) table.update(MountTable::Update::kReread);
  } catch (
      const Error&) {  // NOLINT(bugprone-empty-catch): the mount is in place, and a writer rereads the table.
  }
}

void probeMountPoints() {
  withoutMounts([] {});
}

}  // namespace sys
