// What a walk remembers of each inode that has several names. There may be millions, so these are flat
// tables with linear probing: std::unordered_map takes three times the memory.
#pragma once

#include <array>
#include <map>
#include <mutex>
#include <utility>
#include <variant>
#include <vector>

#include "sys/inode.h"

namespace ops {

template <typename Value>
class InodeMap {
 public:
  // Calls `change(value, isNew)` under a lock. The inode is forgotten unless that returns true.
  template <typename Change>
  void update(sys::InodeId id, Change change) {
    Shard& shard = shards_.at(scatter(id.ino) % shards_.size());
    const std::lock_guard lock(shard.mutex);
    shard.byDevice[id.dev].update(id.ino, change);
  }

  // Takes out all inodes, or some more than `enough`. Only once the workers have ended.
  std::vector<std::pair<sys::InodeId, Value>> take(size_t enough) {
    std::vector<std::pair<sys::InodeId, Value>> taken;
    for (Shard& shard : shards_) {
      if (taken.size() >= enough) break;
      for (const auto& [dev, table] : std::exchange(shard.byDevice, {})) {
        for (const Slot& slot : table.slots) {
          if (slot.ino != kFree) taken.emplace_back(sys::InodeId{dev, slot.ino}, slot.value);
        }
      }
    }
    return taken;
  }

  // Only once the workers have ended.
  [[nodiscard]] size_t size() const {
    size_t sum = 0;
    for (const Shard& shard : shards_) {
      for (const auto& [dev, table] : shard.byDevice) sum += table.used;
    }
    return sum;
  }

 private:
  static constexpr uint64_t kFree = UINT64_MAX;
  static constexpr size_t kShards = 64;

  static uint64_t scatter(uint64_t ino) { return (ino ^ (ino >> 32U)) * 0x9e3779b97f4a7c15U >> 24U; }

  struct Slot {
    uint64_t ino = kFree;
    [[no_unique_address]] Value value{};
  };

  struct Table {
    template <typename Change>
    void update(uint64_t ino, Change& change) {
      if (used >= slots.size() / 4 * 3) grow();
      const size_t at = find(ino);
      const bool isNew = std::exchange(slots[at].ino, ino) == kFree;
      if (isNew) ++used;
      if (!change(slots[at].value, isNew)) erase(at);
    }

    [[nodiscard]] size_t next(size_t at) const { return (at + 1) & (slots.size() - 1); }

    // The inode's slot, or the free one that it would get.
    [[nodiscard]] size_t find(uint64_t ino) const {
      size_t at = scatter(ino) / kShards & (slots.size() - 1);
      while (slots[at].ino != ino && slots[at].ino != kFree) at = next(at);
      return at;
    }

    void place(Slot slot) { slots[find(slot.ino)] = slot; }

    void grow() {
      for (const Slot& slot :
           std::exchange(slots, std::vector<Slot>(std::max<size_t>(slots.size() * 2, 8)))) {
        if (slot.ino != kFree) place(slot);
      }
    }

    // The gap would hide the slots after it, so those are placed again.
    void erase(size_t at) {
      slots[at] = {};
      --used;
      for (at = next(at); slots[at].ino != kFree; at = next(at)) place(std::exchange(slots[at], {}));
    }

    std::vector<Slot> slots;
    size_t used = 0;
  };

  struct Shard {
    std::mutex mutex;
    std::map<uint64_t, Table> byDevice;
  };
  std::array<Shard, kShards> shards_;
};

// Lets an inode with several names count once. Inodes with one name take no memory.
class InodeSet {
 public:
  bool isFirstSight(const sys::Stat& stat) {
    bool isFirst = true;
    if (!stat.hasOtherNames()) return isFirst;
    seen_.update(stat.id, [&](std::monostate /*nothing*/, bool isNew) {
      isFirst = isNew;
      return true;
    });
    return isFirst;
  }

 private:
  InodeMap<std::monostate> seen_;
};

}  // namespace ops
