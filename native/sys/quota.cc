#include "sys/quota.h"

#include <fcntl.h>
#include <linux/dqblk_xfs.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <linux/quota.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <string_view>

#include "sys/error.h"
#include "sys/fd.h"
#include "sys/project.h"

#ifndef SYS_quotactl_fd
#define SYS_quotactl_fd 443
#endif

namespace sys::quota {
namespace {

constexpr uint64_t kBlockBytes = 512;
constexpr const char* kMarkName = "trusted.volready.project";

bool control(int fd, unsigned command, uint32_t projectId, void* data) {
  return TEMP_FAILURE_RETRY(syscall(SYS_quotactl_fd, fd, QCMD(command, PRJQUOTA), projectId, data)) == 0;
}

std::string hex(const void* data, size_t size) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (unsigned char byte : std::string_view(static_cast<const char*>(data), size)) {
    text += {kDigits[byte >> 4], kDigits[byte & 15]};
  }
  return text;
}

// XFS fills f_fsid with the device number, which changes from one attachment to the next.
std::string xfsUuid(int fd) {
  // struct xfs_fsop_geom_v1, whose header comes with xfsprogs and not with the kernel.
  struct Geometry {
    std::array<uint64_t, 8> before;
    std::array<uint8_t, 16> uuid;
    std::array<uint64_t, 4> after;
  } geometry{};
  if (ioctl(fd, _IOR('X', 100, Geometry), &geometry) != 0) throw Error{"XFS_IOC_FSGEOMETRY", errno};
  return hex(geometry.uuid.data(), geometry.uuid.size());
}

struct statx statOf(int fd) {
  struct statx status {};
  if (statx(fd, "", AT_EMPTY_PATH, STATX_INO | STATX_BTIME, &status) != 0) throw Error{"statx", errno};
  return status;
}

// Inode numbers are reused at once, so a directory that was made anew must be told apart some other way.
std::string inodeIdentity(int fd, const struct statx& status) {
  long generation = 0;
  if (ioctl(fd, FS_IOC_GETVERSION, &generation) != 0) generation = status.stx_btime.tv_nsec;
  return std::to_string(status.stx_ino) + "." + std::to_string(generation);
}

std::optional<std::string> markOf(int fd) {
  std::array<char, 256> value{};
  const ssize_t size = fgetxattr(fd, kMarkName, value.data(), value.size());
  if (size >= 0) return std::string(value.data(), size);
  if (errno == ENODATA || errno == EOPNOTSUPP) return std::nullopt;
  throw Error{"getxattr", errno};
}

void flush(int fd) {
  if (fsync(fd) != 0) throw Error{"fsync", errno};
}

Fd openDirectory(int at, const char* path) {
  const int fd = openat(at, path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  if (fd < 0) throw Error{"open", errno};
  return Fd(fd);
}

}  // namespace

State state(int fd) {
  fs_quota_statv status{};
  status.qs_version = FS_QSTATV_VERSION1;
  if (!control(fd, Q_XGETQSTATV, 0, &status)) return {.error = errno};
  return {.counting = (status.qs_flags & FS_QUOTA_PDQ_ACCT) != 0,
          .enforcing = (status.qs_flags & FS_QUOTA_PDQ_ENFD) != 0};
}

Counters counters(int fd, uint32_t projectId) {
  fs_disk_quota quota{};
  // For an ID that was never used, XFS answers ENOENT and ext4 zeros.
  if (!control(fd, Q_XGETQUOTA, projectId, &quota) && errno != ENOENT) throw Error{"quotactl", errno};
  return {.bytes = (quota.d_bcount + quota.d_rtbcount) * kBlockBytes,
          .inodes = quota.d_icount,
          .limitBytes = quota.d_blk_hardlimit * kBlockBytes,
          .limitInodes = quota.d_ino_hardlimit,
          .hasSoftLimit = quota.d_blk_softlimit != 0 || quota.d_ino_softlimit != 0};
}

void setLimits(int fd, uint32_t projectId, uint64_t bytes, uint64_t inodes) {
  // The limits of project 0 are the defaults of every other project.
  if (projectId == 0) throw Error{"quotactl", EINVAL};
  fs_disk_quota quota{};
  quota.d_version = FS_DQUOT_VERSION;
  quota.d_flags = FS_PROJ_QUOTA;
  quota.d_fieldmask = FS_DQ_BHARD | FS_DQ_BSOFT | FS_DQ_IHARD | FS_DQ_ISOFT;
  quota.d_id = projectId;
  quota.d_blk_hardlimit = (bytes + kBlockBytes - 1) / kBlockBytes;
  quota.d_ino_hardlimit = inodes;
  if (!control(fd, Q_XSETQLIM, projectId, &quota)) throw Error{"quotactl", errno};
}

Directory describe(int fd) {
  struct statfs filesystem {};
  if (fstatfs(fd, &filesystem) != 0) throw Error{"statfs", errno};
  const struct statx status = statOf(fd);
  const auto type = static_cast<uint32_t>(filesystem.f_type);
  const bool hasProjects = type == XFS_SUPER_MAGIC || type == EXT4_SUPER_MAGIC;

  Directory directory;
  directory.device = makedev(status.stx_dev_major, status.stx_dev_minor);
  directory.filesystem = "type-" + std::to_string(type);
  if (hasProjects || type == BTRFS_SUPER_MAGIC || type == TMPFS_MAGIC) {
    directory.filesystem =
        type == XFS_SUPER_MAGIC ? xfsUuid(fd) : hex(&filesystem.f_fsid, sizeof filesystem.f_fsid);
    directory.inode = inodeIdentity(fd, status);
  }
  if (hasProjects) {
    const Project project = getProject(fd);
    directory.projectId = project.id;
    directory.inherits = project.inherits;
    // Read after the ID: the mark is set before a root gets its ID, so none is missed.
    directory.mark = markOf(fd);
  }
  return directory;
}

Directory describe(const std::string& path) {
  return describe(openDirectory(AT_FDCWD, path.c_str()).get());
}

std::optional<uint32_t> parentProjectId(int fd) {
  if ((statOf(fd).stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0) return std::nullopt;
  return getProject(openDirectory(fd, "..").get()).id;
}

void setMark(int fd, const std::optional<std::string>& mark) {
  if (mark) {
    if (fsetxattr(fd, kMarkName, mark->data(), mark->size(), 0) != 0) throw Error{"setxattr", errno};
  } else if (fremovexattr(fd, kMarkName) != 0 && errno != ENODATA) {
    throw Error{"removexattr", errno};
  }
  flush(fd);
}

void clearProject(int fd) {
  check("FS_IOC_FSSETXATTR", setProject(fd, {}));
  flush(fd);
}

bool tryLock(int fd) {
  if (flock(fd, LOCK_EX | LOCK_NB) == 0) return true;
  if (errno != EWOULDBLOCK && errno != EINTR) throw Error{"flock", errno};
  return false;
}

void unlock(int fd) {
  if (flock(fd, LOCK_UN) != 0) throw Error{"flock", errno};
}

}  // namespace sys::quota
