#include "ops/write/writer.h"

#include "ops/label.h"
#include "ops/write/set_id.h"
#include "sys/open.h"
#include "sys/thread.h"

namespace ops {
namespace {

int setMode(sys::Target target, const sys::Stat& seen, uint32_t mode) {
  int error = sys::chmod(target, mode);
  if (error != EOPNOTSUPP || target.kind != sys::Target::Kind::kNamed) return error;
  // Either the storage's own answer, or a symlink had the name for a moment. A pinned inode tells which.
  sys::Fd pinned;
  sys::Stat now;
  error = sys::pin(target.fd, target.name, pinned);
  if (error == 0) error = sys::stat(sys::Target::pinned(pinned.get()), now);
  if (error != 0) return error;
  const bool replaced = now.id != seen.id || now.isSymlink();
  return replaced ? ENOENT : sys::chmod(sys::Target::pinned(pinned.get()), mode);
}

// Zero where the filesystem does not tell.
uint64_t birthOf(sys::Target target) {
  sys::Fd pinned;
  sys::Stat stat;
  if (target.kind == sys::Target::Kind::kNamed && sys::pin(target.fd, target.name, pinned) != 0) return 0;
  return sys::stat(sys::Target::pinned(pinned ? pinned.get() : target.fd), stat) == 0 ? stat.bornNs : 0;
}

}  // namespace

Writer::Writer(walk::Tree& tree, const DesiredState& desired, Problems& problems, WriteGate& gate)
    : tree_(tree),
      desired_(desired),
      problems_(problems),
      gate_(gate),
      outcomes_(tree, desired, problems),
      labelWithNul_(desired.label + '\0') {}

bool Writer::needsPin(const sys::Stat& stat) const {
  if (desired_.project && stat.isRegular()) return true;
  const Ownership want = desired_.ownershipOf(stat);
  if (want == Ownership::of(stat)) return false;
  return isSetIdFile(stat) || desired_.isPods(stat) ||
         (want.mode != stat.permissions() && !sys::canChmodByName());
}

void Writer::noteIfSpared(const sys::Stat& stat) {
  if (!desired_.bornBeforeNs && desired_.asksOwnership() && desired_.spares(stat)) ++problems_.leftAlone;
}

bool Writer::write(const walk::Entry& entry, sys::Target target, sys::Target labelTarget,
                   const sys::Stat& stat, const Needs& needs) {
  noteIfSpared(stat);
  if (!needs.any()) return false;
  const uint64_t bornNs = desired_.bornBeforeNs ? birthOf(target) : 0;
  if (bornNs > desired_.bornBeforeNs.value_or(0)) return false;
  const auto isMismatched = [&] { return needs.label || (needs.ownership && desired_.isMismatched(stat)); };
  // Only a walk with pods reads this count, and other walks are spared the shared write.
  if (desired_.pods != nullptr && isMismatched()) ++problems_.mismatched;
  if (!gate_.pass()) return false;
  bool wrote = needs.ownership && (desired_.isPods(stat) ? writeOwnershipBesidePod(entry, target)
                                                         : writeOwnership(entry, target, stat));
  if (needs.label && !outcomes_.isGivenUp(Write::kLabel)) {
    wrote |=
        outcomes_.record(Write::kLabel, sys::setXattr(labelTarget, kLabelXattr, labelWithNul_), entry, stat);
  }
  if (needs.project && desired_.project && !outcomes_.isGivenUp(Write::kProject)) {
    const int fd = needs.opened ? needs.opened.get() : target.fd;
    wrote |= outcomes_.record(Write::kProject, sys::setProject(fd, desired_.project->of(stat)), entry, stat);
  }
  // One that was renamed between two writes is counted when it is found again.
  const bool counts = wrote && !entry.hasVanished;
  if (counts) tree_.counters.changed.add(entry.lane);
  if (wrote && bornNs != 0 && !entry.hasFailed && isMismatched()) ++problems_.missedBefore;
  return counts;
}

bool Writer::tryLabel(const walk::Entry& entry) {
  if (outcomes_.isGivenUp(Write::kLabel) || !gate_.pass()) return false;
  if (sys::setXattr(entry.target(), kLabelXattr, labelWithNul_) != 0) return false;
  if (desired_.pods != nullptr) ++problems_.mismatched;
  tree_.counters.changed.add(entry.lane);
  return true;
}

// The pod may have changed the entry while this thread waited for the mark or for its turn. No call compares
// and sets a mode or a group, so the entry is read again with no wait before the write.
bool Writer::writeOwnershipBesidePod(const walk::Entry& entry, sys::Target target) {
  const sys::Burst burst;
  sys::Stat now;
  if (const int error = sys::stat(sys::Target::pinned(target.fd), now); error != 0) {
    tree_.fail(entry, "stat", error);
    return false;
  }
  std::string label;
  if (desired_.pods->mayBeOnlyRelabelled(now) && sys::getXattr(target, kLabelXattr, label) != 0) {
    ++problems_.leftAlone;
    return false;
  }
  return writeOwnership(entry, target, now);
}

bool Writer::writeOwnership(const walk::Entry& entry, sys::Target target, const sys::Stat& stat) {
  const Ownership want = desired_.ownershipOf(stat);
  std::optional<SetIdGuard> guard;
  if (isSetIdFile(stat) && (want.mode & kSetIdBits) != 0) guard.emplace(target, stat, tree_.storage.isNfs);

  // After a kill between the two calls, a resumed sweep takes the new ctime for the pod's work and leaves the
  // entry alone. The mode goes first because its owner, the pod, can then use the entry whatever its group
  // is. Best effort accepts, as kubelet does after a failed chown, that the old group may get the wider mode.
  const bool modeFirst = desired_.isPods(stat) && desired_.bestEffort && !isSetIdFile(stat) &&
                         want.mode != stat.permissions() && !outcomes_.isGivenUp(Write::kChmod);
  const bool chmodded =
      modeFirst && outcomes_.record(Write::kChmod, setMode(target, stat, want.mode), entry, stat);

  bool chowned = false;
  if (want.uid != stat.uid || want.gid != stat.gid) {
    const uint32_t uid = want.uid == stat.uid ? sys::kKeepId : want.uid;
    const uint32_t gid = want.gid == stat.gid ? sys::kKeepId : want.gid;
    const auto chown = [&] {
      const int error = sys::chown(target, uid, gid);
      const bool isInDoubt = desired_.modes == Modes::kNeeded && !outcomes_.hasSucceeded(Write::kChown);
      return error == 0 && isInDoubt ? verifyGroup(target, want.gid) : error;
    };
    chowned = !outcomes_.isGivenUp(Write::kChown) && outcomes_.record(Write::kChown, chown(), entry, stat);
    // Wider modes would go to the old group.
    if (!chowned && !desired_.bestEffort) return false;
  }

  if (modeFirst) return chmodded || chowned;

  const bool modeIsRight = want.mode == stat.permissions() && !(chowned && isSetIdFile(stat));
  if (modeIsRight || outcomes_.isGivenUp(Write::kChmod)) return chowned;
  const auto chmodTo = [&](uint32_t mode) {
    return outcomes_.record(Write::kChmod, setMode(target, stat, mode), entry, stat);
  };
  if (!guard) return chmodTo(want.mode) || chowned;
  if (guard->holds()) {
    if (!chmodTo(want.mode)) return chowned;
    if (guard->hasHeld()) return true;
  }
  problems_.droppedSetId.add([&] { return entry.path(); });
  return chmodTo(want.mode & ~kSetIdBits) || chowned;
}

}  // namespace ops
