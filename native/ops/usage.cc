#include "ops/usage.h"

#include "ops/write/inode_map.h"
#include "walk/walker.h"

namespace ops {
namespace {

class Measurer : public walk::Visitor {
 public:
  explicit Measurer(walk::Tree& tree) : tree_(tree) {}

  void visit(const walk::Entry& entry, const sys::Stat& stat) override { count(entry, stat); }
  bool enter(const walk::Entry& entry, int /*fd*/, const sys::Stat& stat) override {
    // A btrfs subvolume is another device on the same mount. It may be a snapshot, whose blocks are shared.
    const bool isInside = stat.id.dev == tree_.root.id.dev;
    if (isInside) {
      count(entry, stat);
    } else {
      tree_.counters.mounts.add([&] { return entry.path(); });
    }
    return isInside;
  }

  void count(const walk::Entry& entry, const sys::Stat& stat) {
    if (!counted_.isFirstSight(stat)) return;
    blocks_.add(entry.lane, stat.blocks);
    inodes_.add(entry.lane);
  }

  [[nodiscard]] Usage total() const { return {blocks_.total() * S_BLKSIZE, inodes_.total()}; }

 private:
  walk::Tree& tree_;
  InodeSet counted_;
  walk::Counter blocks_;
  walk::Counter inodes_;
};

}  // namespace

Usage measure(walk::Tree& tree) {
  Measurer measurer(tree);
  measurer.count(tree.rootEntry(), tree.root);
  walk::walkBelowRoot(tree, measurer);
  return measurer.total();
}

}  // namespace ops
