#include "ops/scan/scan.h"

#include <algorithm>
#include <mutex>
#include <string_view>
#include <system_error>
#include <thread>

#include "ops/scan/directories.h"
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
  using Step = std::function<bool(unsigned lane)>;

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
      tree_.isWholeFilesystem = true;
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

  // Throws a Doubt if the inodes alone cannot tell whether the tree is as desired.
  Hints hintsFor(const DesiredState& desired) {
    expectEveryInode();
    if (!desired.label.empty()) throw sys::Doubt("label");
    // What an entry gets then depends on the directories above it.
    if (desired.modes == Modes::kNeeded) throw sys::Doubt("needs-name");
    if (desired.project) throw sys::Doubt("tagging");
    return {desired, tree_.root, readRoot().stat, mount_->isIdMapped};
  }

  // Whether reads from the disk will bound the work. Only on XFS does a scan need fewer of those than a walk.
  bool isColdXfs() {
    source();
    return xfs_ && !xfs_->isCached();
  }

  sys::InodeSource& source() {
    if (!source_ && mount_->fsType == "xfs")
      source_ = xfs_ = sys::openXfsSource(tree_.rootFd, tree_.root.id.dev, *mount_, tree_.stop);
    if (!source_) source_ = ext4_ = sys::openExt4Source(tree_.root.id.dev);
    return *source_;
  }

  sys::ScannedInode readRoot() {
    const auto root = source().readOne(tree_.root.id.ino);
    if (!root || !root->stat.isDirectory()) throw sys::Doubt("unreadable");
    return *root;
  }

  // On XFS, shows `visit` the inodes that are stored near this one, unless it has seen them.
  void visitAround(uint64_t ino, const Visit& visit, unsigned lane) {
    std::vector<sys::ScannedInode> batch;
    xfs_->readAround(ino, batch);
    visitBatch(batch, visit, lane);
  }

  // Shows `visit` every inode but the root and those that `visitAround` has shown.
  void visitBelowRoot(const Visit& visit) {
    sys::InodeSource& inodes = source();
    repeatOnWorkers([&](unsigned lane) {
      std::vector<sys::ScannedInode> batch;
      const bool goesOn = inodes.readNext(batch);
      visitBatch(batch, visit, lane);
      return goesOn;
    });
  }

  // Each worker takes steps until one returns false. Throws the first Doubt of any worker.
  void repeatOnWorkers(const Step& step) {
    std::atomic<size_t> ended = 0;
    std::vector<std::jthread> workers;
    try {
      while (workers.size() < width()) {
        workers.emplace_back([&, lane = static_cast<unsigned>(workers.size())] {
          work(step, lane);
          ++ended;
          tree_.stop.wake();
        });
      }
    } catch (const std::system_error&) {
      if (workers.empty()) doubt_.raise("unreadable");
    }
    tree_.counters.threads = static_cast<unsigned>(workers.size());
    tree_.stop.waitFor([&] { return ended == workers.size(); });
    // The workers may now stay in a call on a dead disk for good.
    if (tree_.stop.requested()) tree_.budget.leave();
    workers.clear();
    doubt_.rethrow();
  }

  // Call it once no walk has to follow.
  void finish() {
    tree_.counters.scanned.add(0, names_);
    state_.wasScanned = true;
    state_.whyNot = nullptr;
  }

 private:
  // Each worker keeps a long read or dozens of short ones in flight, so a few fill a disk's queue.
  [[nodiscard]] unsigned width() const {
    const unsigned automatic = std::clamp(sys::usableCores() * 2, 4U, 16U);
    return std::min(tree_.pacing.threads != 0 ? tree_.pacing.threads : automatic, tree_.budget.threads());
  }

  void work(const Step& step, unsigned lane) try {
    std::atomic<bool> resting = false;
    const sys::WorkerScope scope(tree_.pacing.priority, nullptr, resting);
    walk::Yielding yielding(tree_.pacing, tree_.stop);
    // Once a pod has the disk, one worker's reads are enough for it to bear.
    while (!isOver() && (lane == 0 || !tree_.pacing.yields) && step(lane)) yielding.afterTask();
  } catch (const sys::Doubt& doubt) {
    doubt_.raise(doubt.reason);
  } catch (const std::bad_alloc&) {
    doubt_.raise("unreadable");
  }

  void visitBatch(const std::vector<sys::ScannedInode>& batch, const Visit& visit, unsigned lane) {
    walk::Yielding yielding(tree_.pacing, tree_.stop);
    uint64_t names = 0;
    for (const sys::ScannedInode& inode : batch) {
      if (isOver()) break;
      if (inode.stat.id.ino == tree_.root.id.ino) continue;
      if (visit(inode, lane)) yielding.afterTask();
      names += namesOf(inode.stat);
    }
    // Progress does not fall back where one scan follows another.
    const uint64_t total = names_ += names;
    for (uint64_t shown = state_.names; shown < total && !state_.names.compare_exchange_weak(shown, total);) {
    }
  }

  [[nodiscard]] bool isOver() const { return doubt_.wasRaised() || tree_.stop.requested(); }

  walk::Tree& tree_;
  ScanState& state_;
  const sys::ScannedMount* mount_ = nullptr;  // Set once the root is known to be a whole XFS or ext4.
  std::shared_ptr<sys::InodeSource> source_;
  std::shared_ptr<sys::Ext4Source> ext4_;
  std::shared_ptr<sys::XfsSource> xfs_;
  std::atomic<uint64_t> names_ = 0;
  sys::FirstDoubt doubt_;
};

template <typename Work>
bool scanOrAssistWalk(walk::Tree& tree, ScanState& state, Access access, Work work) {
  Scan scan(tree, state);
  if (scan.attempt([&] { work(scan); })) {
    scan.finish();
    return true;
  }
  scan.assistWalk(access);
  return false;
}

bool changesIdsOfRoot(const walk::Tree& tree, const DesiredState& desired) {
  const sys::Stat& root = tree.root;
  return desired.owner.value_or(root.uid) != root.uid || desired.group.value_or(root.gid) != root.gid;
}

// One scan that mends what it finds.
class Preparation {
 public:
  Preparation(Scan& scan, walk::Tree& tree, const DesiredState& desired, Problems& problems, WriteGate& gate)
      : scan_(scan),
        tree_(tree),
        problems_(problems),
        hints_(scan.hintsFor(desired)),
        mender_(tree, scan.source(), desired, problems, gate) {}

  // Throws "many-wrong" once another way would be faster. To pin a directory by its handle costs a read, so
  // directories are put off until it is known that they are few.
  void mendByHandle(bool isColdXfs) {
    const uint64_t inodes = scan_.source().count();
    // A walk has more threads to write with, and on ext4 it reads directories in long runs. On a cold XFS it
    // needs a read for each.
    const uint64_t mostFiles = isColdXfs ? UINT64_MAX : std::max<uint64_t>(4096, inodes / 8);
    const uint64_t mostDirectories =
        std::min<uint64_t>(isColdXfs ? std::max<uint64_t>(64, inodes / 48) : 512 + inodes / 256, 65536);
    std::atomic<uint64_t> files = 0;
    std::mutex mutex;
    std::vector<sys::ScannedInode> putOff;
    scan_.visitBelowRoot([&](const sys::ScannedInode& inode, unsigned lane) {
      if (!mightNeedWork(inode, lane)) return false;
      if (inode.stat.isDirectory()) {
        const std::lock_guard lock(mutex);
        if (putOff.size() == mostDirectories) throw sys::Doubt("many-wrong");
        putOff.push_back(inode);
      } else {
        if (++files > mostFiles) throw sys::Doubt("many-wrong");
        mender_.mend(inode, lane);
      }
      return true;
    });
    std::atomic<size_t> next = 0;
    scan_.repeatOnWorkers([&](unsigned lane) {
      const size_t at = next++;
      if (at < putOff.size()) mender_.mend(putOff[at], lane);
      return at < putOff.size();
    });
    problems_.leftAlone += spared_.total();
  }

  // On XFS, mends directories from their parents, and the rest by their handles. The directories lead the
  // scan, so that each part of the disk is read once even if the inodes do not all fit in memory.
  void mendAlongDirectories() {
    walk::Counter scannedDirectories;
    const Scan::Visit mendFile = [&](const sys::ScannedInode& inode, unsigned lane) {
      if (inode.stat.isDirectory()) scannedDirectories.add(lane);
      if (inode.stat.isDirectory() || !mightNeedWork(inode, lane)) return false;
      mender_.mend(inode, lane);
      return true;
    };
    const uint64_t directories = mendDirectories(
        tree_, mender_, [&](uint64_t ino, unsigned lane) { scan_.visitAround(ino, mendFile, lane); });
    scan_.visitBelowRoot(mendFile);
    if (directories != scannedDirectories.total() && !tree_.stop.requested()) throw sys::Doubt("needs-name");
    problems_.leftAlone += spared_.total();
  }

 private:
  bool mightNeedWork(const sys::ScannedInode& inode, unsigned lane) {
    if (hints_.mightNeedWork(inode.stat)) return true;
    if (hints_.isSpared(inode.stat)) spared_.add(lane, namesOf(inode.stat));
    return false;
  }

  Scan& scan_;
  walk::Tree& tree_;
  Problems& problems_;
  const Hints hints_;
  Mender mender_;
  walk::Counter spared_;
};

}  // namespace

bool prepareByScan(walk::Tree& tree, const DesiredState& desired, Problems& problems, WriteGate& gate,
                   ScanState& state) {
  bool isColdXfs = false;
  const auto attempt = [&](auto method) {
    const bool isDone = scanOrAssistWalk(tree, state, Access::kWrites, [&](Scan& scan) {
      Preparation preparation(scan, tree, desired, problems, gate);
      method(scan, preparation);
    });
    // What follows counts them all again.
    if (!isDone) problems.leftAlone = 0;
    return isDone;
  };
  const auto byHandle = [&](Scan& scan, Preparation& preparation) {
    isColdXfs = scan.isColdXfs();
    if (changesIdsOfRoot(tree, desired)) throw sys::Doubt("root-differs");
    preparation.mendByHandle(isColdXfs);
  };
  if (attempt(byHandle)) return true;
  if (!isColdXfs) return false;
  const std::string_view whyNot = state.whyNot;
  return (whyNot == "root-differs" || whyNot == "many-wrong") &&
         attempt([](Scan& /*scan*/, Preparation& preparation) { preparation.mendAlongDirectories(); });
}

bool scanFindsNoDifference(walk::Tree& tree, const DesiredState& desired, ScanState& state) {
  return scanOrAssistWalk(tree, state, Access::kReads, [&](Scan& scan) {
    const Hints hints = scan.hintsFor(desired);
    if (changesIdsOfRoot(tree, desired)) throw sys::Doubt("root-differs");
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
