#include "sys/mounts/idmap.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <string>
#include <vector>

#include "sys/inode.h"
#include "sys/thread.h"

namespace sys {
namespace {

// From linux/mount.h, which cannot be included beside the sys/mount.h of glibc 2.36.
constexpr unsigned kOpenTreeClone = 1;
constexpr unsigned kMoveFromEmptyPath = 4;
constexpr unsigned kRecursive = 0x8000;
constexpr uint64_t kMountAttrReadOnly = 1;
constexpr uint64_t kMountAttrIdmap = 0x100000;
struct MountAttr {
  uint64_t set;
  uint64_t clear;
  uint64_t propagation;
  uint64_t userNamespace;
};

// The format of user_namespaces(7): first ID inside, first ID outside, count.
std::string mapText(IdSwap swap) {
  const auto [low, high] = std::minmax(swap.first, swap.second);
  const auto line = [](uint32_t inside, uint32_t outside, uint32_t count) -> std::string {
    if (count == 0) return "";
    return std::to_string(inside) + ' ' + std::to_string(outside) + ' ' + std::to_string(count) + '\n';
  };
  if (low == high) return line(0, 0, UINT32_MAX);
  return line(0, 0, low) + line(low, high, 1) + line(low + 1, low + 1, high - low - 1) + line(high, low, 1) +
         line(high + 1, high + 1, UINT32_MAX - high - 1);
}

int writeMap(const std::string& path, IdSwap swap) {
  const Fd file(open(path.c_str(), O_WRONLY | O_CLOEXEC));
  if (!file) return errno;
  const std::string text = mapText(swap);
  return errorOf([&] { return write(file.get(), text.data(), text.size()); });
}

// A process with threads may not unshare(CLONE_NEWUSER), so a child is born into the namespace. It ends at
// once: its entry in /proc serves until it is reaped, and nothing is left behind if this process is killed.
// With no exit signal, libuv never hears of it.
pid_t spawnIntoUserNamespace() {
  std::vector<char> stack(size_t{64} * 1024);
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  // The child shares this memory, so it must not run a signal's handler.
  pthread_sigmask(SIG_BLOCK, &all, &before);
  const pid_t child = clone([](void* /*unused*/) { return 0; }, stack.data() + stack.size(),
                            CLONE_NEWUSER | CLONE_VM | CLONE_FILES | CLONE_VFORK, nullptr);
  const int error = errno;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return child < 0 ? -error : child;
}

int openTree(int fd, unsigned flags, Fd& out) {
  const long clone = attempt(
      [&] { return syscall(SYS_open_tree, fd, "", AT_EMPTY_PATH | O_CLOEXEC | kOpenTreeClone | flags); });
  if (clone < 0) return static_cast<int>(-clone);
  out = Fd(static_cast<int>(clone));
  return 0;
}

int setAttributes(int clone, MountAttr attributes) {
  return errorOf(
      [&] { return syscall(SYS_mount_setattr, clone, "", AT_EMPTY_PATH, &attributes, sizeof attributes); });
}

}  // namespace

int makeUserNamespace(IdSwap users, IdSwap groups, Fd& out) {
  const pid_t child = spawnIntoUserNamespace();
  if (child < 0) return -child;
  const std::string process = "/proc/" + std::to_string(child);
  int error = writeMap(process + "/uid_map", users);
  if (error == 0) error = writeMap(process + "/gid_map", groups);
  if (error == 0) {
    out = Fd(open((process + "/ns/user").c_str(), O_RDONLY | O_CLOEXEC));
    if (!out) error = errno;
  }
  attempt([&] { return waitpid(child, nullptr, __WALL); });
  return error;
}

int cloneMount(int fd, Fd& out) {
  return openTree(fd, 0, out);
}

int cloneReadOnly(int fd, Fd& out) {
  const int error = openTree(fd, kRecursive, out);
  return error != 0 ? error : setAttributes(out.get(), {kMountAttrReadOnly, 0, 0, 0});
}

int mapIds(int clone, int userNamespace) {
  return setAttributes(clone, {kMountAttrIdmap, 0, 0, static_cast<uint64_t>(userNamespace)});
}

int detachMount(int fd) {
  return errorOf([&] { return umount2(procPath(fd).c_str(), MNT_DETACH); });
}

int attachMount(int clone, int parent, const char* name) {
  return errorOf([&] { return syscall(SYS_move_mount, clone, "", parent, name, kMoveFromEmptyPath); });
}

}  // namespace sys
