// Where a mounted ext4 keeps its inodes, as libext2fs reads it from the superblock and the group descriptors.
// The library is loaded at first use, so the addon also loads on a node that lacks it.
#pragma once

// A build without the library's headers has no ext4 scan.
#if __has_include(<ext2fs/ext2fs.h>)
#include <ext2fs/ext2fs.h>

#include <array>
#include <cstdint>
#include <memory>

namespace sys {

class Ext4Layout {
 public:
  // As it was when the layout was read. Offsets are in bytes from the start of the device.
  struct Group {
    uint64_t tableOffset;
    uint64_t bitmapOffset;
    // The inodes past this many have never been used, and their part of the table may hold anything.
    uint32_t initialised;
    uint32_t inUse;
  };

  // Throws a Doubt, also for a feature that might change what a table means.
  explicit Ext4Layout(int device);

  [[nodiscard]] uint32_t blockSize() const { return filesystem_->blocksize; }
  [[nodiscard]] uint32_t inodeSize() const { return EXT2_INODE_SIZE(filesystem_->super); }
  [[nodiscard]] uint32_t inodesPerGroup() const { return filesystem_->super->s_inodes_per_group; }
  [[nodiscard]] uint32_t groupCount() const { return filesystem_->group_desc_count; }
  [[nodiscard]] bool hasChecksums() const {
    return ext2fs_has_feature_metadata_csum(filesystem_->super) != 0;
  }
  [[nodiscard]] Group group(uint32_t index) const;
  // Whether the filesystem keeps this inode for itself, under no name.
  [[nodiscard]] bool isInternal(uint32_t ino) const;
  // Tests the checksum, if there is one. The inode must be followed by the rest of its `inodeSize()` bytes.
  [[nodiscard]] bool isIntact(uint32_t ino, ext2_inode_large& inode) const;

 private:
  std::unique_ptr<struct_ext2_filsys, void (*)(ext2_filsys)> filesystem_;
  std::array<uint32_t, 4> hidden_{};
};

}  // namespace sys
#endif
