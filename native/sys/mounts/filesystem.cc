#include "sys/mounts/filesystem.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "sys/mounts/xfs.h"
#include "sys/thread.h"

namespace sys {
namespace {

// XFS derives f_fsid from the device number, which changes when a disk is attached again.
std::string xfsUuid(int fd) {
  xfs::Geometry geometry{};
  if (xfs::readGeometry(fd, geometry) != 0) return {};
  return {geometry.uuid.data(), geometry.uuid.size()};
}

struct flock lockOf(TreeLock kind, short type) {
  constexpr off_t kFirstByte = 0x766f6c7265616400;  // "volread"
  return {.l_type = type,
          .l_whence = SEEK_SET,
          .l_start = kFirstByte + static_cast<off_t>(kind),
          .l_len = 1,
          .l_pid = 0};
}

}  // namespace

Storage storageOf(int fd) {
  constexpr uint32_t kZfsMagic = 0x2fc12fc1;
  struct statfs raw {};
  if (errorOf([&] { return fstatfs(fd, &raw); }) != 0) return {};
  switch (static_cast<uint32_t>(raw.f_type)) {
    case BTRFS_SUPER_MAGIC:
      return {.isRemote = false, .listsTrueInodes = true, .hasSubvolumes = true};
    case XFS_SUPER_MAGIC:
    case EXT4_SUPER_MAGIC:
    case F2FS_SUPER_MAGIC:
    case TMPFS_MAGIC:
      return {.isRemote = false, .listsTrueInodes = true};
    case OVERLAYFS_SUPER_MAGIC:
    case kZfsMagic:
      return {.isRemote = false};
    case NFS_SUPER_MAGIC:
      return {.isNfs = true};
    default:
      return {};
  }
}

int statFilesystem(int fd, FilesystemStat& out) {
  struct statfs raw {};
  if (const int error = errorOf([&] { return fstatfs(fd, &raw); })) return error;
  out = {.blockSize = static_cast<uint64_t>(raw.f_frsize),
         .blocks = raw.f_blocks,
         .freeBlocks = raw.f_bfree,
         .availableBlocks = raw.f_bavail,
         .inodes = raw.f_files,
         .freeInodes = raw.f_ffree,
         .readOnly = (raw.f_flags & ST_RDONLY) != 0,
         .isNfs = raw.f_type == NFS_SUPER_MAGIC,
         .lastingId = {},
         .type = static_cast<uint32_t>(raw.f_type),
         .id = {reinterpret_cast<const char*>(&raw.f_fsid), sizeof raw.f_fsid}};
  if (raw.f_type == XFS_SUPER_MAGIC) out.lastingId = xfsUuid(fd);
  if (raw.f_type == EXT4_SUPER_MAGIC || raw.f_type == BTRFS_SUPER_MAGIC) out.lastingId = out.id;
  return 0;
}

int readGeneration(int fd, long& out) {
  return errorOf([&] { return ioctl(fd, FS_IOC_GETVERSION, &out); });
}

int syncInode(int fd) {
  const int error = errorOf([&] { return fsync(fd); });
  // Filesystems whose metadata is always written through have no fsync for directories.
  return error == EINVAL ? 0 : error;
}

int syncFilesystem(int fd) {
  return errorOf([&] { return syncfs(fd); });
}

int lockTree(int fd, TreeLock kind) {
  struct flock lock = lockOf(kind, F_RDLCK);
  return errorOf([&] { return fcntl(fd, F_OFD_SETLK, &lock); });
}

void unlockTree(int fd) {
  struct flock everything {};
  everything.l_type = F_UNLCK;
  fcntl(fd, F_OFD_SETLK, &everything);
}

bool isLockedByOthers(int fd, TreeLock kind) {
  struct flock lock = lockOf(kind, F_WRLCK);
  // A wider lock is some other program's.
  return fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK && lock.l_len > 0 && lock.l_len <= 2;
}

}  // namespace sys
