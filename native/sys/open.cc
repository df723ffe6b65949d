#include "sys/open.h"

#include <fcntl.h>
#include <linux/openat2.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>

#include <algorithm>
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

int pinByHandle(int mountFd, int type, std::initializer_list<uint32_t> words, Fd& out) {
  // struct file_handle
  struct {
    uint32_t bytes;
    int type;
    std::array<uint32_t, 3> words;
  } handle{static_cast<uint32_t>(words.size() * sizeof(uint32_t)), type, {}};
  std::ranges::copy(words, handle.words.begin());
  return adopt(out, [&] { return syscall(SYS_open_by_handle_at, mountFd, &handle, O_PATH | O_CLOEXEC); });
}

int pinBlockDevice(uint64_t number, Fd& out) {
  const std::string link =
      "/sys/dev/block/" + std::to_string(major(number)) + ':' + std::to_string(minor(number));
  std::string name;
  if (const int error = readLink(AT_FDCWD, link.c_str(), name)) return error;
  name.erase(0, name.rfind('/') + 1);
  // A container's own /dev lacks the disks that were attached after it started, so the chart adds the node's.
  for (const char* directory : {"/dev/", "/host/dev/"}) {
    Fd node;
    struct stat facts {};
    if (pin(AT_FDCWD, (directory + name).c_str(), node) != 0 || fstat(node.get(), &facts) != 0) continue;
    if (!S_ISBLK(facts.st_mode) || facts.st_rdev != number) continue;
    out = std::move(node);
    return 0;
  }
  return ENOENT;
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
