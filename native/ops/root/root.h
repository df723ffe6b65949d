// The root of a tree, held open for a whole job, so that no later step depends on its path.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ops/root/ancestors.h"
#include "sys/fd.h"
#include "sys/inode.h"
#include "sys/mounts/filesystem.h"
#include "sys/mounts/idmap.h"

namespace ops {

// Thrown where a name after the trusted prefix is a symlink.
struct SymlinkInPath {
  size_t index;
  std::string target;
};

struct AncestorFacts {
  size_t levels;
  sys::Stat stat;
  std::string filesystemId;
};

struct RootFacts {
  sys::Stat stat;
  sys::FilesystemStat filesystem;
  std::string realPath;
  sys::Surroundings surroundings;
  std::optional<std::string> label;
  int labelError = 0;
  std::optional<std::string> mark;
  int markError = 0;
  std::optional<std::string> lastMapping;
  // Whether an access or default ACL of the root names a user or a group, which a mapping would swap too.
  bool hasNamedAcl = false;
  // Only on NFS: the mark that other nodes can see, and who set it.
  std::optional<std::string> sharedMark;
  int sharedMarkError = 0;
  std::optional<std::string> sharedWriter;
  std::vector<AncestorFacts> ancestors;
  std::vector<std::string> marksAbove;
  // Where others are writing: this directory, for a writer at or below it, or one above it.
  std::vector<std::string> otherWriters;
};

// Every method may block on the filesystem, and throws sys::Error.
class Root {
 public:
  Root(const std::string& trustedPrefix, const std::vector<std::string>& names);

  // Open for reading if it is a directory, and only pinned otherwise.
  [[nodiscard]] int fd() const { return fd_.get(); }
  [[nodiscard]] RootFacts inspect() const;

  // Locks the tree, and tells the directories above it. It then inspects, which finds other writers.
  RootFacts lock();
  void unlock();

  // Durable on return.
  void setMark(const std::string& mark) const;
  void clearMark() const;
  // Not durable by itself. Setting the mark syncs the same inode.
  void dropSetgid() const;

  // NFS has no trusted xattrs, and from version 4.2 has those of users. No text removes one.
  void setSharedMark(const std::optional<std::string>& mark) const;
  // Returns the writer that it replaces. Of two that come at once, one learns of the other.
  [[nodiscard]] std::optional<std::string> swapSharedWriter(const std::optional<std::string>& writer) const;
  void setLastMapping(const std::optional<std::string>& mapping) const;

  // Returns the root's new ctime, which tells the time by the storage's own clock.
  [[nodiscard]] uint64_t addModeBits(uint32_t bits) const;
  // From then on the root is seen through the new mount, and is not locked. See idmap.h.
  void mapMount(sys::IdSwap users, sys::IdSwap groups);

 private:
  Ancestors locate(RootFacts& facts, sys::MountTable::Update how) const;
  void describe(const std::vector<Ancestor>& ancestors, RootFacts& facts) const;

  sys::Fd fd_;
  bool isDirectory_ = false;
  std::vector<Ancestor> lockedAbove_;
};

}  // namespace ops
