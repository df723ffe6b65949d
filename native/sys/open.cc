#include "sys/open.h"

#include <fcntl.h>
#include <linux/openat2.h>
#include <sys/syscall.h>

#include <array>
#include <climits>
#include <csignal>

#include "sys/inode.h"
#include "sys/thread.h"

namespace sys {
namespace {

template <typename Call>
int adopt(Fd& out, Call call) {
  const long fd = attempt(call);
  if (fd < 0) return static_cast<int>(-fd);
  out = Fd(static_cast<int>(fd));
  return 0;
}

// O_NOATIME is for the file's owner and root; anyone else still gets to read.
template <typename Open>
int adoptSparingAtime(Fd& out, int flags, Open open) {
  const int error = adopt(out, [&] { return open(flags | O_NOATIME); });
  return error == EPERM ? adopt(out, [&] { return open(flags); }) : error;
}

bool hasOpenat2() {
  static const bool present = syscall(SYS_openat2, -1, "", nullptr, 0) != 0 && errno == EINVAL;
  return present;
}

}  // namespace

int openDirectory(int parent, const char* name, Fd& out) {
  return adoptSparingAtime(out, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC, [&](int flags) -> long {
    if (!hasOpenat2()) return openat(parent, name, flags);
    open_how how{.flags = static_cast<uint64_t>(flags), .mode = 0, .resolve = RESOLVE_NO_XDEV};
    return syscall(SYS_openat2, parent, name, &how, sizeof how);
  });
}

int pin(int parent, const char* name, Fd& out) {
  return adopt(out, [&] { return openat(parent, name, O_PATH | O_NOFOLLOW | O_CLOEXEC); });
}

int pinTrustedDirectory(const char* path, Fd& out) {
  return adopt(out, [&] { return open(path, O_PATH | O_DIRECTORY | O_CLOEXEC); });
}

int reopenForReading(int pinned, Fd& out) {
  const std::string path = procPath(pinned);
  return adoptSparingAtime(out, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC,
                           [&](int flags) { return open(path.c_str(), flags); });
}

int readDirectory(int fd, std::span<char> buffer, size_t& filled) {
  const long size = attempt([&] { return syscall(SYS_getdents64, fd, buffer.data(), buffer.size()); });
  filled = std::max(size, 0L);
  return size < 0 ? static_cast<int>(-size) : 0;
}

int rewindAndReadDirectory(int fd, std::span<char> buffer, size_t& filled) {
  const long size = attempt([&] {
    return lseek(fd, 0, SEEK_SET) < 0 ? -1 : syscall(SYS_getdents64, fd, buffer.data(), buffer.size());
  });
  filled = std::max(size, 0L);
  return size < 0 ? static_cast<int>(-size) : 0;
}

int seekDirectory(int fd, int64_t position) {
  return errorOf([&] { return lseek(fd, position, SEEK_SET); });
}

int readLink(int parent, const char* name, std::string& target) {
  std::array<char, PATH_MAX> buffer;
  const long size = attempt([&] { return readlinkat(parent, name, buffer.data(), buffer.size()); });
  if (size < 0) return static_cast<int>(-size);
  target.assign(buffer.data(), size);
  return 0;
}

int readFile(const char* path, std::string& content) {
  Fd file;
  if (const int error = adopt(file, [&] { return open(path, O_RDONLY | O_CLOEXEC); })) return error;
  std::array<char, 16384> buffer;
  for (content.clear();;) {
    const long size = attempt([&] { return read(file.get(), buffer.data(), buffer.size()); });
    if (size <= 0) return static_cast<int>(-size);
    content.append(buffer.data(), size);
  }
}

int takeReadLease(int fd) {
  // A writer's arrival is signalled. The default, SIGIO, would kill us; SIGURG is ignored.
  if (fcntl(fd, F_SETSIG, SIGURG) != 0) return errno;
  return errorOf([&] { return fcntl(fd, F_SETLEASE, F_RDLCK); });
}

bool isLeaseIntact(int fd) {
  return fcntl(fd, F_GETLEASE) == F_RDLCK;
}

}  // namespace sys
