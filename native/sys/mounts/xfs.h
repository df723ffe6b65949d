// XFS's calls that read inodes in disk order, without their names. Each int is 0 or errno.
// The layouts are the kernel's (fs/xfs/libxfs/xfs_fs.h, from Linux 5.3), which its own headers do not export.
#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace sys::xfs {

// struct xfs_fsop_geom_v1
struct Geometry {
  uint32_t blockSize, realtimeExtentSize, blocksPerGroup, allocationGroups;
  std::array<uint64_t, 6> sizes;
  std::array<char, 16> uuid;
  std::array<uint32_t, 8> rest;
};

// struct xfs_inumbers
struct Chunk {
  static constexpr uint32_t kInodes = 64;

  uint64_t firstIno, usedMask;
  uint8_t used, version;
};

// struct xfs_bulkstat
struct Inode {
  uint64_t ino, size, blocks, flags;
  int64_t accessed, modified, changed, born;
  uint32_t generation, uid, gid, project;
  uint32_t accessedNs, modifiedNs, changedNs, bornNs;
  uint32_t blockSize, device, cowExtentSize, extentSize;
  uint32_t links, extents, attributeExtents;
  uint16_t version, forkOffset, sick, checked, mode;
  std::array<uint64_t, 7> rest;

  // xfs_bulkstat_one_int gives no blocks for a device, or a directory or symlink that fits in its inode, even
  // if its extended attributes have some. stat counts those.
  [[nodiscard]] bool hidesBlocks() const { return blocks == 0 && attributeExtents > 0; }
};

static_assert(sizeof(Geometry) == 112 && sizeof(Chunk) == 24 && sizeof(Inode) == 192);

// struct xfs_bulk_ireq
struct Request {
  uint64_t nextIno;
  uint32_t flags, wanted, returned, allocationGroup;
  std::array<uint64_t, 5> reserved;
};

template <typename Record, uint32_t Capacity>
struct Batch {
  static constexpr uint32_t kCapacity = Capacity;

  Request request;
  std::array<Record, Capacity> buffer;

  [[nodiscard]] std::span<const Record> records() const { return {buffer.data(), request.returned}; }
};

// The kernel reads 2,048 inodes ahead at most (IWALK_MAX_INODE_PREFETCH).
using Chunks = Batch<Chunk, 32>;
using Inodes = Batch<Inode, Chunks::kCapacity * Chunk::kInodes + 1>;
using OneInode = Batch<Inode, 1>;

int readGeometry(int fd, Geometry& out);
// Those in use. Unlike statfs, it gives the whole filesystem's even where the root has a project quota.
int countInodes(int fd, uint64_t& out);
// These read on from `firstIno`, which is 0 for the group's start, and return nothing at its end.
// They need CAP_SYS_ADMIN, and leave out the filesystem's internal inodes only from `Inodes`.
int readChunks(int fd, uint32_t allocationGroup, uint64_t firstIno, Chunks& out);
int readInodes(int fd, uint32_t allocationGroup, uint64_t firstIno, uint32_t count, Inodes& out);
// Reads the first inode from `firstIno` on, in any allocation group.
int readInode(int fd, uint64_t firstIno, OneInode& out);

}  // namespace sys::xfs
