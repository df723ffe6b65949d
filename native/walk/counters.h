#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace walk {

// An exact count, with the first thousand items.
template <typename Item>
class CountedList {
 public:
  static constexpr uint64_t kMostListed = 1000;

  // Takes a function, since building an item's path is work that most items can be spared.
  template <typename Make>
  void add(Make make) {
    if (count_.fetch_add(1) >= kMostListed) return;
    Item item = make();
    const std::lock_guard lock(mutex_);
    items_.push_back(std::move(item));
  }

  [[nodiscard]] uint64_t count() const { return count_; }
  // Only once the workers have ended.
  [[nodiscard]] const std::vector<Item>& items() const { return items_; }

 private:
  std::atomic<uint64_t> count_ = 0;
  std::mutex mutex_;
  std::vector<Item> items_;
};

// A counter that is bumped for every entry; each worker has its own cache line of it.
class Counter {
 public:
  void add(unsigned lane, uint64_t amount = 1) {
    shards_[lane % shards_.size()].value.fetch_add(amount, std::memory_order_relaxed);
  }

  [[nodiscard]] uint64_t total() const {
    uint64_t sum = 0;
    for (const Shard& shard : shards_) sum += shard.value.load(std::memory_order_relaxed);
    return sum;
  }

 private:
  struct alignas(64) Shard {
    std::atomic<uint64_t> value = 0;
  };
  std::vector<Shard> shards_{16};
};

struct Failure {
  std::string path;
  const char* op;
  int code;
};

// What happened during a walk. The counters may be read while it runs.
struct Counters {
  Counter scanned;
  Counter changed;
  std::atomic<uint64_t> vanished = 0;
  std::atomic<unsigned> threads = 0;
  CountedList<Failure> failures;
  CountedList<std::string> mounts;
  // The failure that ended the walk early, because it would repeat everywhere.
  std::optional<Failure> fatal;
};

}  // namespace walk
