#include "ops/root.h"

#include <fcntl.h>

#include "ops/idmap.h"
#include "ops/label.h"
#include "sys/error.h"
#include "sys/open.h"

namespace ops {
namespace {

constexpr const char* kMarkXattr = "trusted.volready.pending";
constexpr const char* kMappingXattr = "trusted.volready.mapping";

sys::Stat statOf(int fd, sys::Freshness freshness = sys::Freshness::kUsual) {
  sys::Stat stat;
  sys::check("stat", sys::stat(sys::Target::open(fd), stat, freshness));
  return stat;
}

std::string realPathOf(int fd) {
  std::string path;
  sys::check("readlink", sys::readLink(AT_FDCWD, sys::procPath(fd).c_str(), path));
  return path;
}

std::optional<std::string> readXattr(sys::Target target, const char* name, int& error) {
  std::string value;
  error = sys::getXattr(target, name, value);
  return error == 0 ? std::optional(value) : std::nullopt;
}

// The directories above this one on its mount, as far as the caller may read them.
std::vector<sys::Fd> openAncestors(int fd) {
  constexpr size_t kMostAncestors = 32;
  std::vector<sys::Fd> ancestors;
  for (sys::Fd parent; ancestors.size() < kMostAncestors; fd = ancestors.back().get()) {
    if (statOf(fd, sys::Freshness::kCached).isMountRoot) break;
    const int error = sys::openDirectory(fd, "..", parent);
    if (error == EMFILE || error == ENFILE) throw sys::Error("open", error);
    if (error != 0) break;
    ancestors.push_back(std::exchange(parent, {}));
  }
  return ancestors;
}

void inspectAncestors(const std::vector<sys::Fd>& ancestors, RootFacts& facts) {
  for (const sys::Fd& above : ancestors) {
    int error = 0;
    if (auto mark = readXattr(sys::Target::open(above.get()), kMarkXattr, error)) {
      facts.marksAbove.push_back(std::move(*mark));
    }
    if (sys::isLockedByOthers(above.get(), sys::TreeLock::kWritingHere)) {
      facts.otherWriters.push_back(realPathOf(above.get()));
    }
  }
}

}  // namespace

Root::Root(const std::string& trustedPrefix, const std::vector<std::string>& names) {
  sys::check("open", sys::pinTrustedDirectory(trustedPrefix.c_str(), fd_));
  isDirectory_ = true;
  for (size_t index = 0; index < names.size(); ++index) {
    sys::check("open", sys::pin(fd(), names[index].c_str(), fd_));
    const sys::Stat stat = statOf(fd(), sys::Freshness::kCached);
    isDirectory_ = stat.isDirectory();
    if (!stat.isSymlink()) continue;
    std::string target;
    sys::check("readlink", sys::readLink(fd(), "", target));
    throw SymlinkInPath{index, target};
  }
  if (isDirectory_) sys::check("open", sys::openDirectory(fd(), ".", fd_));
}

RootFacts Root::inspect() const {
  RootFacts facts;
  const auto target = isDirectory_ ? sys::Target::open(fd()) : sys::Target::pinned(fd());

  if (isDirectory_) {
    if (sys::isLockedByOthers(fd(), sys::TreeLock::kWritingHere) ||
        sys::isLockedByOthers(fd(), sys::TreeLock::kWritingBelow)) {
      facts.otherWriters.push_back(realPathOf(fd()));
    }
    facts.mark = readXattr(target, kMarkXattr, facts.markError);
    if (int error = facts.markError; error == 0 || error == ENODATA)
      facts.lastMapping = readXattr(target, kMappingXattr, error);
    if (lockedAbove_.empty()) inspectAncestors(openAncestors(fd()), facts);
    inspectAncestors(lockedAbove_, facts);
  }
  facts.stat = statOf(fd());
  facts.stat.bornNs = statOf(fd(), sys::Freshness::kCached).bornNs;
  facts.label = readXattr(target, kLabelXattr, facts.labelError);
  facts.realPath = realPathOf(fd());
  sys::check("statfs", sys::statFilesystem(fd(), facts.filesystem));
  sys::check("mountinfo", sys::readFile("/proc/self/mountinfo", facts.mountinfo));
  return facts;
}

void Root::lock(const std::string& widestPath) {
  // A lock on a file would collide with the workload's own, and one inode needs no order.
  if (!isDirectory_) return;
  sys::check("lock", sys::lockTree(fd(), sys::TreeLock::kWritingHere));
  sys::Fd widest;
  const bool reached = sys::pinTrustedDirectory(widestPath.c_str(), widest) == 0 &&
                       statOf(widest.get(), sys::Freshness::kCached).id == statOf(fd()).id;
  lockedAbove_ = openAncestors(reached ? widest.get() : fd());
  for (const sys::Fd& above : lockedAbove_)
    sys::check("lock", sys::lockTree(above.get(), sys::TreeLock::kWritingBelow));
}

void Root::unlock() {
  sys::unlockTree(fd());
  lockedAbove_.clear();
}

void Root::setMark(const std::string& mark) const {
  sys::check("mark", sys::setXattr(sys::Target::open(fd()), kMarkXattr, mark));
  sys::check("fsync", sys::syncInode(fd()));
}

void Root::clearMark() const {
  const int error = sys::removeXattr(fd(), kMarkXattr);
  if (error != ENODATA) sys::check("unmark", error);
}

void Root::dropSetgid() const {
  sys::check("chmod", sys::chmod(sys::Target::open(fd()), statOf(fd()).permissions() & ~S_ISGID));
  sys::check("fsync", sys::syncInode(fd()));
}

void Root::setLastMapping(const std::optional<std::string>& mapping) const {
  const int error = mapping ? sys::setXattr(sys::Target::open(fd()), kMappingXattr, *mapping)
                            : sys::removeXattr(fd(), kMappingXattr);
  if (error != ENODATA) sys::check("setxattr", error);
  sys::check("fsync", sys::syncInode(fd()));
}

uint64_t Root::addModeBits(uint32_t bits) const {
  sys::check("chmod", sys::chmod(sys::Target::open(fd()), statOf(fd()).permissions() | bits));
  return statOf(fd(), sys::Freshness::kFromServer).changedNs;
}

void Root::mapMount(sys::IdSwap users, sys::IdSwap groups) {
  const std::string path = realPathOf(fd());
  sys::Fd mapped = replaceWithMappedMount(fd(), path.substr(path.rfind('/') + 1), users, groups);
  unlock();
  fd_ = std::move(mapped);
}

}  // namespace ops
