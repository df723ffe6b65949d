// From linux/mount.h, which cannot be included beside the sys/mount.h of glibc 2.36.
#pragma once

#include <fcntl.h>
#include <sys/syscall.h>

#include <cstdint>

#include "sys/fd.h"
#include "sys/thread.h"

namespace sys {

constexpr unsigned kOpenTreeClone = 1;
constexpr unsigned kMoveFromEmptyPath = 4;
constexpr unsigned kRecursive = 0x8000;
constexpr uint64_t kMountAttrReadOnly = 1;
constexpr uint64_t kMountAttrIdmap = 0x100000;
constexpr unsigned kFsCloseOnExec = 1;
constexpr unsigned kFsconfigSetFlag = 0;
constexpr unsigned kFsconfigSetString = 1;
constexpr unsigned kFsconfigCreate = 6;

struct MountAttr {
  uint64_t set;
  uint64_t clear;
  uint64_t propagation;
  uint64_t userNamespace;
};

// Runs a call that gives a descriptor. This and the next two return 0 or errno.
template <typename Call>
int descriptorOf(Call call, Fd& out) {
  const long fd = attempt(call);
  if (fd < 0) return static_cast<int>(-fd);
  out = Fd(static_cast<int>(fd));
  return 0;
}

inline int cloneTree(int fd, const char* path, unsigned flags, Fd& out) {
  return descriptorOf(
      [&] { return syscall(SYS_open_tree, fd, path, AT_EMPTY_PATH | O_CLOEXEC | kOpenTreeClone | flags); },
      out);
}

inline int setAttributes(int mount, MountAttr attributes, unsigned flags = 0) {
  return errorOf([&] {
    return syscall(SYS_mount_setattr, mount, "", AT_EMPTY_PATH | flags, &attributes, sizeof attributes);
  });
}

}  // namespace sys
