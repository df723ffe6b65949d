#include "ops/check.h"

#include "ops/inspect.h"
#include "ops/write/inode_map.h"
#include "walk/walker.h"

namespace ops {
namespace {

class Checker : public walk::Visitor {
 public:
  Checker(walk::Tree& tree, const DesiredState& desired, Problems& problems, Differences& differences)
      : desired_(desired),
        inspector_(tree, desired, problems),
        problems_(problems),
        differences_(differences) {}

  bool enter(const walk::Entry& entry, int fd, const sys::Stat& stat) override {
    compare(entry, sys::Target::open(fd), stat);
    return !desired_.isShielded(stat);
  }

  void visit(const walk::Entry& entry, const sys::Stat& seen) override {
    if (!desired_.project || !seen.isRegular()) return compare(entry, entry.target(), seen);
    sys::Fd pinned;
    sys::Stat stat = seen;
    if (inspector_.pin(entry, pinned, stat)) compare(entry, sys::Target::pinned(pinned.get()), stat);
  }

  void compare(const walk::Entry& entry, sys::Target target, const sys::Stat& stat) {
    const Needs needs = inspector_.needsOf(entry, target, stat);
    if (desired_.asksOwnership() && desired_.spares(stat)) ++problems_.leftAlone;
    if ((!needs.ownership && !needs.label) || !counted_.isFirstSight(stat)) return;
    const Ownership want = desired_.ownershipOf(stat);
    if (want.uid != stat.uid) ++differences_.inOwner;
    if (want.gid != stat.gid) ++differences_.inGroup;
    if (want.mode != stat.permissions()) ++differences_.inMode;
    if (needs.label) ++differences_.inLabel;
    differences_.add([&] {
      return Difference{entry.path(), Ownership::of(stat), want,
                        needs.label ? std::optional(Inspector::lastLabel()) : std::nullopt};
    });
  }

 private:
  const DesiredState& desired_;
  Inspector inspector_;
  Problems& problems_;
  Differences& differences_;
  InodeSet counted_;
};

}  // namespace

void check(walk::Tree& tree, const DesiredState& desired, bool rootOnly, Problems& problems,
           Differences& differences) {
  const DesiredState ofRoot = desired.ofRoot(tree.root);
  Checker(tree, ofRoot, problems, differences).compare(tree.rootEntry(), tree.rootTarget(), tree.root);
  Checker checker(tree, desired, problems, differences);
  if (!rootOnly) walk::walkBelowRoot(tree, checker);
}

}  // namespace ops
