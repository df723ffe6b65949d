#include "sys/scan/ext4_source.h"

#include "sys/scan/ext4_layout.h"

#if __has_include(<ext2fs/ext2fs.h>)
#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "sys/open.h"
#include "sys/thread.h"

namespace sys {
namespace {

// Each group's table is cut into slices of this size. A slice is what one worker reads at a time.
constexpr uint32_t kSliceBytes = 1U << 20U;
// Cloud disks count up to this much as one operation.
constexpr uint32_t kLongestOperation = 256U << 10U;
// To read through a gap of this size in a table costs about as much as another operation.
constexpr uint32_t kWidestGapInTable = 64U << 10U;

// Bytes of the device, from `first` up to, but not including, `end`.
struct Run {
  uint64_t first;
  uint64_t end;
};

// `run` must not start before the last of `runs`.
void joinOrAppend(std::vector<Run>& runs, Run run, uint32_t widestGap) {
  if (runs.empty() || run.first > runs.back().end + widestGap) {
    runs.push_back(run);
  } else {
    runs.back().end = std::max(runs.back().end, run.end);
  }
}

// The entries of a node of an extent tree, or none if it is not a node of that depth.
template <typename Entry>
std::span<const Entry> entriesOf(const void* node, size_t size, uint16_t depth) {
  const auto* header = static_cast<const ext3_extent_header*>(node);
  if (header->eh_magic != EXT3_EXT_MAGIC || header->eh_depth != depth ||
      header->eh_entries >= size / sizeof(Entry))
    return {};
  return {reinterpret_cast<const Entry*>(header + 1), header->eh_entries};
}

// A read of the result brings no block into the cache but those that it asks for.
Fd openForExactReads(uint64_t number) {
  Fd node;
  Fd device;
  if (pinBlockDevice(number, node) != 0 || reopenForReading(node.get(), device) != 0)
    throw Doubt("no-device");
  // The mount has given the device its own block size. The cache is filled in whole pages, so a smaller block
  // would bring its neighbours along.
  int blockSize = 0;
  if (ioctl(device.get(), BLKBSZGET, &blockSize) != 0) throw Doubt("no-device");
  if (blockSize < sysconf(_SC_PAGESIZE)) throw Doubt("small-blocks");
  // This turns off the kernel's own read-ahead, and with it the folios that are larger than a block.
  if (posix_fadvise(device.get(), 0, 0, POSIX_FADV_RANDOM) != 0) throw Doubt("no-device");
  return device;
}

class Ext4Tables : public Ext4Source {
 public:
  explicit Ext4Tables(uint64_t device) : device_(openForExactReads(device)) {
    for (uint32_t group = 0; group < layout_.groupCount(); ++group) count_ += layout_.group(group).inUse;
  }

  [[nodiscard]] uint64_t count() const override { return count_; }

  bool readNext(std::vector<ScannedInode>& out) override {
    const uint64_t slice = nextSlice_++;
    if (slice >= readsAhead_.size()) return false;
    forEachInode(slice, [&](uint32_t ino, ext2_inode_large& inode) {
      const auto found = layout_.isIntact(ino, inode) ? convert(ino, inode) : readOne(ino);
      if (found) out.push_back(*found);
    });
    return true;
  }

  // A read takes no lock, so it can copy an inode that the kernel is changing. Its checksum then fails.
  std::optional<ScannedInode> readOne(uint64_t ino) override {
    constexpr int kMostTries = 20;
    const uint64_t offset = layout_.group((ino - 1) / layout_.inodesPerGroup()).tableOffset +
                            (ino - 1) % layout_.inodesPerGroup() * layout_.inodeSize();
    for (int tries = 0; tries < kMostTries; ++tries) {
      std::this_thread::sleep_for(std::chrono::milliseconds(tries));
      const auto bytes = read({offset, offset + layout_.inodeSize()});
      auto& inode = reinterpret_cast<ext2_inode_large&>(bytes[0]);
      if (inode.i_links_count == 0) return std::nullopt;
      if (layout_.isIntact(ino, inode)) return convert(ino, inode);
    }
    throw Doubt("unreadable");
  }

  int pin(int mountFd, const ScannedInode& inode, Fd& out) const override {
    constexpr int kNumberAndGeneration = 1;  // FILEID_INO32_GEN
    return pinByHandle(mountFd, kNumberAndGeneration,
                       {static_cast<uint32_t>(inode.stat.id.ino), inode.generation}, out);
  }

  void readAhead(uint64_t ino) override {
    const uint64_t slice = (ino - 1) / layout_.inodesPerGroup() * slicesPerGroup_ +
                           (ino - 1) % layout_.inodesPerGroup() / inodesPerSlice_;
    // The filesystem may have been grown since its layout was read.
    if (slice >= readsAhead_.size()) return;
    std::atomic<Progress>& progress = readsAhead_[slice];
    if (progress == Progress::kDone) return;
    // The others wait, or they would break the long reads up with short ones of their own.
    if (auto expected = Progress::kNone; !progress.compare_exchange_strong(expected, Progress::kBegun)) {
      return progress.wait(Progress::kBegun);
    }
    cacheSlice(slice);
    progress = Progress::kDone;
    progress.notify_all();
  }

  void startWriteback() override { sync_file_range(device_.get(), 0, 0, SYNC_FILE_RANGE_WRITE); }

 private:
  enum class Progress : uint8_t { kNone, kBegun, kDone };
  using Bytes = std::unique_ptr<uint8_t[]>;  // A vector would zero them first.

  static ScannedInode convert(uint32_t ino, const ext2_inode_large& inode) {
    ScannedInode out{.stat = {}, .generation = inode.i_generation, .hidesBlocks = true};
    out.stat.id.ino = ino;
    out.stat.mode = inode.i_mode;
    out.stat.uid = inode_uid(inode);
    out.stat.gid = inode_gid(inode);
    out.stat.links = inode.i_links_count;
    return out;
  }

  [[nodiscard]] Bytes read(Run run) const {
    const size_t size = run.end - run.first;
    // A small inode is shorter than the library's type for it.
    Bytes bytes(new uint8_t[size + sizeof(ext2_inode_large)]);
    const long got =
        attempt([&] { return pread(device_.get(), bytes.get(), size, static_cast<off_t>(run.first)); });
    if (got != static_cast<long>(size)) throw Doubt("unreadable");
    return bytes;
  }

  // Calls `use` with each inode of the slice that has a name.
  template <typename Use>
  void forEachInode(uint64_t slice, Use use) const {
    const auto index = static_cast<uint32_t>(slice / slicesPerGroup_);
    const Ext4Layout::Group group = layout_.group(index);
    const uint64_t size = layout_.inodeSize();
    const uint64_t first = slice % slicesPerGroup_ * inodesPerSlice_;
    const uint64_t end = std::min<uint64_t>(first + inodesPerSlice_, group.initialised);
    if (group.inUse == 0 || first >= end) return;

    // A free inode has no links, so the bitmap is worth its read only where it spares a longer one. But
    // without checksums, only the bitmap would tell an inode from what an earlier filesystem left there.
    const bool isDense = group.initialised * size <= group.inUse * size + kLongestOperation;
    const Bytes bitmap = isDense && layout_.hasChecksums()
                             ? nullptr
                             : read({group.bitmapOffset, group.bitmapOffset + layout_.blockSize()});
    const auto mayBeInUse = [&](uint64_t at) { return !bitmap || (bitmap[at / 8] >> (at % 8) & 1) != 0; };

    std::vector<Run> runs;
    for (uint64_t at = first; at < end; ++at) {
      const uint64_t offset = group.tableOffset + at * size;
      if (mayBeInUse(at)) joinOrAppend(runs, {offset, offset + size}, kWidestGapInTable);
    }
    for (const Run piece : startReading(runs)) {
      const Bytes bytes = read(piece);
      for (uint64_t offset = piece.first; offset < piece.end; offset += size) {
        const uint64_t at = (offset - group.tableOffset) / size;
        const auto ino = static_cast<uint32_t>(uint64_t{index} * layout_.inodesPerGroup() + at + 1);
        auto& inode = reinterpret_cast<ext2_inode_large&>(bytes[offset - piece.first]);
        if (mayBeInUse(at) && inode.i_links_count != 0 && !layout_.isInternal(ino)) use(ino, inode);
      }
    }
  }

  // Cuts runs into pieces of one operation each, and has the kernel read them all at once.
  std::vector<Run> startReading(const std::vector<Run>& runs) const {
    // More than this might be evicted again, under a memory limit, before it is used.
    constexpr uint64_t kMostBytes = 64U << 20U;
    std::vector<Run> pieces;
    uint64_t bytes = 0;
    for (const Run run : runs) {
      for (uint64_t at = run.first; at < run.end && bytes < kMostBytes; at += kLongestOperation) {
        const uint64_t size = std::min<uint64_t>(run.end - at, kLongestOperation);
        posix_fadvise(device_.get(), static_cast<off_t>(at), static_cast<off_t>(size), POSIX_FADV_WILLNEED);
        pieces.push_back({at, at + size});
        bytes += size;
      }
    }
    return pieces;
  }

  void cacheSlice(uint64_t slice) noexcept try {
    std::vector<Run> extents;
    forEachInode(slice, [&](uint32_t ino, ext2_inode_large& inode) {
      if (!S_ISDIR(inode.i_mode) || (inode.i_flags & EXT4_EXTENTS_FL) == 0) return;
      // Only a checksum shows that the inode was not copied amid a change, with extents that lead anywhere.
      if (layout_.hasChecksums() && layout_.isIntact(ino, inode)) collectExtents(ino, inode, extents);
    });
    std::ranges::sort(extents, {}, &Run::first);
    std::vector<Run> runs;
    // What lies between two directories may be a file's data.
    for (const Run extent : extents) joinOrAppend(runs, extent, 0);
    startReading(runs);
  } catch (const std::exception&) {
    // The walk reads the same blocks next, and reports a failure under the name of its entry.
    return;
  }

  // Goes down one level of the directory's extent tree at most, which covers some 1,300 extents.
  void collectExtents(uint32_t ino, const ext2_inode_large& directory, std::vector<Run>& out) {
    const auto blocks = [&](uint64_t high, uint32_t low, uint32_t count) {
      const uint64_t first = (high << 32U | low) * layout_.blockSize();
      return Run{first, first + uint64_t{count} * layout_.blockSize()};
    };
    const auto collect = [&](const void* node, size_t size) {
      for (const auto& extent : entriesOf<ext3_extent>(node, size, 0))
        out.push_back(blocks(extent.ee_start_hi, extent.ee_start, extent.ee_len));
    };
    collect(directory.i_block, sizeof directory.i_block);
    for (const auto& child : entriesOf<ext3_extent_idx>(directory.i_block, sizeof directory.i_block, 1)) {
      const Bytes leaf = read(blocks(child.ei_leaf_hi, child.ei_leaf, 1));
      // A directory gives up no block until it is removed. After that, anyone may have written the leaf.
      const auto now = readOne(ino);
      if (!now || now->generation != directory.i_generation) return;
      collect(leaf.get(), layout_.blockSize());
    }
  }

  const Fd device_;
  const Ext4Layout layout_{device_.get()};
  const uint32_t inodesPerSlice_ = kSliceBytes / layout_.inodeSize();
  const uint64_t slicesPerGroup_ = (layout_.inodesPerGroup() + inodesPerSlice_ - 1) / inodesPerSlice_;
  uint64_t count_ = 0;
  std::atomic<uint64_t> nextSlice_ = 0;
  // One for each slice.
  std::vector<std::atomic<Progress>> readsAhead_{slicesPerGroup_ * layout_.groupCount()};
};

}  // namespace

std::unique_ptr<Ext4Source> openExt4Source(uint64_t device) {
  return std::make_unique<Ext4Tables>(device);
}

}  // namespace sys
#else
std::unique_ptr<sys::Ext4Source> sys::openExt4Source(uint64_t /*device*/) {
  throw Doubt("no-library");
}
#endif
