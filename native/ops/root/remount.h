// Replacing the mount of a block device by a new one, which is how an ID mapping comes off and how an SELinux
// context changes. src/platform/tree/remount.ts says what callers can rely on.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "sys/mounts/idmap.h"

namespace ops {

struct Remount {
  // The mount as it is, from the mount table.
  std::string path;
  std::string fsType;
  std::string source;
  // Nothing for btrfs, whose mounts show a device number that no disk has.
  std::optional<uint64_t> device;
  std::string root;
  // Without the context.
  std::vector<std::string> options;
  uint32_t attributes = 0;
  bool isShared = false;
  std::optional<std::pair<sys::IdSwap, sys::IdSwap>> usersAndGroups;
  // Empty for none.
  std::string oldContext;
  std::string newContext;
  // Directories below the root whose labels on disk a runtime may take to vouch for all that they hold.
  std::vector<std::vector<std::string>> subPaths;
};

// It blocks, and throws sys::Error. The old mount is then in place, or else the path is gone.
void mountAnew(const Remount& remount);

}  // namespace ops
