#include "sys/scan/xfs_source.h"

#include <fcntl.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <mutex>
#include <tuple>

#include "sys/mounts/remount.h"
#include "sys/mounts/xfs.h"
#include "sys/open.h"
#include "sys/scan/memory_room.h"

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

class XfsSource : public InodeSource {
 public:
  XfsSource(int rootFd, Fd unmappedRoot)
      : fd_(unmappedRoot ? unmappedRoot.get() : rootFd), unmappedRoot_(std::move(unmappedRoot)) {
    xfs::Geometry geometry{};
    expect(xfs::readGeometry(fd_, geometry));
    expect(xfs::countInodes(fd_, count_));
    cursors_ = std::vector<Cursor>(geometry.allocationGroups);
  }

  [[nodiscard]] uint64_t count() const override { return count_; }

  // Each lane starts in an allocation group of its own, and goes round them all.
  bool readNext(unsigned lane, std::vector<ScannedInode>& out) override {
    for (size_t step = 0; step < cursors_.size(); ++step) {
      if (const auto range = claim(static_cast<uint32_t>((lane + step) % cursors_.size()))) {
        constexpr uint64_t kKernelBytesPerInode = 1100;
        stayReclaimable();
        const MemoryRoom room(range->used * kKernelBytesPerInode);
        read(*range, out);
        return true;
      }
    }
    return false;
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
  struct Cursor {
    std::mutex mutex;
    uint64_t nextIno = 0;
    bool hasEnded = false;
  };

  // The inodes of one allocation group that are numbered from `first` up to, but not including, `end`.
  struct Range {
    uint32_t group;
    uint64_t first;
    uint64_t end;
    uint32_t used;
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

  std::optional<Range> claim(uint32_t group) {
    Cursor& cursor = cursors_[group];
    const std::lock_guard lock(cursor.mutex);
    if (cursor.hasEnded) return std::nullopt;
    xfs::Chunks chunks{};
    expect(xfs::readChunks(fd_, group, cursor.nextIno, chunks));
    cursor.hasEnded = chunks.records().empty();
    if (cursor.hasEnded) return std::nullopt;

    Range range{group, cursor.nextIno, chunks.records().back().firstIno + xfs::Chunk::kInodes, 0};
    for (const xfs::Chunk& chunk : chunks.records()) range.used += chunk.used;
    cursor.nextIno = range.end;
    return range;
  }

  // Files may have been made since the range was counted, so only an inode beyond it shows that all were
  // read.
  void read(const Range& range, std::vector<ScannedInode>& out) const {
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
  uint64_t count_ = 0;
  std::vector<Cursor> cursors_;
  const std::string absentName_ =
      ".volready-" + std::to_string(std::chrono::system_clock::now().time_since_epoch().count());
};

}  // namespace

std::unique_ptr<InodeSource> openXfsSource(int rootFd, uint64_t device, const ScannedMount& mount) {
  return std::make_unique<XfsSource>(rootFd,
                                     mount.isIdMapped ? openRootUnmapped(device, mount.sharedOptions) : Fd());
}

}  // namespace sys
