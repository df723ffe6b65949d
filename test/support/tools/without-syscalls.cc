// Runs a command with some system calls answering ENOSYS, as an older kernel or a sandbox would.
// usage: without-syscalls fchmodat2[,openat2,...] COMMAND [ARG...]
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <map>
#include <sstream>
#include <string>
#include <vector>

int main(int argc, char** argv) {
  // Calls newer than the C library's headers have one number on every architecture.
  const std::map<std::string, unsigned> numbers = {
      {"fchmodat2", 452},     {"setxattrat", 463},      {"getxattrat", 464},      {"listxattrat", 465},
      {"removexattrat", 466}, {"openat2", SYS_openat2}, {"unshare", SYS_unshare}, {"io_uring_setup", 425},
      {"close_range", 436},   {"mount_setattr", 442},   {"quotactl_fd", 443},     {"statmount", 457},
      {"listmount", 458}};
  if (argc < 3) {
    std::fputs("usage: without-syscalls NAME[,NAME...] COMMAND [ARG...]\n", stderr);
    return 125;
  }

  std::vector<sock_filter> filter = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
  std::istringstream names(argv[1]);
  for (std::string name; std::getline(names, name, ',');) {
    const auto found = numbers.find(name);
    if (found == numbers.end()) {
      std::fprintf(stderr, "without-syscalls: unknown system call %s\n", name.c_str());
      return 125;
    }
    filter.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, found->second, 0, 1));
    filter.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS));
  }
  filter.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));

  const sock_fprog program{static_cast<unsigned short>(filter.size()), filter.data()};
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
      prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0) {
    execvp(argv[2], argv + 2);
  }
  std::perror("without-syscalls");
  return 125;
}
