#include "ops/scan.h"

#include <algorithm>
#include <map>
#include <system_error>
#include <thread>

#include "sys/mounts/xfs.h"

namespace ops {
namespace {

namespace xfs = sys::xfs;

// The inodes of one allocation group that are numbered from `first` up to, but not including, `end`.
struct Range {
  uint32_t group;
  uint64_t first;
  uint64_t end;
  uint32_t used;
};

// The inodes that a scan reads are charged to this process's cgroup, but join none of its reclaim lists
// (XFS_IGET_DONTCACHE). Only xfs_reclaim_worker frees them, every five seconds, so at a memory limit a scan
// is killed where a walk is not. A scan therefore starts only if all of its filesystem's inodes fit.
class Reservation {
 public:
  Reservation(uint64_t device, uint64_t inodes, uint64_t memoryBytes) : device_(device) {
    constexpr uint64_t kBytesPerInode = 1100;
    const std::lock_guard lock(reserved().mutex);
    auto& held = reserved().byDevice;
    std::erase_if(
        held, [](const auto& each) { return each.second.scans == 0 && each.second.freedAt < Clock::now(); });
    uint64_t all = inodes;
    for (const auto& [other, share] : held) all += other != device ? share.inodes : 0;
    isGranted_ = all * kBytesPerInode <= memoryBytes;
    if (!isGranted_) return;
    held[device].inodes = inodes;
    ++held[device].scans;
  }
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation() {
    if (!isGranted_) return;
    const std::lock_guard lock(reserved().mutex);
    Share& share = reserved().byDevice[device_];
    --share.scans;
    share.freedAt = Clock::now() + std::chrono::seconds(15);
  }

  [[nodiscard]] bool isGranted() const { return isGranted_; }

 private:
  using Clock = std::chrono::steady_clock;
  struct Share {
    uint64_t inodes = 0;
    unsigned scans = 0;
    Clock::time_point freedAt;
  };
  struct Reserved {
    std::mutex mutex;
    std::map<uint64_t, Share> byDevice;
  };

  // Never freed: a scan may still be running while the process exits.
  static Reserved& reserved() {
    static auto* const one = new Reserved;
    return *one;
  }

  uint64_t device_;
  bool isGranted_ = false;
};

class Scan {
 public:
  // Called on many threads at once. Returns false to give up.
  using Accept = std::function<bool(const xfs::Inode&, unsigned lane)>;

  Scan(walk::Tree& tree, ScanState& state, Accept accept)
      : tree_(tree), state_(state), accept_(std::move(accept)) {}

  // Returns false if it gave up.
  bool run() {
    // One call stands for thousands of a walk's, so a cap on calls would mean nothing.
    if (state_.memoryBytes == 0 || tree_.pacing.callsPerSecond != 0) return false;
    xfs::Geometry geometry{};
    uint64_t inodes = 0;
    if (xfs::readGeometry(tree_.rootFd, geometry) != 0 || xfs::countInodes(tree_.rootFd, inodes) != 0)
      return false;
    const Reservation reservation(tree_.root.id.dev, inodes, state_.memoryBytes);
    if (!reservation.isGranted()) return false;

    cursors_ = std::vector<Cursor>(geometry.allocationGroups);
    runWorkers();
    if (!gaveUp_) tree_.counters.scanned.add(0, state_.names);
    return !gaveUp_;
  }

 private:
  struct Cursor {
    std::mutex mutex;
    uint64_t nextIno = 0;
    bool hasEnded = false;
  };

  // Each call keeps some 64 reads in flight, so a few threads fill a disk's queue. More would only contend
  // for the groups' locks.
  [[nodiscard]] unsigned width() const {
    const unsigned automatic = std::clamp(sys::usableCores() * 2, 4U, 16U);
    return std::min(tree_.pacing.threads != 0 ? tree_.pacing.threads : automatic, tree_.budget.threads());
  }

  void runWorkers() {
    std::atomic<size_t> ended = 0;
    std::vector<std::jthread> workers;
    try {
      while (workers.size() < width()) {
        workers.emplace_back([this, &ended, lane = static_cast<unsigned>(workers.size())] {
          work(lane);
          ++ended;
          tree_.stop.wake();
        });
      }
    } catch (const std::system_error&) {
      if (workers.empty()) gaveUp_ = true;
    }
    tree_.counters.threads = static_cast<unsigned>(workers.size());
    tree_.stop.waitFor([&] { return ended == workers.size(); });
    // The workers may now stay in a call on a dead disk for good.
    if (tree_.stop.requested()) tree_.budget.leave();
  }

  // Each worker starts in a group of its own, and goes round them all.
  void work(unsigned lane) try {
    std::atomic<bool> resting = false;
    const sys::WorkerScope scope(tree_.pacing.priority, nullptr, resting);
    walk::Yielding yielding(tree_.pacing, tree_.stop);
    const auto inodes = std::make_unique_for_overwrite<xfs::Inodes>();
    // Once a pod has the disk, one worker's reads are enough for it to bear.
    const auto goesOn = [&] { return !isOver() && (lane == 0 || !tree_.pacing.yields); };
    for (size_t step = 0; step < cursors_.size() && goesOn();) {
      if (const auto range = claim(static_cast<uint32_t>((lane + step) % cursors_.size()))) {
        read(*range, *inodes, lane);
        yielding.afterTask();
      } else {
        ++step;
      }
    }
  } catch (const std::bad_alloc&) {
    gaveUp_ = true;
  }

  std::optional<Range> claim(uint32_t group) {
    Cursor& cursor = cursors_[group];
    const std::lock_guard lock(cursor.mutex);
    if (cursor.hasEnded) return std::nullopt;
    xfs::Chunks chunks{};
    if (xfs::readChunks(tree_.rootFd, group, cursor.nextIno, chunks) != 0) gaveUp_ = true;
    cursor.hasEnded = gaveUp_ || chunks.records().empty();
    if (cursor.hasEnded) return std::nullopt;

    Range range{group, cursor.nextIno, chunks.records().back().firstIno + xfs::Chunk::kInodes, 0};
    for (const xfs::Chunk& chunk : chunks.records()) range.used += chunk.used;
    cursor.nextIno = range.end;
    return range;
  }

  // Files may have been made since the range was counted, so only an inode beyond it shows that all were
  // read.
  void read(const Range& range, xfs::Inodes& inodes, unsigned lane) {
    for (uint64_t next = range.first; !isOver(); next = inodes.request.nextIno) {
      if (xfs::readInodes(tree_.rootFd, range.group, next, range.used + 1, inodes) != 0) gaveUp_ = true;
      const auto all = inodes.records();
      const auto beyond = std::ranges::lower_bound(all, range.end, {}, &xfs::Inode::ino);
      if (!acceptAll({all.begin(), beyond}, lane)) gaveUp_ = true;
      if (all.empty() || beyond != all.end()) return;
    }
  }

  bool acceptAll(std::span<const xfs::Inode> inodes, unsigned lane) {
    uint64_t names = 0;
    for (const xfs::Inode& inode : inodes) {
      // Deleted, but still open.
      if (inode.links == 0) continue;
      if (inode.sick != 0 || !accept_(inode, lane)) return false;
      if (inode.ino != tree_.root.id.ino) names += S_ISDIR(inode.mode) ? 1 : inode.links;
    }
    state_.names += names;
    return true;
  }

  [[nodiscard]] bool isOver() const { return gaveUp_ || tree_.stop.requested(); }

  walk::Tree& tree_;
  ScanState& state_;
  Accept accept_;
  std::vector<Cursor> cursors_;
  std::atomic<bool> gaveUp_ = false;
};

}  // namespace

bool scanFindsNoWork(walk::Tree& tree, const DesiredState& desired, ScanState& state) {
  if (!desired.label.empty() || desired.project) return false;
  const auto isRight = [&](const xfs::Inode& inode, unsigned /*lane*/) {
    const sys::Stat stat = inode.stat();
    const Ownership want = desired.ownershipOf(stat);
    if (want == Ownership::of(stat) || inode.ino == tree.root.id.ino) return true;
    if (want.uid != stat.uid || want.gid != stat.gid) state.metMismatch = true;
    return false;
  };
  return Scan(tree, state, isRight).run();
}

std::optional<Usage> measureByScan(walk::Tree& tree, ScanState& state) {
  walk::Counter blocks;
  walk::Counter inodes;
  const auto count = [&](const xfs::Inode& inode, unsigned lane) {
    blocks.add(lane, inode.stat().blocks);
    inodes.add(lane);
    return !inode.hidesBlocks();
  };
  if (!Scan(tree, state, count).run()) return std::nullopt;
  return Usage{blocks.total() * S_BLKSIZE, inodes.total()};
}

}  // namespace ops
