#include "ops/root/remount.h"

#include <fcntl.h>
#include <sys/mount.h>
#include <sys/statvfs.h>

#include <thread>

#include "sys/error.h"
#include "sys/inode.h"
#include "sys/mounts/mount_api.h"
#include "sys/mounts/mount_point.h"
#include "sys/mounts/remount.h"
#include "sys/open.h"
#include "sys/thread.h"

namespace ops {
namespace {

using namespace std::chrono_literals;
using sys::Fd;
using sys::Target;

constexpr const char* kLabel = "security.selinux";

// Names a directory across mounts. The device number would not, on btrfs.
std::pair<uint64_t, uint64_t> identityOf(int fd) {
  sys::Stat stat;
  struct statvfs filesystem = {};
  sys::check("stat", sys::stat(Target::pinned(fd), stat));
  sys::check("statfs", sys::errorOf([&] { return fstatvfs(fd, &filesystem); }));
  return {filesystem.f_fsid, stat.id.ino};
}

// The mount table holds the device's name as the driver saw it. Here that name may be another disk's.
Fd openDevice(const Remount& remount) {
  Fd pinned;
  Fd device;
  struct stat source = {};
  sys::check("open of the device",
             sys::descriptorOf([&] { return open(remount.source.c_str(), O_PATH | O_CLOEXEC); }, pinned));
  sys::check("stat", sys::errorOf([&] { return fstat(pinned.get(), &source); }));
  const bool isSame = S_ISBLK(source.st_mode) && remount.device.value_or(source.st_rdev) == source.st_rdev;
  sys::check("open of the device", isSame ? sys::reopenForReading(pinned.get(), device) : ENODEV);
  return device;
}

// A symlink or a missing name on the way gives nothing.
Fd pinBelow(int root, const std::vector<std::string>& names) {
  Fd at;
  sys::check("open", sys::pin(root, ".", at));
  for (const std::string& name : names) {
    Fd next;
    if (sys::pin(at.get(), name.c_str(), next) != 0) return {};
    at = std::move(next);
  }
  return at;
}

// Files that are made under a context get no label on disk, and CRI-O may skip its relabel where the top
// directory has the pod's label. So that directory gets the label that files without one show, which is no
// pod's. It is on disk before any such file is, since the superblock is flushed before a context is set.
class Unlabelling {
 public:
  void apply(int root, const Remount& remount) {
    std::string unlabelled;
    sys::check("read", sys::readFile("/sys/fs/selinux/initial_contexts/file", unlabelled));
    unlabel(root, {}, unlabelled);
    for (const auto& names : remount.subPaths) unlabel(root, names, unlabelled);
  }

  // A label that stays off costs one relabel, so a failure is not worth more than the one being reported.
  void undo(int root) const {
    for (const auto& [names, label] : before_) {
      if (const Fd entry = pinBelow(root, names)) sys::setXattr(Target::pinned(entry.get()), kLabel, label);
    }
  }

 private:
  void unlabel(int root, const std::vector<std::string>& names, const std::string& unlabelled) {
    const Fd entry = pinBelow(root, names);
    if (!entry) return;
    std::string label;
    sys::check("getxattr", sys::getXattr(Target::pinned(entry.get()), kLabel, label));
    if (label == unlabelled) return;
    const int error = sys::setXattr(Target::pinned(entry.get()), kLabel, unlabelled);
    // No file will be made in a read-only mount.
    if (error != EROFS) sys::check("setxattr", error);
    before_.emplace_back(names, label);
  }

  std::vector<std::pair<std::vector<std::string>, std::string>> before_;
};

class Remounter {
 public:
  explicit Remounter(const Remount& remount)
      : remount_(remount),
        device_(openDevice(remount)),
        point_(remount.path),
        identity_(identityOf(point_.pin().get())) {}

  // The new mount shares the old one's superblock, so it is ready before the old one goes.
  void keepContext() { attach(build(remount_.oldContext)); }

  // A context belongs to the superblock, which lives until the last mount of the device has gone.
  void changeContext() {
    // While nothing is lost yet: the kernel takes the new context, and the way back works.
    configure(remount_.newContext);
    build(remount_.oldContext);
    sys::check("open_tree", sys::cloneMount(point_.pin().get(), old_));
    // This also unmounts the copies in namespaces that get no propagation, which would keep the superblock.
    point_.remove();
    try {
      if (remount_.oldContext.empty()) unlabelling_.apply(old_.get(), remount_);
      old_ = Fd();
      attach(buildOnceFree(remount_.newContext));
    } catch (...) {
      putBack();
      throw;
    }
  }

 private:
  Fd configure(const std::string& context) const {
    std::vector<std::string> options = remount_.options;
    options.push_back("source=" + remount_.source);
    if (!context.empty()) options.push_back("context=" + context);
    Fd configuration;
    sys::check("fsconfig", sys::configureFilesystem(remount_.fsType, options, configuration));
    return configuration;
  }

  Fd build(const std::string& context) const {
    Fd mount;
    sys::check("fsmount", sys::mountFilesystem(configure(context).get(), remount_.attributes, mount));
    if (remount_.root != "/") {
      const Fd whole = std::exchange(mount, Fd());
      sys::check("open_tree", sys::bindDirectory(whole.get(), remount_.root, mount));
    }
    sys::check("stat of the new mount", identityOf(mount.get()) == identity_ ? 0 : ESTALE);
    return mount;
  }

  // A container that is being started holds a copy of every mount for a moment.
  Fd buildOnceFree(const std::string& context) const {
    for (auto pause = 4ms;; pause *= 2) {
      try {
        return build(context);
      } catch (const sys::Error& error) {
        if ((error.code != EINVAL && error.code != EBUSY) || pause > 1100ms) throw;
      }
      std::this_thread::sleep_for(pause);
    }
  }

  void attach(const Fd& mount) const {
    point_.put(mount.get());
    // It cannot fail on a mount that was just attached.
    sys::setPropagation(mount.get(), remount_.isShared ? MS_SHARED : MS_PRIVATE);
  }

  void putBack() {
    if (!old_) {
      old_ = buildOnceFree(remount_.oldContext);
      if (const auto& swaps = remount_.usersAndGroups) {
        Fd userNamespace;
        sys::check("clone", sys::makeUserNamespace(swaps->first, swaps->second, userNamespace));
        sys::check("mount_setattr", sys::mapIds(old_.get(), userNamespace.get()));
      }
    }
    attach(old_);
    unlabelling_.undo(old_.get());
  }

  const Remount& remount_;
  // A loop device, or one whose removal was deferred, would go with its last mount.
  Fd device_;
  sys::MountPoint point_;
  std::pair<uint64_t, uint64_t> identity_;
  // A copy of the mount as it was, attached nowhere.
  Fd old_;
  Unlabelling unlabelling_;
};

}  // namespace

void mountAnew(const Remount& remount) {
  Remounter remounter(remount);
  if (remount.newContext == remount.oldContext) {
    remounter.keepContext();
  } else {
    remounter.changeContext();
  }
}

}  // namespace ops
