#include "sys/scan/ext4_layout.h"

#if __has_include(<ext2fs/ext2fs.h>)
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstdlib>
#include <new>
#include <string>

#include "sys/scan/source.h"

namespace sys {
namespace {

static_assert(std::endian::native == std::endian::little, "the tables are read without swapping bytes");

// libext2fs is under the LGPL, and is never linked into the addon.
class Libext2fs {
  void* handle_ = dlopen("libext2fs.so.2", RTLD_NOW | RTLD_LOCAL);

  template <typename Symbol>
  Symbol* find(const char* name) const {
    void* found = handle_ != nullptr ? dlsym(handle_, name) : nullptr;
    if (found == nullptr) throw Doubt("no-library");
    return reinterpret_cast<Symbol*>(found);
  }

 public:
  static const Libext2fs& get() {
    static const Libext2fs one;
    return one;
  }

#define VOLREADY_IMPORT(name) decltype(::name)* const name = find<decltype(::name)>(#name)
  VOLREADY_IMPORT(ext2fs_open2);
  VOLREADY_IMPORT(ext2fs_free);
  VOLREADY_IMPORT(ext2fs_inode_table_loc);
  VOLREADY_IMPORT(ext2fs_inode_bitmap_loc);
  VOLREADY_IMPORT(ext2fs_bg_itable_unused);
  VOLREADY_IMPORT(ext2fs_bg_free_inodes_count);
  VOLREADY_IMPORT(ext2fs_inode_csum_verify);
#undef VOLREADY_IMPORT
};

// The headers of e2fsprogs name the orphan file only from 1.47 on.
constexpr uint32_t kCompatOrphanFile = 0x1000;
constexpr uint32_t kRoCompatOrphanPresent = 0x10000;
constexpr size_t kOrphanFileInoOffset = 0x280;

// ea_inode is left out on purpose. It makes inodes that have no name, and older kernels take a handle of one
// for corruption.
bool hasOnlyKnownFeatures(const ext2_super_block& super) {
  constexpr uint32_t kCompat =
      EXT2_FEATURE_COMPAT_DIR_PREALLOC | EXT3_FEATURE_COMPAT_HAS_JOURNAL | EXT2_FEATURE_COMPAT_EXT_ATTR |
      EXT2_FEATURE_COMPAT_RESIZE_INODE | EXT2_FEATURE_COMPAT_DIR_INDEX | EXT4_FEATURE_COMPAT_SPARSE_SUPER2 |
      EXT4_FEATURE_COMPAT_FAST_COMMIT | EXT4_FEATURE_COMPAT_STABLE_INODES | kCompatOrphanFile;
  constexpr uint32_t kRoCompat =
      EXT2_FEATURE_RO_COMPAT_SPARSE_SUPER | EXT2_FEATURE_RO_COMPAT_LARGE_FILE |
      EXT4_FEATURE_RO_COMPAT_HUGE_FILE | EXT4_FEATURE_RO_COMPAT_GDT_CSUM | EXT4_FEATURE_RO_COMPAT_DIR_NLINK |
      EXT4_FEATURE_RO_COMPAT_EXTRA_ISIZE | EXT4_FEATURE_RO_COMPAT_QUOTA | EXT4_FEATURE_RO_COMPAT_BIGALLOC |
      EXT4_FEATURE_RO_COMPAT_METADATA_CSUM | EXT4_FEATURE_RO_COMPAT_READONLY |
      EXT4_FEATURE_RO_COMPAT_PROJECT | EXT4_FEATURE_RO_COMPAT_VERITY | kRoCompatOrphanPresent;
  constexpr uint32_t kIncompat =
      EXT2_FEATURE_INCOMPAT_FILETYPE | EXT3_FEATURE_INCOMPAT_RECOVER | EXT2_FEATURE_INCOMPAT_META_BG |
      EXT3_FEATURE_INCOMPAT_EXTENTS | EXT4_FEATURE_INCOMPAT_64BIT | EXT4_FEATURE_INCOMPAT_MMP |
      EXT4_FEATURE_INCOMPAT_FLEX_BG | EXT4_FEATURE_INCOMPAT_CSUM_SEED | EXT4_FEATURE_INCOMPAT_LARGEDIR |
      EXT4_FEATURE_INCOMPAT_INLINE_DATA | EXT4_FEATURE_INCOMPAT_ENCRYPT | EXT4_FEATURE_INCOMPAT_CASEFOLD;
  return (super.s_feature_compat & ~kCompat) == 0 && (super.s_feature_ro_compat & ~kRoCompat) == 0 &&
         (super.s_feature_incompat & ~kIncompat) == 0;
}

// How the library reaches the device. It has no way to write. The library's own would begin with an fsync,
// and so wait for all the metadata that the filesystem has yet to write.
struct ReadOnlyChannel : struct_io_channel {
  int device;

  static io_manager methods() {
    static struct_io_manager one = [] {
      struct_io_manager calls{};
      calls.magic = EXT2_ET_MAGIC_IO_MANAGER;
      calls.name = "volready";
      calls.open = open;
      calls.close = [](io_channel channel) -> errcode_t {
        delete static_cast<ReadOnlyChannel*>(channel);
        return 0;
      };
      calls.set_blksize = [](io_channel channel, int size) -> errcode_t {
        channel->block_size = size;
        return 0;
      };
      calls.read_blk = read<unsigned long>;
      calls.read_blk64 = read<unsigned long long>;
      return calls;
    }();
    return &one;
  }

  // The name is the number of an open descriptor.
  static errcode_t open(const char* name, int /*flags*/, io_channel* out) {
    auto* channel = new (std::nothrow) ReadOnlyChannel{{}, static_cast<int>(std::strtol(name, nullptr, 10))};
    if (channel == nullptr) return ENOMEM;
    channel->magic = EXT2_ET_MAGIC_IO_CHANNEL;
    channel->manager = methods();
    channel->refcount = 1;
    *out = channel;
    return 0;
  }

  // A negative count is one of bytes.
  template <typename Block>
  static errcode_t read(io_channel channel, Block block, int count, void* out) {
    const ssize_t size = count < 0 ? -ssize_t{count} : ssize_t{count} * channel->block_size;
    const auto offset = static_cast<off_t>(block * channel->block_size);
    return pread(static_cast<ReadOnlyChannel*>(channel)->device, out, size, offset) == size ? 0 : EIO;
  }
};

// The kernel may be amid a change of the superblock, so its checksum proves nothing.
ext2_filsys openFilesystem(int device) {
  ext2_filsys opened = nullptr;
  const errcode_t error = Libext2fs::get().ext2fs_open2(std::to_string(device).c_str(), nullptr,
                                                        EXT2_FLAG_64BITS | EXT2_FLAG_IGNORE_CSUM_ERRORS, 0, 0,
                                                        ReadOnlyChannel::methods(), &opened);
  if (error != 0) throw Doubt(error == EXT2_ET_UNSUPP_FEATURE ? "unknown-feature" : "unreadable");
  return opened;
}

}  // namespace

Ext4Layout::Ext4Layout(int device) : filesystem_(openFilesystem(device), Libext2fs::get().ext2fs_free) {
  const ext2_super_block& super = *filesystem_->super;
  if (!hasOnlyKnownFeatures(super)) throw Doubt("unknown-feature");
  if ((super.s_state & EXT2_ERROR_FS) != 0) throw Doubt("unreadable");
  // Without the feature, these fields are leftovers, and the inodes may be anyone's.
  if ((super.s_feature_ro_compat & EXT4_FEATURE_RO_COMPAT_QUOTA) != 0) {
    hidden_ = {super.s_usr_quota_inum, super.s_grp_quota_inum, super.s_prj_quota_inum};
  }
  if ((super.s_feature_compat & kCompatOrphanFile) != 0) {
    hidden_.back() = std::bit_cast<std::array<uint32_t, SUPERBLOCK_SIZE / sizeof(uint32_t)>>(
        super)[kOrphanFileInoOffset / sizeof(uint32_t)];
  }
}

Ext4Layout::Group Ext4Layout::group(uint32_t index) const {
  const Libext2fs& library = Libext2fs::get();
  ext2_filsys filesystem = filesystem_.get();
  const auto allBut = [&](uint32_t some) { return inodesPerGroup() - std::min(some, inodesPerGroup()); };
  const bool countsUnused = hasChecksums() || ext2fs_has_feature_gdt_csum(filesystem->super) != 0;
  return {.tableOffset = library.ext2fs_inode_table_loc(filesystem, index) * blockSize(),
          .bitmapOffset = library.ext2fs_inode_bitmap_loc(filesystem, index) * blockSize(),
          .initialised = allBut(countsUnused ? library.ext2fs_bg_itable_unused(filesystem, index) : 0),
          .inUse = allBut(library.ext2fs_bg_free_inodes_count(filesystem, index))};
}

bool Ext4Layout::isInternal(uint32_t ino) const {
  if (ino < EXT2_FIRST_INODE(filesystem_->super)) return ino != EXT2_ROOT_INO;
  return std::ranges::find(hidden_, ino) != hidden_.end();
}

bool Ext4Layout::isIntact(uint32_t ino, ext2_inode_large& inode) const {
  return Libext2fs::get().ext2fs_inode_csum_verify(filesystem_.get(), ino, &inode) != 0;
}

}  // namespace sys
#endif
