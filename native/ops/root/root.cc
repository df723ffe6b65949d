#include "ops/root/root.h"

#include <fcntl.h>
#include <sys/xattr.h>

#include "ops/label.h"
#include "ops/root/idmap.h"
#include "sys/error.h"
#include "sys/open.h"
#include "sys/thread.h"

namespace ops {
namespace {

constexpr const char* kMarkXattr = "trusted.volready.pending";
constexpr const char* kSharedMarkXattr = "user.volready.pending";
constexpr const char* kSharedWriterXattr = "user.volready.writer";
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

void writeXattr(int fd, const char* name, const std::optional<std::string>& value) {
  const int error = value ? sys::setXattr(sys::Target::open(fd), name, *value) : sys::removeXattr(fd, name);
  if (error != ENODATA) sys::check(value ? "mark" : "unmark", error);
}

// An ACL's xattr is a header, and then entries that each begin with a tag: see linux/posix_acl_xattr.h.
bool hasNamedAcl(sys::Target target) {
  constexpr size_t kHeaderBytes = 4;
  constexpr size_t kEntryBytes = 8;
  constexpr char kNamedUser = 0x02;
  constexpr char kNamedGroup = 0x08;
  for (const char* name : {"system.posix_acl_access", "system.posix_acl_default"}) {
    int error = 0;
    const std::string acl = readXattr(target, name, error).value_or("");
    for (size_t at = kHeaderBytes; at < acl.size(); at += kEntryBytes) {
      if (acl[at] == kNamedUser || acl[at] == kNamedGroup) return true;
    }
  }
  return false;
}

void inspectAncestor(const Ancestor& above, RootFacts& facts) {
  const int fd = above.fd.get();
  const sys::Stat stat = statOf(fd, sys::Freshness::kCached);
  sys::FilesystemStat filesystem = facts.filesystem;
  // Each btrfs subvolume has a device number and an ID of its own.
  if (stat.id.dev != facts.stat.id.dev) sys::check("statfs", sys::statFilesystem(fd, filesystem));
  facts.ancestors.push_back({above.levels, stat, filesystem.lastingId});

  const auto read = [&](int& error) {
    return readXattr(sys::Target::open(fd), filesystem.isNfs ? kSharedMarkXattr : kMarkXattr, error);
  };
  int error = 0;
  auto mark = read(error);
  // NFS caches an xattr that exists until it learns that the inode has changed.
  if (mark && filesystem.isNfs) {
    statOf(fd, sys::Freshness::kFromServer);
    mark = read(error);
  }
  if (mark) facts.marksAbove.push_back(std::move(*mark));
  if (sys::isLockedByOthers(fd, sys::TreeLock::kWritingHere)) facts.otherWriters.push_back(realPathOf(fd));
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
  describe(locate(facts, sys::MountTable::Update::kIfChanged).list, facts);
  return facts;
}

RootFacts Root::lock() {
  RootFacts facts;
  lockedAbove_ = locate(facts, sys::MountTable::Update::kReread).list;
  // A lock on a file would collide with the workload's own, and one inode needs no order.
  if (isDirectory_) sys::check("lock", sys::lockTree(fd(), sys::TreeLock::kWritingHere));
  for (const Ancestor& above : lockedAbove_) {
    sys::check("lock", sys::lockTree(above.fd.get(), sys::TreeLock::kWritingBelow));
  }
  describe(lockedAbove_, facts);
  return facts;
}

Ancestors Root::locate(RootFacts& facts, sys::MountTable::Update how) const {
  facts.stat = statOf(fd(), sys::Freshness::kCached);
  facts.realPath = realPathOf(fd());
  facts.surroundings = sys::MountTable::shared().around(facts.stat.mountId, facts.realPath, how);
  if (!isDirectory_) return {};
  Ancestors ancestors = openAncestors(fd(), facts.surroundings);
  const bool isSettled = !ancestors.wasMisled || how == sys::MountTable::Update::kReread;
  return isSettled ? std::move(ancestors) : locate(facts, sys::MountTable::Update::kReread);
}

// Locks, then marks, then the root itself: the reverse of the order in which a writer finishes with them.
void Root::describe(const std::vector<Ancestor>& ancestors, RootFacts& facts) const {
  const auto target = isDirectory_ ? sys::Target::open(fd()) : sys::Target::pinned(fd());
  sys::check("statfs", sys::statFilesystem(fd(), facts.filesystem));
  // Another node may have changed the root since this one cached its attributes.
  if (facts.filesystem.isNfs) statOf(fd(), sys::Freshness::kFromServer);

  if (isDirectory_) {
    if (sys::isLockedByOthers(fd(), sys::TreeLock::kWritingHere) ||
        sys::isLockedByOthers(fd(), sys::TreeLock::kWritingBelow)) {
      facts.otherWriters.push_back(facts.realPath);
    }
    facts.mark = readXattr(target, kMarkXattr, facts.markError);
    if (int error = 0; facts.markError == 0 || facts.markError == ENODATA) {
      facts.lastMapping = readXattr(target, kMappingXattr, error);
    }
    // Only a local filesystem is ever mapped, and a server would be asked twice for nothing.
    facts.hasNamedAcl = !facts.filesystem.lastingId.empty() && hasNamedAcl(target);
    if (facts.filesystem.isNfs) facts.sharedMark = readXattr(target, kSharedMarkXattr, facts.sharedMarkError);
    if (int error = 0; facts.sharedMark) facts.sharedWriter = readXattr(target, kSharedWriterXattr, error);
    for (const Ancestor& above : ancestors) inspectAncestor(above, facts);
  }
  facts.stat = statOf(fd());
  facts.stat.bornNs = statOf(fd(), sys::Freshness::kCached).bornNs;
  facts.label = readXattr(target, kLabelXattr, facts.labelError);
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

void Root::setSharedMark(const std::optional<std::string>& mark) const {
  writeXattr(fd(), kSharedMarkXattr, mark);
}

std::optional<std::string> Root::swapSharedWriter(const std::optional<std::string>& writer) const {
  const auto create = [&] {
    return fsetxattr(fd(), kSharedWriterXattr, writer->data(), writer->size(), XATTR_CREATE);
  };
  if (writer && sys::errorOf(create) == 0) return std::nullopt;
  statOf(fd(), sys::Freshness::kFromServer);
  int error = 0;
  auto previous = readXattr(sys::Target::open(fd()), kSharedWriterXattr, error);
  writeXattr(fd(), kSharedWriterXattr, writer);
  return previous;
}

void Root::dropSetgid() const {
  sys::check("chmod", sys::chmod(sys::Target::open(fd()), statOf(fd()).permissions() & ~S_ISGID));
}

void Root::setLastMapping(const std::optional<std::string>& mapping) const {
  writeXattr(fd(), kMappingXattr, mapping);
  sys::check("fsync", sys::syncInode(fd()));
}

uint64_t Root::addModeBits(uint32_t bits) const {
  sys::check("chmod", sys::chmod(sys::Target::open(fd()), statOf(fd()).permissions() | bits));
  return statOf(fd(), sys::Freshness::kFromServer).changedNs;
}

void Root::mapMount(sys::IdSwap users, sys::IdSwap groups) {
  sys::Fd mapped = replaceWithMappedMount(fd(), realPathOf(fd()), users, groups);
  unlock();
  fd_ = std::move(mapped);
}

}  // namespace ops
