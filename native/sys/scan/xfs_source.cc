#include "sys/scan/xfs_source.h"

#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <deque>
#include <mutex>
#include <tuple>

#include "sys/mounts/remount.h"
#include "sys/mounts/xfs.h"
#include "sys/open.h"
#include "sys/scan/memory_room.h"
#include "sys/thread.h"

namespace sys {
namespace {

// Through a mapped mount the kernel refuses bulkstat, and logs a warning. So the filesystem gets a second
// mount, which is attached nowhere and ends with the descriptor. It shares the superblock of the first.
Fd openRootUnmapped(uint64_t device, std::vector<std::string> options) {
  Fd node;
  Fd configuration;
  Fd mount;
  Fd root;
  if (pinBlockDevice(device, node) != 0) throw Doubt("no-device");
  options.push_back("source=" + procPath(node.get()));
  if (configureFilesystem("xfs", options, configuration) != 0 ||
      mountFilesystem(configuration.get(), 0, mount) != 0 || openDirectory(mount.get(), ".", root) != 0) {
    throw Doubt("mapped-mount");
  }
  return root;
}

long bytesReadByThread() {
  rusage used{};
  getrusage(RUSAGE_THREAD, &used);
  return used.ru_inblock * S_BLKSIZE;
}

// A wait for another of its threads is no reason for a walk to start more.
std::unique_lock<std::mutex> restUntilLocked(std::mutex& mutex) {
  const Resting resting;
  return std::unique_lock(mutex);
}

class Bulkstat : public XfsSource {
 public:
  Bulkstat(int rootFd, Fd unmappedRoot, const Stop& stop)
      : fd_(unmappedRoot ? unmappedRoot.get() : rootFd), unmappedRoot_(std::move(unmappedRoot)), stop_(stop) {
    expect(xfs::readGeometry(fd_, geometry_));
    expect(xfs::countInodes(fd_, count_));
  }

  [[nodiscard]] uint64_t count() const override { return count_; }

  bool readNext(std::vector<ScannedInode>& out) override {
    const size_t next = nextRange_++;
    if (next >= ranges().size()) return false;
    readOnce(*byTurns_[next], out);
    return true;
  }

  void readAround(uint64_t ino, std::vector<ScannedInode>& out) override {
    const auto range = std::ranges::upper_bound(ranges(), ino, {}, &Range::end);
    if (range == ranges().end()) return;
    std::unique_lock<std::mutex> turn;
    if (!range->isGivenOut) turn = restUntilLocked(turns_.at(range->group % turns_.size()));
    readOnce(*range, out);
  }

  bool isCached() override {
    // Even in a filesystem that is in use, a few chunks may never have been read.
    constexpr long kStrayBytes = 128 << 10;
    const auto fullest = std::ranges::max_element(ranges(), {}, &Range::used);
    if (fullest == ranges().end()) return true;
    std::vector<ScannedInode> unused;
    const long before = bytesReadByThread();
    read(*fullest, unused);
    return bytesReadByThread() - before <= kStrayBytes;
  }

  std::optional<ScannedInode> readOne(uint64_t ino) override {
    xfs::OneInode one{};
    expect(xfs::readInode(fd_, ino, one));
    const xfs::Inode& inode = one.buffer[0];
    if (one.records().empty() || inode.ino != ino || inode.links == 0) return std::nullopt;
    return convert(inode);
  }

  int pin(int mountFd, const ScannedInode& inode, Fd& out) const override {
    constexpr int kWideNumberAndGeneration = 0x81;  // FILEID_INO32_GEN | XFS_FILEID_TYPE_64FLAG
    const auto number = std::bit_cast<std::array<uint32_t, 2>>(inode.stat.id.ino);
    return pinByHandle(mountFd, kWideNumberAndGeneration, {number[0], number[1], inode.generation}, out);
  }

 private:
  // The inodes of one allocation group that are numbered from `first` up to, but not including, `end`.
  struct Range {
    Range(uint32_t group, uint64_t first, uint64_t end) : group(group), first(first), end(end) {}

    uint32_t group;
    uint64_t first;
    uint64_t end;
    uint32_t used = 0;
    size_t placeInGroup = 0;
    std::atomic<bool> isGivenOut = false;
    std::mutex reading;
  };

  static void expect(int error) {
    if (error != 0) throw Doubt(error == EPERM ? "no-permission" : "unreadable");
  }

  static ScannedInode convert(const xfs::Inode& inode) {
    if (inode.sick != 0) throw Doubt("unreadable");
    ScannedInode out{.stat = {}, .generation = inode.generation, .hidesBlocks = inode.hidesBlocks()};
    out.stat.id.ino = inode.ino;
    out.stat.blocks = inode.blocks * (inode.blockSize / S_BLKSIZE);
    out.stat.mode = inode.mode;
    out.stat.uid = inode.uid;
    out.stat.gid = inode.gid;
    out.stat.links = inode.links;
    return out;
  }

  // The inodes that bulkstat reads are charged to this process's cgroup, but join none of its reclaim lists
  // (XFS_IGET_DONTCACHE). At its memory limit, the cgroup asks a filesystem to free such inodes only if it
  // has some entry on that filesystem's lists (set_shrinker_bit). Looking up a name
  // that does not exist puts a negative dentry there. The name must be new, or another cgroup may own it.
  void stayReclaimable() const {
    struct stat unused {};
    std::ignore = fstatat(fd_, absentName_.c_str(), &unused, AT_SYMLINK_NOFOLLOW);
  }

  // In the order of their numbers. They come from the inode trees, which take one read for 16,000 inodes.
  std::deque<Range>& ranges() {
    const std::lock_guard lock(rangesMutex_);
    for (; listedGroups_ < geometry_.allocationGroups; ++listedGroups_) listRanges(listedGroups_);
    if (byTurns_.empty()) {
      for (Range& range : ranges_) byTurns_.push_back(&range);
      std::ranges::stable_sort(byTurns_, {}, &Range::placeInGroup);
    }
    return ranges_;
  }

  void listRanges(uint32_t group) {
    xfs::Chunks chunks{};
    const size_t before = ranges_.size();
    for (uint64_t first = 0; !stop_.requested(); first = ranges_.back().end) {
      expect(xfs::readChunks(fd_, group, first, chunks));
      if (chunks.records().empty()) return;
      Range& range =
          ranges_.emplace_back(group, first, chunks.records().back().firstIno + xfs::Chunk::kInodes);
      range.placeInGroup = ranges_.size() - before;
      for (const xfs::Chunk& chunk : chunks.records()) range.used += chunk.used;
    }
  }

  // Other threads wait for it, or they would read each chunk in two halves.
  void readOnce(Range& range, std::vector<ScannedInode>& out) const {
    const auto lock = restUntilLocked(range.reading);
    if (!range.isGivenOut.exchange(true)) read(range, out);
  }

  // Files may have been made since the range was counted, so only an inode beyond it shows that all were
  // read.
  void read(const Range& range, std::vector<ScannedInode>& out) const {
    constexpr uint64_t kKernelBytesPerInode = 1100;
    stayReclaimable();
    const MemoryRoom room(range.used * kKernelBytesPerInode);
    const auto inodes = std::make_unique_for_overwrite<xfs::Inodes>();
    for (uint64_t next = range.first;; next = inodes->request.nextIno) {
      expect(xfs::readInodes(fd_, range.group, next, range.used + 1, *inodes));
      if (inodes->records().empty()) return;
      for (const xfs::Inode& inode : inodes->records()) {
        if (inode.ino >= range.end) return;
        if (inode.links != 0) out.push_back(convert(inode));
      }
    }
  }

  int fd_;
  Fd unmappedRoot_;
  const Stop& stop_;
  xfs::Geometry geometry_{};
  uint64_t count_ = 0;
  std::mutex rangesMutex_;
  uint32_t listedGroups_ = 0;
  std::deque<Range> ranges_;
  // The same ranges, from each allocation group in turn. Two threads read no faster than one within a group.
  std::vector<Range*> byTurns_;
  std::atomic<size_t> nextRange_ = 0;
  // A walk has many threads, but few may read at once. Each takes megabytes, and keeps 32 reads in flight.
  std::array<std::mutex, 4> turns_;
  const std::string absentName_ =
      ".volready-" + std::to_string(std::chrono::system_clock::now().time_since_epoch().count());
};

}  // namespace

std::unique_ptr<XfsSource> openXfsSource(int rootFd, uint64_t device, const ScannedMount& mount,
                                         const Stop& stop) {
  return std::make_unique<Bulkstat>(
      rootFd, mount.isIdMapped ? openRootUnmapped(device, mount.sharedOptions) : Fd(), stop);
}

}  // namespace sys
