// The floor: group, modes and label with the fewest calls that still write only what differs, on every
// core, and with no safety at all. It suits only the benchmark's tree, whose top level it deals out.
// Usage: floor DIR GID LABEL
#include <dirent.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

namespace {

struct Wanted {
  gid_t group;
  std::string label;
};

void must(bool succeeded, const char* name) {
  if (succeeded) return;
  perror(name);
  _exit(1);
}

std::vector<std::pair<ino_t, std::string>> namesByInode(int directory) {
  std::vector<std::pair<ino_t, std::string>> names;
  alignas(dirent64) std::array<char, 32768> buffer;
  for (ssize_t size = 0; (size = getdents64(directory, buffer.data(), buffer.size())) > 0;) {
    for (ssize_t at = 0; at < size;) {
      const auto* record = reinterpret_cast<const dirent64*>(&buffer.at(at));
      if (record->d_name[0] != '.') names.emplace_back(record->d_ino, record->d_name);
      at += record->d_reclen;
    }
  }
  std::sort(names.begin(), names.end());
  return names;
}

// Works in the thread's own directory. Returns whether the name is a directory.
bool mend(const char* name, const Wanted& wanted) {
  struct stat found {};
  must(lstat(name, &found) == 0, name);
  if (found.st_gid != wanted.group) must(lchown(name, -1, wanted.group) == 0, name);
  const mode_t bits = S_ISDIR(found.st_mode) ? 02770 : 0660;
  if ((found.st_mode & bits) != bits) must(chmod(name, found.st_mode | bits) == 0, name);
  std::array<char, 128> label{};
  if (lgetxattr(name, "security.selinux", label.data(), label.size() - 1) < 0 ||
      wanted.label != label.data()) {
    must(lsetxattr(name, "security.selinux", wanted.label.c_str(), wanted.label.size() + 1, 0) == 0, name);
  }
  return S_ISDIR(found.st_mode);
}

void mendTree(const char* name, const Wanted& wanted) {
  if (!mend(name, wanted)) return;
  const int directory = open(name, O_RDONLY | O_DIRECTORY);
  must(directory >= 0 && fchdir(directory) == 0, name);
  for (const auto& [inode, child] : namesByInode(directory)) mendTree(child.c_str(), wanted);
  must(close(directory) == 0 && chdir("..") == 0, name);
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 4) return 2;
  const Wanted wanted{static_cast<gid_t>(strtoul(arguments[2], nullptr, 10)), arguments[3]};
  must(chdir(arguments[1]) == 0, arguments[1]);
  const auto top = namesByInode(open(".", O_RDONLY));
  std::atomic<size_t> next = 0;
  std::vector<std::thread> threads(std::thread::hardware_concurrency());
  for (std::thread& thread : threads) {
    thread = std::thread([&] {
      must(unshare(CLONE_FS) == 0, "unshare");
      for (size_t at = next++; at < top.size(); at = next++) mendTree(top[at].second.c_str(), wanted);
    });
  }
  for (std::thread& thread : threads) thread.join();
  mend(".", wanted);
}
