// Reads the names in a directory that may change meanwhile.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "sys/mounts/filesystem.h"

namespace sys {

struct Name {
  std::string_view text;  // A NUL follows it.
  uint64_t ino;
  uint8_t type;  // DT_*
};

// A directory at rest is read in short runs, to bound memory. One that changes is read to its end at once:
// a slow walk that came back for more would never catch up with a directory that keeps growing.
class NameReader {
 public:
  using OnName = std::function<void(const Name&)>;

  // `modifiedNs` is the directory's mtime from before the first read.
  NameReader(uint64_t modifiedNs, Storage storage) : modifiedNs_(modifiedNs), storage_(storage) {}

  // Reads on, leaving out "." and "..". Returns 0 or errno.
  int readRun(int fd, const OnName& onName);
  // Reads the whole directory as it is now, through a descriptor of its own.
  int readAfresh(int fd, const OnName& onName);

  [[nodiscard]] int64_t position() const { return position_; }
  [[nodiscard]] bool hasMore() const { return hasMore_; }
  // It changed between two reads, so a name that was renamed may have been passed over.
  [[nodiscard]] bool isTorn() const { return isTorn_; }

 private:
  bool hasChanged(int fd);
  [[nodiscard]] bool looksLikeEnd(size_t filled, size_t room) const;

  uint64_t modifiedNs_;
  int64_t position_ = 0;
  size_t largestRead_ = 0;
  Storage storage_;
  bool isInHaste_ = false;
  bool isInPieces_ = false;
  bool hasChanged_ = false;
  bool hasMore_ = false;
  bool isTorn_ = false;
};

}  // namespace sys
