#include "sys/scan/memory_room.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "sys/open.h"
#include "sys/scan/source.h"
#include "sys/thread.h"

namespace sys {
namespace {

// The rest of the first line of a file that holds `key`.
std::optional<std::string> textAfter(const std::string& path, std::string_view key) {
  std::string text;
  const size_t at = readFile(path.c_str(), text) == 0 ? text.find(key) : std::string::npos;
  if (at == std::string::npos) return std::nullopt;
  return text.substr(at + key.size(), text.find('\n', at) - at - key.size());
}

// 0 where there is none, as for the limit "max".
uint64_t numberAfter(const std::string& path, std::string_view key = "") {
  return std::strtoull(textAfter(path, key).value_or("").c_str(), nullptr, 10);
}

struct MemoryFiles {
  std::string limit;
  std::string usage;
};

MemoryFiles findMemoryFiles() {
  const auto inVersion1 = textAfter("/proc/self/cgroup", ":memory:");
  const std::string top = inVersion1 ? "/sys/fs/cgroup/memory" : "/sys/fs/cgroup";
  std::string own = top + (inVersion1 ? *inVersion1 : textAfter("/proc/self/cgroup", "0::").value_or(""));
  // A container may see its own cgroup at the top.
  if (access(own.c_str(), F_OK) != 0) own = top;
  if (inVersion1) return {own + "/memory.limit_in_bytes", own + "/memory.usage_in_bytes"};
  return {own + "/memory.max", own + "/memory.current"};
}

constexpr uint64_t kStep = 1U << 20U;

// Allocates this much, and lets the kernel take each piece back at once. At the limit the kernel so shrinks
// its caches, but always finds something to free, and has no reason to kill the process.
void press(uint64_t bytes) {
  constexpr uint64_t kPiece = kStep / 4;
  void* const memory =
      mmap(nullptr, bytes + kPiece, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw Doubt("low-memory");
  for (uint64_t at = 0; at < bytes; at += kPiece) {
    char* const piece = static_cast<char*>(memory) + at;
    std::fill_n(piece, kPiece, 1);
    madvise(piece, kPiece, MADV_FREE);
  }
  munmap(memory, bytes + kPiece);
}

// The rooms of the whole process.
class Rooms {
 public:
  // Never freed: a scan may still be running while the process exits.
  static Rooms& get() {
    static auto* const one = new Rooms;
    return *one;
  }

  [[nodiscard]] bool areInUse() const { return held_ > 0; }

  // Returns what `release` needs.
  uint64_t take(uint64_t bytes) {
    const std::lock_guard oneAtATime(taking_);
    const uint64_t limit = numberAfter(files_.limit);
    // The margin is for what the rest of the process allocates before the next look.
    const uint64_t margin = std::min<uint64_t>(limit / 8, 128U << 20U);
    if (limit != 0 && unusedOf(limit) < held_ + bytes + margin) {
      const uint64_t wanted = held_ + bytes + 2 * margin;
      const uint64_t unreclaimable = numberAfter("/proc/self/status", "RssAnon:") << 10U;
      if (unreclaimable + wanted + margin > limit) throw Doubt("low-memory");
      awaitReleases();
      pushCachesOut(limit, wanted);
    }
    const std::lock_guard lock(mutex_);
    held_ += bytes;
    return era_;
  }

  void release(uint64_t bytes, uint64_t era) {
    const std::lock_guard lock(mutex_);
    if (era == era_) held_ -= bytes;
    released_.notify_all();
  }

 private:
  [[nodiscard]] uint64_t unusedOf(uint64_t limit) const {
    return limit - std::min(limit, numberAfter(files_.usage));
  }

  // Making room takes the cgroup to its limit, which no call that holds a room must meet. A call on a dead
  // disk never ends, so its room is forgotten.
  void awaitReleases() {
    std::unique_lock lock(mutex_);
    if (released_.wait_for(lock, std::chrono::seconds(3), [&] { return held_ == 0; })) return;
    held_ = 0;
    ++era_;
  }

  // The filler holds what has been won, and never meets the limit itself. An inode that has been changed
  // cannot be freed until XFS has written it, which the pressure asks for, but does not wait for.
  void pushCachesOut(uint64_t limit, uint64_t wanted) const {
    constexpr uint64_t kCushion = 4 * kStep;
    constexpr std::chrono::seconds kPatience(3);
    const Fd filler(memfd_create("volready-room", MFD_CLOEXEC));
    auto lastGain = std::chrono::steady_clock::now();
    for (uint64_t filled = 0, unused = unusedOf(limit); filled + unused < wanted; unused = unusedOf(limit)) {
      if (unused > kCushion + kStep) {
        if (fallocate(filler.get(), 0, static_cast<off_t>(filled), kStep) != 0) throw Doubt("low-memory");
        filled += kStep;
        lastGain = std::chrono::steady_clock::now();
      } else {
        if (std::chrono::steady_clock::now() > lastGain + kPatience) throw Doubt("low-memory");
        press(unused + kStep);
        std::this_thread::sleep_for(std::chrono::milliseconds(2));
      }
    }
  }

  const MemoryFiles files_ = findMemoryFiles();
  std::mutex taking_;
  std::mutex mutex_;
  std::condition_variable released_;
  std::atomic<uint64_t> held_ = 0;
  uint64_t era_ = 0;
};

}  // namespace

MemoryRoom::MemoryRoom(uint64_t bytes) : bytes_(bytes), era_(Rooms::get().take(bytes)) {}

MemoryRoom::~MemoryRoom() {
  Rooms::get().release(bytes_, era_);
}

void MemoryRoom::keepOthersFree() {
  thread_local std::chrono::steady_clock::time_point nextLook;
  if (!Rooms::get().areInUse() || std::chrono::steady_clock::now() < nextLook) return;
  nextLook = std::chrono::steady_clock::now() + std::chrono::milliseconds(5);
  try {
    const Resting resting;
    Rooms::get().take(0);
  } catch (const Doubt&) {
    // The scans meet the same doubt at their next call, and end.
    return;
  }
}

}  // namespace sys
