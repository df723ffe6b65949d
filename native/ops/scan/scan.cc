#include "ops/scan/scan.h"

#include <algorithm>
#include <system_error>
#include <thread>

#include "ops/scan/hints.h"
#include "ops/scan/mender.h"
#include "sys/error.h"
#include "sys/scan/ext4_source.h"
#include "sys/scan/xfs_source.h"

namespace ops {
namespace {

// How many entries a walk would meet for this inode.
uint64_t namesOf(const sys::Stat& stat) {
  return stat.isDirectory() ? 1 : stat.links;
}

enum class Access : uint8_t { kReads, kWrites };

class Scan {
 public:
  // Called on many threads at once. Returns whether the inode took real work. Throws a Doubt to give up.
  using Visit = std::function<bool(const sys::ScannedInode&, unsigned lane)>;

  Scan(walk::Tree& tree, ScanState& state) : tree_(tree), state_(state) {}

  // Returns whether `work` ran to its end without a Doubt.
  template <typename Work>
  bool attempt(Work work) {
    if (!state_.mount) return false;
    try {
      const sys::ScannedMount& mount = *state_.mount;
      if (mount.fsType != "xfs" && mount.fsType != "ext4") throw sys::Doubt("other-filesystem");
      if (!mount.isWholeFilesystem) throw sys::Doubt("part-of-filesystem");
      mount_ = &mount;
      work();
      return true;
    } catch (const sys::Doubt& doubt) {
      state_.whyNot = doubt.reason;
    } catch (const sys::Error&) {
      state_.whyNot = "unreadable";
    }
    return false;
  }

  // For a tree that will be walked after all.
  void assistWalk(Access access) {
    if (mount_ == nullptr || mount_->fsType != "ext4") return;
    try {
      source();
      // To list a directory that has no index, such as lost+found, ext4 reads its device ahead, and the
      // further the more is cached before it (ext4_readdir). Behind our long reads, that would run on into
      // file data.
      tree_.directories.stopReadingAhead();
      tree_.beforeReading = [ext4 = ext4_, access](uint64_t ino) {
        // A prime, so that it falls anywhere in the block groups, which are often only partly used.
        constexpr uint64_t kInodesPerWriteback = 1021;
        ext4->readAhead(ino);
        if (access == Access::kWrites && ino % kInodesPerWriteback == 0) ext4->startWriteback();
      };
    } catch (const sys::Doubt&) {
      return;
    }
  }

  // Throws a Doubt if the tree is not exactly the filesystem's inodes, or if they must be read slowly.
  void expectEveryInode() const {
    if (mount_->hasMountsBelow) throw sys::Doubt("mounts-below");
    if (!tree_.excludes.isEmpty()) throw sys::Doubt("excludes");
    // One call stands for thousands of a walk's, so a cap on calls would mean nothing.
    if (tree_.pacing.callsPerSecond != 0) throw sys::Doubt("call-cap");
  }

  // Throws a Doubt if the inodes alone cannot tell whether the tree is as desired, or will not.
  Hints hintsFor(const DesiredState& desired) {
    expectEveryInode();
    if (!desired.label.empty()) throw sys::Doubt("label");
    // What an entry gets then depends on the directories above it.
    if (desired.modes == Modes::kNeeded) throw sys::Doubt("needs-name");
    if (desired.project) throw sys::Doubt("tagging");
    const sys::Stat& root = tree_.root;
    if (desired.owner.value_or(root.uid) != root.uid || desired.group.value_or(root.gid) != root.gid)
      throw sys::Doubt("root-differs");
    return {desired, root, readRoot().stat, mount_->isIdMapped};
  }

  sys::InodeSource& source() {
    if (!source_ && mount_->fsType == "xfs")
      source_ = sys::openXfsSource(tree_.rootFd, tree_.root.id.dev, *mount_);
    if (!source_) source_ = ext4_ = sys::openExt4Source(tree_.root.id.dev);
    return *source_;
  }

  sys::ScannedInode readRoot() {
    const auto root = source().readOne(tree_.root.id.ino);
    if (!root || !root->stat.isDirectory()) throw sys::Doubt("unreadable");
    return *root;
  }

  // Shows `visit` every inode but the root. Throws the first Doubt of any worker.
  void visitBelowRoot(const Visit& visit) {
    sys::InodeSource& inodes = source();
    std::atomic<size_t> ended = 0;
    std::vector<std::jthread> workers;
    try {
      while (workers.size() < width()) {
        workers.emplace_back([&, lane = static_cast<unsigned>(workers.size())] {
          work(inodes, visit, lane);
          ++ended;
          tree_.stop.wake();
        });
      }
    } catch (const std::system_error&) {
      if (workers.empty()) giveUp("unreadable");
    }
    tree_.counters.threads = static_cast<unsigned>(workers.size());
    tree_.stop.waitFor([&] { return ended == workers.size(); });
    // The workers may now stay in a call on a dead disk for good.
    if (tree_.stop.requested()) tree_.budget.leave();
    workers.clear();
    if (doubt_ != nullptr) throw sys::Doubt(doubt_);
    tree_.counters.scanned.add(0, state_.names);
    state_.wasScanned = true;
  }

 private:
  // Each worker keeps a long read or dozens of short ones in flight, so a few fill a disk's queue.
  [[nodiscard]] unsigned width() const {
    const unsigned automatic = std::clamp(sys::usableCores() * 2, 4U, 16U);
    return std::min(tree_.pacing.threads != 0 ? tree_.pacing.threads : automatic, tree_.budget.threads());
  }

  void work(sys::InodeSource& inodes, const Visit& visit, unsigned lane) try {
    std::atomic<bool> resting = false;
    const sys::WorkerScope scope(tree_.pacing.priority, nullptr, resting);
    walk::Yielding yielding(tree_.pacing, tree_.stop);
    std::vector<sys::ScannedInode> batch;
    // Once a pod has the disk, one worker's reads are enough for it to bear.
    while (!isOver() && (lane == 0 || !tree_.pacing.yields) && inodes.readNext(lane, batch)) {
      uint64_t names = 0;
      for (const sys::ScannedInode& inode : batch) {
        if (isOver()) break;
        if (inode.stat.id.ino == tree_.root.id.ino) continue;
        if (visit(inode, lane)) yielding.afterTask();
        names += namesOf(inode.stat);
      }
      state_.names += names;
      if (!batch.empty()) yielding.afterTask();
      batch.clear();
    }
  } catch (const sys::Doubt& doubt) {
    giveUp(doubt.reason);
  } catch (const std::bad_alloc&) {
    giveUp("unreadable");
  }

  void giveUp(const char* reason) {
    const char* none = nullptr;
    doubt_.compare_exchange_strong(none, reason);
  }

  [[nodiscard]] bool isOver() const { return doubt_ != nullptr || tree_.stop.requested(); }

  walk::Tree& tree_;
  ScanState& state_;
  const sys::ScannedMount* mount_ = nullptr;  // Set once the root is known to be a whole XFS or ext4.
  std::shared_ptr<sys::InodeSource> source_;
  std::shared_ptr<sys::Ext4Source> ext4_;
  std::atomic<const char*> doubt_ = nullptr;
};

template <typename Work>
bool scanOrAssistWalk(walk::Tree& tree, ScanState& state, Access access, Work work) {
  Scan scan(tree, state);
  if (scan.attempt([&] { work(scan); })) return true;
  scan.assistWalk(access);
  return false;
}

}  // namespace

bool prepareByScan(walk::Tree& tree, const DesiredState& desired, Problems& problems, WriteGate& gate,
                   ScanState& state) {
  walk::Counter spared;
  const bool isDone = scanOrAssistWalk(tree, state, Access::kWrites, [&](Scan& scan) {
    const Hints hints = scan.hintsFor(desired);
    Mender mender(tree, scan.source(), desired, problems, gate);
    scan.visitBelowRoot([&](const sys::ScannedInode& inode, unsigned lane) {
      const bool mightNeedWork = hints.mightNeedWork(inode.stat);
      if (mightNeedWork) {
        mender.mend(inode, lane);
      } else if (hints.isSpared(inode.stat)) {
        spared.add(lane, namesOf(inode.stat));
      }
      return mightNeedWork;
    });
  });
  // A walk that follows counts them all again.
  problems.leftAlone = isDone ? problems.leftAlone + spared.total() : 0;
  return isDone;
}

bool scanFindsNoDifference(walk::Tree& tree, const DesiredState& desired, ScanState& state) {
  return scanOrAssistWalk(tree, state, Access::kReads, [&](Scan& scan) {
    const Hints hints = scan.hintsFor(desired);
    scan.visitBelowRoot([&](const sys::ScannedInode& inode, unsigned /*lane*/) {
      if (hints.mightNeedWork(inode.stat)) throw sys::Doubt("needs-name");
      return false;
    });
  });
}

std::optional<Usage> measureByScan(walk::Tree& tree, ScanState& state) {
  walk::Counter blocks;
  walk::Counter inodes;
  const auto count = [&](const sys::ScannedInode& inode, unsigned lane) {
    if (inode.hidesBlocks) throw sys::Doubt("needs-name");
    blocks.add(lane, inode.stat.blocks);
    inodes.add(lane);
    return false;
  };
  const bool isDone = scanOrAssistWalk(tree, state, Access::kReads, [&](Scan& scan) {
    scan.expectEveryInode();
    count(scan.readRoot(), 0);
    scan.visitBelowRoot(count);
  });
  return isDone ? std::optional(Usage{blocks.total() * S_BLKSIZE, inodes.total()}) : std::nullopt;
}

void probeScan(walk::Tree& tree, ScanState& state) {
  Scan scan(tree, state);
  scan.attempt([&] {
    scan.expectEveryInode();
    pinScanned(scan.source(), tree.rootFd, scan.readRoot());
  });
}

}  // namespace ops
