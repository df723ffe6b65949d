#include "sys/inode.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>

#include <array>
#include <charconv>

#include "sys/fd.h"
#include "sys/open.h"
#include "sys/thread.h"

namespace sys {
namespace {

constexpr long kFchmodat2 = 452;  // The same on x86-64 and arm64; older headers lack it.

int atFlags(Target target) {
  return target.kind == Target::Kind::kNamed ? AT_SYMLINK_NOFOLLOW : AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH;
}

// Times are dear. Asking for one can send NFS to its server, and from Linux 6.13 it makes the inode's next
// write take a fine-grained stamp, which all cores share. FUSE makes a second round trip for the birth time.
unsigned fieldsFor(Target target, Freshness freshness) {
  unsigned fields =
      STATX_TYPE | STATX_MODE | STATX_NLINK | STATX_UID | STATX_GID | STATX_INO | STATX_BLOCKS | STATX_MNT_ID;
  if (target.kind != Target::Kind::kNamed) fields |= STATX_SIZE | STATX_CTIME | STATX_MTIME;
  if (target.kind == (freshness == Freshness::kCached ? Target::Kind::kOpen : Target::Kind::kPinned)) {
    fields |= STATX_BTIME;
  }
  return fields;
}

uint64_t nanoseconds(const statx_timestamp& time) {
  return static_cast<uint64_t>(time.tv_sec) * std::nano::den + time.tv_nsec;
}

// qemu-user 7.2 passes STATX_MNT_ID on in the mask, but leaves the field zero (host_to_target_statx).
int mountIdThroughProc(Target target, uint64_t& id) {
  constexpr std::string_view kField = "\nmnt_id:\t";
  Fd pinned;
  std::string info;
  if (target.kind == Target::Kind::kNamed) {
    if (const int error = pin(target.fd, target.name, pinned)) return error;
  }
  const std::string path = "/proc/self/fdinfo/" + std::to_string(pinned ? pinned.get() : target.fd);
  if (const int error = readFile(path.c_str(), info)) return error == ENOENT ? ENOSYS : error;
  const size_t at = info.find(kField);
  if (at == std::string::npos) return ENOSYS;
  return std::from_chars(&info[at + kField.size()], &info.back(), id).ec == std::errc() ? 0 : ENOSYS;
}

// Picks the variant of an xattr call that reaches the target: by descriptor, or by a path with or
// without its last link followed.
template <typename ByFd, typename ByPath, typename... Args>
long xattrCall(Target target, ByFd byFd, ByPath following, ByPath notFollowing, Args... args) {
  if (target.kind == Target::Kind::kOpen) return attempt([&] { return byFd(target.fd, args...); });
  if (target.kind == Target::Kind::kPinned) {
    return attempt([&] { return following(procPath(target.fd).c_str(), args...); });
  }
  if (enterDirectory(target.fd)) return attempt([&] { return notFollowing(target.name, args...); });
  const std::string path = procPath(target.fd) + '/' + target.name;
  return attempt([&] { return notFollowing(path.c_str(), args...); });
}

int chmodThroughProc(int fd, uint32_t mode) {
  if (!isWorker()) return errorOf([&] { return ::chmod(procPath(fd).c_str(), mode); });
  // Kept open until the worker ends, as resolving /proc/self/fd anew costs more than the chmod.
  thread_local Fd descriptors;
  if (!descriptors) descriptors = Fd(::open("/proc/thread-self/fd", O_PATH | O_DIRECTORY | O_CLOEXEC));
  if (!descriptors) return errno == ENOENT ? ENOSYS : errno;
  return errorOf([&] { return fchmodat(descriptors.get(), std::to_string(fd).c_str(), mode, 0); });
}

}  // namespace

int stat(Target target, Stat& out, Freshness freshness) {
  int flags = atFlags(target) | AT_NO_AUTOMOUNT;
  if (freshness == Freshness::kCached) flags |= AT_STATX_DONT_SYNC;
  if (freshness == Freshness::kFromServer) flags |= AT_STATX_FORCE_SYNC;
  const unsigned fields = fieldsFor(target, freshness);
  struct statx raw;
  if (const int error = errorOf([&] { return statx(target.fd, target.name, flags, fields, &raw); })) {
    return error;
  }
  out = {.id = {makedev(raw.stx_dev_major, raw.stx_dev_minor), raw.stx_ino},
         .mountId = raw.stx_mnt_id,
         .blocks = raw.stx_blocks,
         .size = raw.stx_size,
         .changedNs = nanoseconds(raw.stx_ctime),
         .modifiedNs = nanoseconds(raw.stx_mtime),
         .bornNs = (raw.stx_mask & STATX_BTIME) != 0 ? nanoseconds(raw.stx_btime) : 0,
         .mode = raw.stx_mode,
         .uid = raw.stx_uid,
         .gid = raw.stx_gid,
         .links = raw.stx_nlink,
         .isMountRoot = (raw.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0,
         .isImmutable = (raw.stx_attributes & (STATX_ATTR_IMMUTABLE | STATX_ATTR_APPEND)) != 0};
  // Before Linux 5.8, and where the C library stands in for statx, nothing would show a bind mount.
  if ((raw.stx_attributes_mask & STATX_ATTR_MOUNT_ROOT) == 0) return ENOSYS;
  return out.mountId == 0 ? mountIdThroughProc(target, out.mountId) : 0;
}

int chown(Target target, uint32_t uid, uint32_t gid) {
  return errorOf([&] { return fchownat(target.fd, target.name, uid, gid, atFlags(target)); });
}

bool canChmodByName() {
  // A seccomp filter may answer anything, so only the real call's complaint about its flags counts.
  static const bool present = syscall(kFchmodat2, -1, "", 0, ~0U) != 0 && errno == EINVAL;
  return present;
}

int chmod(Target target, uint32_t mode) {
  if (target.kind == Target::Kind::kOpen) return errorOf([&] { return fchmod(target.fd, mode); });
  if (target.kind == Target::Kind::kPinned && !canChmodByName()) return chmodThroughProc(target.fd, mode);
  return errorOf([&] { return syscall(kFchmodat2, target.fd, target.name, mode, atFlags(target)); });
}

int getXattr(Target target, const char* name, std::string& value) {
  // The kernel allocates and zeroes as much as is offered, so start small.
  for (const size_t room : {size_t{128}, size_t{65536}}) {
    value.resize(room);
    const long size = xattrCall(target, fgetxattr, getxattr, lgetxattr, name, value.data(), room);
    value.resize(std::max(size, 0L));
    if (size != -ERANGE) return size < 0 ? static_cast<int>(-size) : 0;
  }
  return ERANGE;
}

int setXattr(Target target, const char* name, std::string_view value) {
  return static_cast<int>(
      -xattrCall(target, fsetxattr, setxattr, lsetxattr, name, value.data(), value.size(), 0));
}

int removeXattr(int fd, const char* name) {
  return errorOf([&] { return fremovexattr(fd, name); });
}

std::string procPath(int fd) {
  return "/proc/self/fd/" + std::to_string(fd);
}

}  // namespace sys
