#include "ops/prepare.h"

#include <chrono>

#include "ops/write/aliases.h"
#include "ops/write/links.h"
#include "ops/write/writer.h"
#include "sys/open.h"
#include "walk/walker.h"

namespace ops {
namespace {

// Files in a tree tend to need the same, so after one that had to be pinned, the next is pinned at once.
thread_local bool expectsToPin = false;

// The wrong labels that one worker has met in a row. Reading a label spares a correct entry a write, but in a
// long run it is wasted. So only a few are read then, to notice where the run ends.
class alignas(64) LabelRun {
 public:
  [[nodiscard]] bool sparesRead() const { return length_ >= kLongRun && length_ % kReadOneIn != 0; }
  void note(bool wasWrong) { length_ = wasWrong ? length_ + 1 : 0; }

 private:
  static constexpr uint64_t kLongRun = 64;
  static constexpr uint64_t kReadOneIn = 16;
  uint64_t length_ = 0;
};

class Preparer : public walk::Visitor {
 public:
  Preparer(walk::Tree& tree, const DesiredState& desired, Problems& problems, WriteGate& gate)
      : tree_(tree),
        desired_(desired),
        inspector_(tree, desired, problems),
        writer_(tree, desired, problems, gate),
        links_(tree),
        aliases_(
            tree,
            [this](auto& entry, auto target, auto& stat) {
              return inspector_.needsOf(entry, target, stat).any();
            },
            [this](auto& entry, auto target, auto& stat) { apply(entry, target, stat); }) {}

  [[nodiscard]] bool writes() const override { return true; }

  // Always by descriptor: by name, a directory's setgid bit could land on a file that was swapped in.
  bool enter(const walk::Entry& entry, int fd, const sys::Stat& stat) override {
    sys::Stat withBirth = stat;
    if (desired_.pods != nullptr && desired_.pods->goesByBirth(stat))
      sys::stat(sys::Target::pinned(fd), withBirth);
    apply(entry, sys::Target::open(fd), withBirth);
    return !desired_.isShielded(stat);
  }

  // The new mode may let its owner in.
  bool visitLocked(const walk::Entry& entry) override {
    sys::Stat stat;
    sys::Fd pinned;
    if (sys::stat(entry.target(), stat) != 0 || !stat.isDirectory() || stat.isMountRoot) return false;
    if (desired_.ownershipOf(stat) == Ownership::of(stat) || !inspector_.pin(entry, pinned, stat))
      return false;
    apply(entry, sys::Target::pinned(pinned.get()), stat);
    return true;
  }

  bool visitWithoutStat(const walk::Entry& entry) override {
    if (isLabelOnly()) return relabelWithoutStat(entry);
    sys::Fd pinned;
    sys::Stat stat;
    if (!expectsToPin || sys::pin(entry.parentFd, entry.name, pinned) != 0) return false;
    const auto target = sys::Target::pinned(pinned.get());
    const bool ordinary = sys::stat(target, stat) == 0 && stat.isRegular() && !stat.isMountRoot &&
                          stat.id.ino == entry.listedIno && !stat.hasOtherNames();
    expectsToPin = ordinary && writer_.needsPin(stat);
    if (ordinary) applyPinned(entry, target, stat);
    return ordinary;
  }

  void visit(const walk::Entry& entry, const sys::Stat& seen) override {
    if (seen.hasOtherNames()) return visitLinked(entry, seen);
    if (isLabelOnly()) return relabel(entry, seen);
    if (!writer_.needsPin(seen)) return applyByName(entry, seen);
    sys::Fd pinned;
    sys::Stat stat = seen;
    if (!inspector_.pin(entry, pinned, stat)) return;
    expectsToPin = stat.id.ino == entry.listedIno;
    applyPinned(entry, sys::Target::pinned(pinned.get()), stat);
  }

  void apply(const walk::Entry& entry, sys::Target target, const sys::Stat& stat) {
    writer_.write(entry, target, target, stat, needsOf(entry, target, stat));
  }

  void applyToLinked() {
    links_.finish([this](auto& entry, auto target, auto& stat) { apply(entry, target, stat); });
    aliases_.finish();
  }

 private:
  // A server may have put another file under the name, unknown to the kernel's cache. The writes then went to
  // that file, and their replies have brought its attributes.
  void applyByName(const walk::Entry& entry, const sys::Stat& seen) {
    apply(entry, entry.target(), seen);
    if (!tree_.storage.isRemote || entry.hasFailed || desired_.ownershipOf(seen) == Ownership::of(seen))
      return;
    sys::Stat now;
    if (sys::stat(entry.target(), now, sys::Freshness::kCached) != 0) return;
    const bool isAnother = now.id != seen.id || now.mode != seen.mode;
    if (isAnother && desired_.ownershipOf(now) != Ownership::of(now)) tree_.fail(entry, "stat", ESTALE);
  }

  // Only an entry that is written anyway, for its ownership, has its label go unread.
  Needs needsOf(const walk::Entry& entry, sys::Target target, const sys::Stat& stat) {
    LabelRun& run = labelRuns_[entry.lane];
    const bool unread =
        run.sparesRead() && !desired_.project && desired_.ownershipOf(stat) != Ownership::of(stat);
    Needs needs = unread ? Needs{.ownership = true, .label = true, .project = false, .opened = {}}
                         : inspector_.needsOf(entry, target, stat);
    run.note(needs.label);
    return needs;
  }

  [[nodiscard]] bool isLabelOnly() const { return !desired_.asksOwnership() && !desired_.project; }

  // A write that fails unread proves nothing, as the label may have been right.
  void relabel(const walk::Entry& entry, const sys::Stat& stat) {
    LabelRun& run = labelRuns_[entry.lane];
    if (run.sparesRead() && writer_.tryLabel(entry)) return run.note(true);
    Needs needs;
    needs.label = inspector_.needsLabel(entry, entry.target());
    writer_.write(entry, entry.target(), entry.target(), stat, needs);
    run.note(needs.label && !entry.hasFailed);
  }

  // A stat serves a label only to find mount points and hard links, so it can often be left out.
  bool relabelWithoutStat(const walk::Entry& entry) {
    if (desired_.hasMountsBelow || desired_.guardLinks) return false;
    // Any file may have another name, which another worker may be at.
    const std::lock_guard lock(lockOf(entry.listedIno));
    relabel(entry, {});
    return true;
  }

  // The label goes by name all the same: that follows no symlink, and is far cheaper than through /proc.
  void applyPinned(const walk::Entry& entry, sys::Target pinned, const sys::Stat& stat) {
    const sys::Target inspected = desired_.project ? pinned : entry.target();
    writer_.write(entry, pinned, entry.target(), stat, needsOf(entry, inspected, stat));
  }

  void visitLinked(const walk::Entry& entry, sys::Stat stat) {
    const bool mayBeRight = !desired_.project && desired_.ownershipOf(stat) == Ownership::of(stat);
    if (mayBeRight && !inspector_.needsLabel(entry, entry.target())) return writer_.noteIfSpared(stat);
    if (desired_.guardLinks && aliases_.covers(entry, stat)) return aliases_.add(entry);
    // Two workers on one inode would count it twice, and could undo each other's care for set-ID bits.
    const std::lock_guard lock(lockOf(stat.id.ino));
    sys::Fd pinned;
    if (!inspector_.pin(entry, pinned, stat)) return;
    const auto target = sys::Target::pinned(pinned.get());
    const Needs needs = inspector_.needsOf(entry, target, stat);
    if (needs.any() && desired_.guardLinks && !links_.isLastName(entry, stat)) return;
    writer_.write(entry, target, target, stat, needs);
    sys::Stat now;
    if (desired_.guardLinks && sys::stat(target, now, sys::Freshness::kCached) == 0 && now.id != stat.id) {
      links_.noteSplit(stat.id);
    }
  }

  std::mutex& lockOf(uint64_t ino) { return inodeLocks_[ino % inodeLocks_.size()]; }

  walk::Tree& tree_;
  const DesiredState& desired_;
  Inspector inspector_;
  Writer writer_;
  LinkGuard links_;
  AliasGuard aliases_;
  std::vector<std::mutex> inodeLocks_{2039};
  std::vector<LabelRun> labelRuns_{walk::Budget::kProcessThreads};
};

void runPass(walk::Tree& tree, const DesiredState& desired, Problems& problems, WriteGate& gate,
             walk::Pass pass) {
  Preparer preparer(tree, desired, problems, gate);
  tree.watchForMoves();
  walk::walkBelowRoot(tree, preparer, pass);
  preparer.applyToLinked();
}

}  // namespace

// An entry that is moved from a directory not yet walked into one already walked escapes a pass. So a tree
// whose directories changed meanwhile gets more passes, until one of them finds nothing that had escaped.
void prepareBelowRoot(walk::Tree& tree, const DesiredState& desired, Problems& problems, WriteGate& gate) {
  constexpr int kMostRepeats = 4;
  if (desired.isShielded(tree.root)) return;
  DesiredState again = desired;
  again.bornBeforeNs = std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
  again.project.reset();  // Tracking has confirming passes of its own.
  runPass(tree, desired, problems, gate, walk::Pass::kFirst);
  if (!again.asksOwnership() && again.label.empty()) return;

  const uint64_t vanished = tree.counters.vanished;
  for (int repeat = 0; tree.mayHaveMoves && !tree.stop.requested() && tree.rememberFailures(); ++repeat) {
    if (repeat == kMostRepeats) {
      tree.failOutright(tree.rootEntry(), "settle", EAGAIN);
      break;
    }
    problems.missedBefore = 0;
    runPass(tree, again, problems, gate, walk::Pass::kRepeated);
    if (problems.missedBefore == 0) break;
  }
  tree.counters.vanished = vanished;
}

void prepareRoot(walk::Tree& tree, const DesiredState& ofTree, Problems& problems, WriteGate& gate) {
  const DesiredState desired = ofTree.ofRoot(tree.root);
  const walk::Entry entry = tree.rootEntry();
  const sys::Target target = tree.rootTarget();
  if (desired.guardLinks && tree.root.hasOtherNames()) {
    if (Inspector(tree, desired, problems).needsOf(entry, target, tree.root).any())
      tree.fail(entry, "link", EMLINK);
    return;
  }
  Preparer(tree, desired, problems, gate).apply(entry, target, tree.root);
  if (entry.hasFailed || desired.ownershipOf(tree.root) == Ownership::of(tree.root)) return;
  if (isLeftToAcl(desired, target)) return;

  // Some storage accepts a chown or chmod and ignores it, as the kernel does setgid without CAP_FSETID.
  sys::Stat now;
  if (const int error = sys::stat(target, now)) {
    tree.fail(entry, "stat", error);
  } else if (desired.ownershipOf(now) != Ownership::of(now)) {
    tree.fail(entry, "verify", EOPNOTSUPP);
  }
}

void probeGroup(walk::Tree& tree, const DesiredState& ofTree, WriteGate& gate) {
  const sys::Target target = tree.rootTarget();
  const DesiredState desired = ofTree.ofRoot(tree.root);
  const uint32_t group = desired.ownershipOf(tree.root).gid;
  if (group == tree.root.gid || !tree.root.isDirectory() || tree.root.isImmutable) return;
  if (isLeftToAcl(desired, target) || !gate.pass()) return;
  int error = sys::chown(target, sys::kKeepId, group);
  if (error == 0) error = verifyGroup(target, group);
  if (error == 0) error = sys::chown(target, sys::kKeepId, tree.root.gid);
  if (error != 0) tree.abort({".", "chown", error});
}

}  // namespace ops
