#include "ops/scan/directories.h"

#include "sys/open.h"
#include "walk/walker.h"

namespace ops {
namespace {

class DirectoryMender : public walk::Visitor {
 public:
  DirectoryMender(walk::Tree& tree, Mender& mender, const BeforeDirectory& before)
      : tree_(tree), mender_(mender), before_(before) {}

  // After a doubt, the walk passes over all that it has listed, and so ends.
  bool intercept(const walk::Entry& entry) override try {
    if (tree_.mayHaveMoves || entry.listedType == DT_UNKNOWN) throw sys::Doubt("needs-name");
    return doubt_.wasRaised() || entry.listedType != DT_DIR || !mendAndFindSubdirectory(entry);
  } catch (const sys::Doubt& doubt) {
    doubt_.raise(doubt.reason);
    return true;
  }

  bool enter(const walk::Entry& /*entry*/, int /*fd*/, const sys::Stat& /*stat*/) override { return true; }
  // Only a file that has just taken a directory's name gets here.
  void visit(const walk::Entry& /*entry*/, const sys::Stat& /*stat*/) override { doubt_.raise("needs-name"); }

  uint64_t run() {
    tree_.watchForMoves();
    walk::walkBelowRoot(tree_, *this, walk::Pass::kRepeated);
    // The walk that follows a doubt meets the same failures, and must not count them again.
    tree_.rememberFailures();
    if (tree_.mayHaveMoves || tree_.counters.failures.count() > 0) doubt_.raise("needs-name");
    doubt_.rethrow();
    return directories_.total();
  }

 private:
  bool mendAndFindSubdirectory(const walk::Entry& entry) {
    constexpr uint32_t kLinksOfLeaf = 2;
    before_(entry.listedIno, entry.lane);
    sys::Fd pinned;
    sys::Stat stat;
    if (sys::pin(entry.parentFd, entry.name, pinned) != 0 ||
        sys::stat(sys::Target::pinned(pinned.get()), stat) != 0 || !stat.isDirectory() || stat.isMountRoot ||
        stat.id.ino != entry.listedIno) {
      throw sys::Doubt("needs-name");
    }
    mender_.mendPinned(pinned, stat, entry.lane);
    directories_.add(entry.lane);
    if (stat.links != kLinksOfLeaf) return true;
    tree_.lookForMoves(pinned.get());
    return false;
  }

  walk::Tree& tree_;
  Mender& mender_;
  const BeforeDirectory& before_;
  sys::FirstDoubt doubt_;
  walk::Counter directories_;
};

}  // namespace

uint64_t mendDirectories(walk::Tree& tree, Mender& mender, const BeforeDirectory& before) {
  return DirectoryMender(tree, mender, before).run();
}

}  // namespace ops
