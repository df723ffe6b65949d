// Calls on a whole filesystem, and advisory locks on its directories. Each int is 0 or errno.
#pragma once

#include <cstdint>
#include <string>

namespace sys {

struct FilesystemStat {
  uint64_t blockSize = 0;
  uint64_t blocks = 0;
  uint64_t freeBlocks = 0;
  uint64_t availableBlocks = 0;
  uint64_t inodes = 0;
  uint64_t freeInodes = 0;
  bool readOnly = false;
  bool isNfs = false;
  // Bytes that name this filesystem on any mount, or none where it has no such name.
  std::string lastingId;
  // f_type and f_fsid.
  uint32_t type = 0;
  std::string id;
};

// How far a walk can believe what a filesystem says. One that is not known gets the least trust.
struct Storage {
  // Its errnos, inode numbers and attributes come from a server or a cache, and are only hints.
  bool isRemote = true;
  bool isNfs = false;
  // A listing gives the inode number that stat does.
  bool listsTrueInodes = false;
  bool hasSubvolumes = false;
};

Storage storageOf(int fd);
int statFilesystem(int fd, FilesystemStat& out);
// Tells apart the inodes that have had one number.
int readGeneration(int fd, long& out);
int syncInode(int fd);
int syncFilesystem(int fd);

// A tree lock is a read lock on one far-off byte of a directory. Nobody can write-lock a directory, so it
// blocks no workload, unlike flock. It is seen across users and namespaces, and ends with its descriptor.
enum class TreeLock : uint8_t { kWritingHere, kWritingBelow };
int lockTree(int fd, TreeLock kind);
void unlockTree(int fd);
bool isLockedByOthers(int fd, TreeLock kind);

}  // namespace sys
