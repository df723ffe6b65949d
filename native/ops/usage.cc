#include "ops/usage.h"

#include "ops/inode_set.h"
#include "walk/walker.h"

namespace ops {
namespace {

class Measurer : public walk::Visitor {
 public:
  explicit Measurer(uint64_t device) : device_(device) {}

  void visit(const walk::Entry& entry, const sys::Stat& stat) override { count(entry, stat); }
  bool enter(const walk::Entry& entry, int /*fd*/, const sys::Stat& stat) override {
    return count(entry, stat);
  }

  // A btrfs subvolume is another device on the same mount.
  bool count(const walk::Entry& entry, const sys::Stat& stat) {
    if (stat.id.dev != device_ || !counted_.isFirstSight(stat)) return false;
    blocks_.add(entry.lane, stat.blocks);
    inodes_.add(entry.lane);
    return true;
  }

  [[nodiscard]] Usage total() const { return {blocks_.total() * S_BLKSIZE, inodes_.total()}; }

 private:
  uint64_t device_;
  InodeSet counted_;
  walk::Counter blocks_;
  walk::Counter inodes_;
};

}  // namespace

Usage measure(walk::Tree& tree) {
  Measurer measurer(tree.root.id.dev);
  measurer.count(tree.rootEntry(), tree.root);
  walk::walkBelowRoot(tree, measurer);
  return measurer.total();
}

}  // namespace ops
