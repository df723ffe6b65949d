// What the addon uses and glibc 2.28 lacks. The packages are built with this before every source file.
#pragma once

#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SYS_open_tree __NR_open_tree
#define SYS_move_mount __NR_move_mount
#define SYS_pidfd_open __NR_pidfd_open
#define SYS_clone3 __NR_clone3
#define SYS_close_range __NR_close_range
#define SYS_openat2 __NR_openat2
#define SYS_mount_setattr __NR_mount_setattr

// Since glibc 2.30.
inline pid_t gettid() noexcept {
  return static_cast<pid_t>(syscall(SYS_gettid));
}

// Since glibc 2.32.
inline const char* strerrorname_np(int code) noexcept {
  switch (code) {
#include "errno-cases.h"
    default:
      return nullptr;
  }
}
