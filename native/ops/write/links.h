// An inode with several names may be changed only once all of them have been found in the tree.
//
// The first pass counts names. A link, unlink or rename moves the ctime, which starts the count anew.
// What is left over either has a name outside, or was relinked during the walk. Further passes collect
// where its names are, and these are then looked up again, all under one ctime.
#pragma once

#include <functional>
#include <mutex>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "ops/write/inode_map.h"
#include "walk/tree.h"

namespace ops {

class LinkGuard {
 public:
  using Apply = std::function<void(const walk::Entry&, sys::Target pinned, const sys::Stat&)>;

  explicit LinkGuard(walk::Tree& tree) : tree_(tree) {}

  // Counts one name of an inode that needs a change. True once it is the last.
  bool isLastName(const walk::Entry& entry, const sys::Stat& stat);
  // A write gave one name a copy of its own, as overlayfs does, so each other name needs the write too.
  void noteSplit(sys::InodeId id);
  // After the first pass: applies what proves to be wholly inside, and fails the rest.
  void finish(const Apply& apply);

 private:
  struct Count {
    uint32_t stamp = 0;  // Stands for the ctime.
    uint32_t names = 0;
  };
  struct Pending {
    uint32_t stamp = 0;
    bool splits = false;
    std::vector<walk::Place> places;
  };
  class Collector;
  enum class Verdict : uint8_t { kApplied, kOutside, kRestless };

  void applyPending(const Apply& apply);
  Verdict judge(sys::InodeId id, Pending& pending, const Apply& apply);
  // False if the inode should be looked for in another pass.
  bool resolve(sys::InodeId id, Pending& pending, const Apply& apply, bool isLastPass, int& retriesLeft);

  walk::Tree& tree_;
  InodeMap<Count> counts_;
  std::mutex mutex_;
  std::unordered_set<sys::InodeId, sys::InodeIdHash> split_;
  std::unordered_map<sys::InodeId, Pending, sys::InodeIdHash> pending_;
};

}  // namespace ops
