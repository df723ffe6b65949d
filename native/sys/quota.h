// Project quotas of XFS and ext4. Both answer the XFS flavour of quotactl, so there is one code path.
// Every `fd` is an open directory on the filesystem in question. Failures throw sys::Error.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace sys::quota {

struct State {
  bool counting = false;
  bool enforcing = false;
  int error = 0;  // Why the kernel would not say.
};

// A limit of 0 is no limit.
struct Counters {
  uint64_t bytes = 0;
  uint64_t inodes = 0;
  uint64_t limitBytes = 0;
  uint64_t limitInodes = 0;
  bool hasSoftLimit = false;
};

struct Directory {
  uint64_t device = 0;
  // These two survive a remount. `inode` is empty where the filesystem has no such identity, and
  // `filesystem` then names only its type.
  std::string filesystem;
  std::string inode;
  uint32_t projectId = 0;
  bool inherits = false;
  // Set while the tree's project IDs are incomplete.
  std::optional<std::string> mark;
};

struct LimitWarning {
  uint64_t device = 0;
  uint32_t projectId = 0;
  bool inodes = false;
};

State state(int fd);
Counters counters(int fd, uint32_t projectId);
void setLimits(int fd, uint32_t projectId, uint64_t bytes, uint64_t inodes);

Directory describe(int fd);
// Does not follow a symlink in the last name.
Directory describe(const std::string& path);
// Nothing at the root of a mount, where ".." leads elsewhere.
std::optional<uint32_t> parentProjectId(int fd);

// Both are durable when they return.
void setMark(int fd, const std::optional<std::string>& mark);
void clearProject(int fd);

// An exclusive flock that does not wait.
bool tryLock(int fd);
void unlock(int fd);

// A non-blocking socket, owned by the caller, on which the kernel reports writers that hit a hard limit.
int openLimitWarnings();
std::vector<LimitWarning> drainLimitWarnings(int socket);

}  // namespace sys::quota
