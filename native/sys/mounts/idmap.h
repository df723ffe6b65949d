// ID-mapped and read-only copies of a mount, from Linux 5.12. Each call returns 0 or errno.
#pragma once

#include <cstdint>

#include "sys/fd.h"

namespace sys {

// Each of the two IDs shows as the other. Two equal IDs change nothing.
struct IdSwap {
  uint32_t first = 0;
  uint32_t second = 0;
};

// A user namespace, with no process in it, that swaps these IDs and leaves all others alone.
int makeUserNamespace(IdSwap users, IdSwap groups, Fd& out);
// A copy of the mount whose root `fd` is, attached nowhere. It ends with its descriptor.
int cloneMount(int fd, Fd& out);
// The same for any directory and the mounts below it. Nothing read through it gets a new access time.
int cloneReadOnly(int fd, Fd& out);
// EINVAL where the filesystem cannot be mapped, and EPERM where the mount is mapped already.
int mapIds(int clone, int userNamespace);
int attachMount(int clone, int parent, const char* name);

}  // namespace sys
