// Mounting a block device in steps, none of which shows in the mount table but the last. Each call returns
// 0 or errno.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "sys/fd.h"

namespace sys {

// Gives the kernel a filesystem's type and its options, each `key` or `key=value`. It opens no device.
int configureFilesystem(const std::string& type, const std::vector<std::string>& options, Fd& out);
// A mount, attached nowhere, with these MOUNT_ATTR_ flags. It shares the superblock that the device may have
// already: EINVAL if that has another SELinux context. The configuration cannot be used again.
int mountFilesystem(int configuration, uint32_t attributes, Fd& out);
// A bind mount of a directory in such a mount. It too is attached nowhere.
int bindDirectory(int mount, const std::string& path, Fd& out);
// Of an attached mount: MS_SHARED, MS_SLAVE or MS_PRIVATE.
int setPropagation(int mount, uint64_t propagation);

}  // namespace sys
