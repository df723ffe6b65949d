#include "sys/quota/quota.h"

#include <linux/dqblk_xfs.h>
#include <linux/quota.h>
#include <unistd.h>

#include "sys/thread.h"

namespace sys::quota {
namespace {

constexpr long kQuotactlFd = 443;  // The same on x86-64 and arm64; older headers lack it.
constexpr uint64_t kBlockBytes = 512;

int control(int fd, unsigned command, uint32_t projectId, void* data) {
  return errorOf([&] { return syscall(kQuotactlFd, fd, QCMD(command, PRJQUOTA), projectId, data); });
}

}  // namespace

int readState(int fd, State& out) {
  fs_quota_statv status{};
  status.qs_version = FS_QSTATV_VERSION1;
  const int error = control(fd, Q_XGETQSTATV, 0, &status);
  out = {.counting = (status.qs_flags & FS_QUOTA_PDQ_ACCT) != 0,
         .enforcing = (status.qs_flags & FS_QUOTA_PDQ_ENFD) != 0};
  return error;
}

int readCounters(int fd, uint32_t projectId, Counters& out) {
  fs_disk_quota quota{};
  const int error = control(fd, Q_XGETQUOTA, projectId, &quota);
  out = {.bytes = (quota.d_bcount + quota.d_rtbcount) * kBlockBytes,
         .inodes = quota.d_icount,
         .limitBytes = quota.d_blk_hardlimit * kBlockBytes,
         .limitInodes = quota.d_ino_hardlimit};
  // For an ID that was never used, XFS answers ENOENT and ext4 zeros.
  return error == ENOENT ? 0 : error;
}

int setLimits(int fd, uint32_t projectId, uint64_t bytes, uint64_t inodes) {
  // The limits of project 0 are the defaults of every other project.
  if (projectId == 0) return EINVAL;
  fs_disk_quota quota{};
  quota.d_version = FS_DQUOT_VERSION;
  quota.d_flags = FS_PROJ_QUOTA;
  quota.d_fieldmask = FS_DQ_BHARD | FS_DQ_BSOFT | FS_DQ_IHARD | FS_DQ_ISOFT;
  quota.d_id = projectId;
  quota.d_blk_hardlimit = (bytes + kBlockBytes - 1) / kBlockBytes;
  quota.d_ino_hardlimit = inodes;
  return control(fd, Q_XSETQLIM, projectId, &quota);
}

}  // namespace sys::quota
