// The system calls that a daemon needs and Node lacks. None of them touches a volume.
#pragma once

#include <sys/types.h>

#include <string_view>

namespace sys {

struct Peer {
  pid_t pid;
  uid_t uid;
};

Peer peerOf(int socket);

// A leading '@' in `address` means the abstract namespace.
void sendDatagram(std::string_view address, std::string_view text);

// False if another open file holds the lock.
bool tryLockFile(int fd);
void unlockFile(int fd);

// Swaps two names in one step. Neither is followed if it is a symlink.
void exchangeNames(const char* one, const char* other);

// Returns malloc's free pages to the kernel.
void trimHeap();

struct KernelFeatures {
  bool openat2;
  bool fchmodat2;
  bool quotactlFd;
  bool statxMountId;
};

KernelFeatures probeKernel();

}  // namespace sys
