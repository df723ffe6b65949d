// Calls on one inode. None follows a symlink. Each returns 0 or errno.
#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace sys {

struct InodeId {
  uint64_t dev = 0;
  uint64_t ino = 0;
  bool operator==(const InodeId&) const = default;
};

struct InodeIdHash {
  size_t operator()(const InodeId& id) const noexcept { return id.ino ^ (id.dev << 40U); }
};

struct Stat {
  InodeId id;
  uint64_t mountId = 0;
  uint64_t blocks = 0;
  // The size and the times are read only through a descriptor.
  uint64_t size = 0;
  uint64_t changedNs = 0;
  uint64_t modifiedNs = 0;
  uint64_t bornNs = 0;
  uint32_t mode = 0;
  uint32_t uid = 0;
  uint32_t gid = 0;
  uint32_t links = 0;
  bool isMountRoot = false;
  bool isImmutable = false;

  [[nodiscard]] bool isDirectory() const { return S_ISDIR(mode); }
  [[nodiscard]] bool isRegular() const { return S_ISREG(mode); }
  [[nodiscard]] bool isSymlink() const { return S_ISLNK(mode); }
  [[nodiscard]] bool hasOtherNames() const { return links > 1 && !isDirectory(); }
  [[nodiscard]] uint32_t permissions() const { return mode & 07777U; }
};

// How an inode is reached. A name is the fastest, but may lead to another inode at the next call.
struct Target {
  enum class Kind : uint8_t { kNamed, kPinned, kOpen };

  static Target named(int directory, const char* name) { return {Kind::kNamed, directory, name}; }
  static Target pinned(int pathFd) { return {Kind::kPinned, pathFd, ""}; }
  static Target open(int fd) { return {Kind::kOpen, fd, ""}; }

  Kind kind;
  int fd;
  const char* name;
};

enum class Freshness : uint8_t { kUsual, kCached, kFromServer };
constexpr uint32_t kKeepId = UINT32_MAX;

int stat(Target target, Stat& out, Freshness freshness = Freshness::kUsual);
int chown(Target target, uint32_t uid, uint32_t gid);
// A named target needs canChmodByName().
int chmod(Target target, uint32_t mode);
// fchmodat2, from Linux 6.6, is the only chmod by name that does not follow a symlink.
bool canChmodByName();

int getXattr(Target target, const char* name, std::string& value);
int setXattr(Target target, const char* name, std::string_view value);
int removeXattr(int fd, const char* name);

// The path through which the kernel reaches exactly the inode behind a descriptor.
std::string procPath(int fd);

}  // namespace sys
