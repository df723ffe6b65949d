#include "ops/check.h"

#include "ops/inode_set.h"
#include "ops/inspect.h"
#include "walk/walker.h"

namespace ops {
namespace {

class Checker : public walk::Visitor {
 public:
  Checker(walk::Tree& tree, const DesiredState& desired, Problems& problems,
          walk::CountedList<Difference>& differences)
      : desired_(desired), inspector_(tree, desired, problems), differences_(differences) {}

  bool enter(const walk::Entry& entry, int fd, const sys::Stat& stat) override {
    compare(entry, sys::Target::open(fd), stat);
    return true;
  }

  void visit(const walk::Entry& entry, const sys::Stat& seen) override {
    if (!desired_.project || !seen.isRegular()) return compare(entry, entry.target(), seen);
    sys::Fd pinned;
    sys::Stat stat = seen;
    if (inspector_.pin(entry, pinned, stat)) compare(entry, sys::Target::pinned(pinned.get()), stat);
  }

  void compare(const walk::Entry& entry, sys::Target target, const sys::Stat& stat) {
    const Needs needs = inspector_.needsOf(entry, target, stat);
    if ((!needs.ownership && !needs.label) || !counted_.isFirstSight(stat)) return;
    differences_.add([&] {
      return Difference{entry.path(), Ownership::of(stat), desired_.ownershipOf(stat),
                        needs.label ? std::optional(Inspector::lastLabel()) : std::nullopt};
    });
  }

 private:
  const DesiredState& desired_;
  Inspector inspector_;
  walk::CountedList<Difference>& differences_;
  InodeSet counted_;
};

}  // namespace

void check(walk::Tree& tree, const DesiredState& desired, bool rootOnly, Problems& problems,
           walk::CountedList<Difference>& differences) {
  const DesiredState ofRoot = desired.ofRoot();
  Checker(tree, ofRoot, problems, differences).compare(tree.rootEntry(), tree.rootTarget(), tree.root);
  Checker checker(tree, desired, problems, differences);
  if (!rootOnly) walk::walkBelowRoot(tree, checker);
}

}  // namespace ops
