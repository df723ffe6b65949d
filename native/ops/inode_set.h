#pragma once

#include <array>
#include <mutex>
#include <unordered_set>

#include "sys/inode.h"

namespace ops {

// Lets an inode with several names count once. Inodes with one name take no memory.
class InodeSet {
 public:
  bool isFirstSight(const sys::Stat& stat) {
    if (!stat.hasOtherNames()) return true;
    Shard& shard = shards_.at(stat.id.ino % shards_.size());
    const std::lock_guard lock(shard.mutex);
    return shard.seen.insert(stat.id).second;
  }

 private:
  struct Shard {
    std::mutex mutex;
    std::unordered_set<sys::InodeId, sys::InodeIdHash> seen;
  };
  std::array<Shard, 16> shards_;
};

}  // namespace ops
