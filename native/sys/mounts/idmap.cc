#include "sys/mounts/idmap.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <string>
#include <vector>

#include "sys/mounts/mount_api.h"
#include "sys/thread.h"

namespace sys {
namespace {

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
  return cloneTree(fd, "", 0, out);
}

int cloneReadOnly(int fd, Fd& out) {
  const int error = cloneTree(fd, "", kRecursive, out);
  return error != 0 ? error : setAttributes(out.get(), {kMountAttrReadOnly, 0, 0, 0});
}

int mapIds(int clone, int userNamespace) {
  return setAttributes(clone, {kMountAttrIdmap, 0, 0, static_cast<uint64_t>(userNamespace)});
}

int attachMount(int clone, int parent, const char* name) {
  return errorOf([&] { return syscall(SYS_move_mount, clone, "", parent, name, kMoveFromEmptyPath); });
}

}  // namespace sys
