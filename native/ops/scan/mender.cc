#include "ops/scan/mender.h"

#include <ctime>

#include "ops/write/set_id.h"
#include "sys/open.h"

namespace ops {
namespace {

// The kernel lists this many bytes of a directory in about the time that a walk spends on one inode.
constexpr int64_t kListedBytesPerInode = 512;
constexpr int64_t kListedBytesAtLeast = 16 << 20;

uint64_t fileClockNs() {
  timespec now{};
  clock_gettime(CLOCK_REALTIME_COARSE, &now);
  return static_cast<uint64_t>(now.tv_sec) * std::nano::den + now.tv_nsec;
}

sys::Stat statOrDoubt(sys::Target target) {
  sys::Stat stat;
  if (sys::stat(target, stat) != 0) throw sys::Doubt("needs-name");
  return stat;
}

}  // namespace

sys::Fd pinScanned(sys::InodeSource& source, int rootFd, const sys::ScannedInode& inode) {
  sys::Fd pinned;
  const int error = source.pin(rootFd, inode, pinned);
  if (error == 0) return pinned;
  if (error == EPERM || error == EACCES || error == ENOSYS) throw sys::Doubt("no-permission");
  const auto now = source.readOne(inode.stat.id.ino);
  if (now && now->generation == inode.generation) throw sys::Doubt("needs-name");
  return {};
}

Mender::Mender(walk::Tree& tree, sys::InodeSource& source, const DesiredState& desired, Problems& problems,
               WriteGate& gate)
    : tree_(tree),
      source_(source),
      desired_(desired),
      startedNs_(fileClockNs()),
      listedBytesLeft_(kListedBytesAtLeast + static_cast<int64_t>(source.count()) * kListedBytesPerInode),
      ownTree_(tree.rootFd, tree.excludes, tree.pacing, ownStop_, ownCounters_),
      inspector_(ownTree_, desired, problems),
      writer_(ownTree_, desired, problems, gate) {
  ownTree_.budget.leave();
}

void Mender::mend(const sys::ScannedInode& inode, unsigned lane) {
  const sys::Fd pinned = pinScanned(source_, tree_.rootFd, inode);
  const sys::Stat stat = pinned ? statOrDoubt(sys::Target::pinned(pinned.get())) : sys::Stat();
  if (stat.links == 0) return;
  if (stat.isDirectory()) payForPathOf(pinned);

  mendPinned(pinned, stat, lane);

  // Entries that were made here before the write got the old group, and the scan may have passed their place.
  const Ownership want = desired_.ownershipOf(stat);
  const bool passesOnNewGroup = want.gid != stat.gid || (want.mode & ~stat.mode & S_ISGID) != 0;
  if (stat.isDirectory() && passesOnNewGroup && mayHaveNewEntries(pinned)) throw sys::Doubt("needs-name");
}

// To open a directory by its handle, the kernel searches the parent for its name (reconnect_path). Many
// directories in one large parent would so cost far more than a walk.
void Mender::payForPathOf(const sys::Fd& directory) {
  sys::Fd parent;
  if (sys::pin(directory.get(), "..", parent) != 0) return;
  const auto size = static_cast<int64_t>(statOrDoubt(sys::Target::pinned(parent.get())).size);
  if ((listedBytesLeft_ -= size) < 0) throw sys::Doubt("many-wrong");
}

void Mender::mendPinned(const sys::Fd& pinned, const sys::Stat& stat, unsigned lane) {
  const auto target = sys::Target::pinned(pinned.get());
  walk::Entry entry = ownTree_.rootEntry();
  entry.lane = lane;
  const Needs needs = inspector_.needsOf(entry, target, stat);
  if (needs.ownership && stat.isImmutable) throw sys::Doubt("needs-name");

  // A set-ID file that is open for writing loses its bits, and the warning should name it. If a writer comes
  // only after this look, the warning gives the inode's number.
  std::string number;
  if (needs.ownership && isSetIdFile(stat)) {
    if (!SetIdGuard(target, stat, false).holds()) throw sys::Doubt("needs-name");
    number = "inode " + std::to_string(stat.id.ino);
    entry.name = number.c_str();
  }

  if (writer_.write(entry, target, target, stat, needs)) tree_.counters.changed.add(lane);
  if (entry.hasFailed || ownStop_.requested()) throw sys::Doubt("needs-name");
}

bool Mender::mayHaveNewEntries(const sys::Fd& directory) const {
  const uint64_t modifiedNs = statOrDoubt(sys::Target::pinned(directory.get())).modifiedNs;
  // Inodes of 128 bytes keep whole seconds only.
  return modifiedNs + (modifiedNs % std::nano::den == 0 ? std::nano::den : 0) >= startedNs_;
}

}  // namespace ops
