#include "sys/service.h"

#include <fcntl.h>
#include <malloc.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdio>

#include "sys/error.h"
#include "sys/fd.h"
#include "sys/inode.h"

namespace sys {
namespace {

// The same on x86-64 and arm64, and missing from older headers.
constexpr long kOpenat2 = 437;
constexpr long kQuotactlFd = 443;

// Makes the call with arguments that cannot be valid. Only a kernel that has it looks at them.
bool hasCall(long number) {
  const long result = syscall(number, -1, nullptr, 0, 0);
  return result >= 0 || (errno != ENOSYS && errno != EPERM);
}

bool hasMountId() {
  struct statx status {};
  return statx(AT_FDCWD, "/", AT_STATX_DONT_SYNC, STATX_MNT_ID, &status) == 0 &&
         (status.stx_mask & STATX_MNT_ID) != 0;
}

}  // namespace

Peer peerOf(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) throw Error{"getsockopt", errno};
  return {.pid = peer.pid, .uid = peer.uid};
}

void sendDatagram(std::string_view address, std::string_view text) {
  sockaddr_un target{};
  target.sun_family = AF_UNIX;
  if (address.size() > sizeof target.sun_path) throw Error{"sendto", ENAMETOOLONG};
  address.copy(target.sun_path, address.size());
  if (address.starts_with('@')) target.sun_path[0] = '\0';
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + address.size());

  const Fd sender{socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)};
  if (sender.get() < 0) throw Error{"socket", errno};
  const auto* name = reinterpret_cast<const sockaddr*>(&target);
  if (sendto(sender.get(), text.data(), text.size(), MSG_NOSIGNAL, name, size) < 0)
    throw Error{"sendto", errno};
}

bool tryLockFile(int fd) {
  if (flock(fd, LOCK_EX | LOCK_NB) == 0) return true;
  if (errno == EWOULDBLOCK) return false;
  throw Error{"flock", errno};
}

void exchangeNames(const char* one, const char* other) {
  if (syscall(SYS_renameat2, AT_FDCWD, one, AT_FDCWD, other, RENAME_EXCHANGE) != 0)
    throw Error{"renameat2", errno};
}

void unlockFile(int fd) {
  if (flock(fd, LOCK_UN) != 0) throw Error{"flock", errno};
}

void trimHeap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

KernelFeatures probeKernel() {
  return {
      .openat2 = hasCall(kOpenat2),
      .fchmodat2 = canChmodByName(),
      .quotactlFd = hasCall(kQuotactlFd),
      .statxMountId = hasMountId(),
  };
}

}  // namespace sys
