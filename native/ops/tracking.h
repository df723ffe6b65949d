// What tracking reads from, and writes to, the top directory of a volume. Failures throw sys::Error.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ops/root/root.h"
#include "sys/mounts/filesystem.h"
#include "sys/quota/project.h"
#include "sys/quota/quota.h"

namespace ops::tracking {

// Set while the tree's project IDs are incomplete.
constexpr const char* kTaggingXattr = "trusted.volready.project";
// Says that volready gave the root its ID, or found that it could not, for a volume that outlives its record.
constexpr const char* kOwnerXattr = "trusted.volready.tagged";

struct QuotaState {
  sys::quota::State state;
  int error = 0;  // Why the kernel would not say.
};

struct Facts {
  uint64_t device = 0;
  // These two survive a remount. `inode` is empty where the filesystem has no such identity, and
  // `filesystem` then names only its type.
  std::string filesystem;
  std::string inode;
  std::string realPath;
  sys::FilesystemStat statfs;
  sys::Project project;
  std::optional<std::string> mark;
  std::optional<std::string> ownerMark;
  QuotaState quota;
  // Absent at the root of a mount, where ".." leads elsewhere.
  std::optional<uint32_t> parentProjectId;
  std::optional<sys::quota::Counters> counters;
};

// With `detached`, the root of a mount that has no block device is reached through a clone of the mount, so
// that a call that hangs there cannot make its unmount fail.
std::shared_ptr<Root> openDirectory(const std::string& trustedPrefix, const std::vector<std::string>& names,
                                    bool detached);
QuotaState quotaStateOf(int fd);
Facts inspect(int fd);

// Both are durable when they return.
void setMark(int fd, const char* name, const std::optional<std::string>& value);
void clearProject(int fd);

// src/platform/native/quota.ts says what these two give.
std::string stampOf(const std::string& path);
std::vector<std::string> subdirectoriesOf(const std::string& path);

}  // namespace ops::tracking
