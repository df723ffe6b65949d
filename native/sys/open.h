// Ways to get a descriptor, and what only a descriptor can do. Each returns 0 or errno.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

#include "sys/fd.h"

namespace sys {

// Opens a directory for listing without touching its atime. ENOTDIR or ELOOP for anything else, and
// EXDEV for a mount point where openat2 is allowed; elsewhere the caller must compare mount IDs.
int openDirectory(int parent, const char* name, Fd& out);
// Holds on to whatever has the name, a symlink included, without opening it.
int pin(int parent, const char* name, Fd& out);
// The same by a file handle of at most three words, which needs CAP_DAC_READ_SEARCH. The kernel answers
// ESTALE for an inode that is gone, but also for one that it failed to read.
int pinByHandle(int mountFd, int type, std::initializer_list<uint32_t> words, Fd& out);
// Holds on to the node of the block device with this number, without opening it.
int pinBlockDevice(uint64_t number, Fd& out);
// The one call that follows symlinks: for the part of a path that the operator vouches for.
int pinTrustedDirectory(const char* path, Fd& out);
// Opens a pinned inode, known to be a regular file or a disk, without waiting for leases.
int reopenForReading(int pinned, Fd& out);

int readDirectory(int fd, std::span<char> buffer, size_t& filled);
// The same from the start, with no wait between the seek and the read.
int rewindAndReadDirectory(int fd, std::span<char> buffer, size_t& filled);
int seekDirectory(int fd, int64_t position);
int readLink(int parent, const char* name, std::string& target);
int readFile(const char* path, std::string& content);

// While a read lease is intact, nobody has the file open for writing. Closing the file ends it.
int takeReadLease(int fd);
bool isLeaseIntact(int fd);

}  // namespace sys
