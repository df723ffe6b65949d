// A filesystem's inodes in disk order, without their names.
#pragma once

#include <atomic>
#include <exception>
#include <optional>
#include <string>
#include <vector>

#include "sys/fd.h"
#include "sys/inode.h"

namespace sys {

// Ends a scan, so that the tree is walked. The reason is one of those in src/platform/schema/scan.ts.
struct Doubt : std::exception {
  explicit Doubt(const char* reason) : reason(reason) {}
  [[nodiscard]] const char* what() const noexcept override { return reason; }

  const char* reason;
};

// Carries the first Doubt of many workers to the thread that waits for them.
class FirstDoubt {
 public:
  void raise(const char* reason) {
    const char* none = nullptr;
    reason_.compare_exchange_strong(none, reason);
  }
  [[nodiscard]] bool wasRaised() const { return reason_ != nullptr; }
  void rethrow() const {
    if (wasRaised()) throw Doubt(reason_);
  }

 private:
  std::atomic<const char*> reason_ = nullptr;
};

// What the mount table says of a tree's root.
struct ScannedMount {
  std::string fsType;
  bool isWholeFilesystem = false;
  bool hasMountsBelow = false;
  bool isIdMapped = false;
  // The options that a second mount of the filesystem must repeat.
  std::vector<std::string> sharedOptions;
};

struct ScannedInode {
  // Only the number, mode, links, owner and group are set, and on XFS the blocks. The owner and group are
  // those on disk, whatever a mount maps them to.
  Stat stat;
  uint32_t generation = 0;
  // A stat may count more blocks than `stat` has. On ext4 it counts those that are not yet allocated.
  bool hidesBlocks = false;
};

// It leaves out the filesystem's own inodes, and those that are deleted but still open. Every method may be
// called on many threads at once, and those that read throw a Doubt.
class InodeSource {
 public:
  virtual ~InodeSource() = default;

  // Roughly how many there are.
  [[nodiscard]] virtual uint64_t count() const = 0;
  // Appends a few thousand at most, which no other call gets. Returns false once all have been given out.
  virtual bool readNext(std::vector<ScannedInode>& out) = 0;
  virtual std::optional<ScannedInode> readOne(uint64_t ino) = 0;
  // Pins the inode by its file handle. Returns 0 or errno.
  virtual int pin(int mountFd, const ScannedInode& inode, Fd& out) const = 0;
};

}  // namespace sys
