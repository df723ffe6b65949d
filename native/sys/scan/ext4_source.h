// ext4's inode tables, read from its block device. ext4 keeps its metadata in that device's page cache, and
// copies each change of an inode there before the call returns. So a buffered read also sees what has not
// reached the disk yet. The device is opened for reading only.
//
// File data is written past that cache, so a cached block that comes to hold some goes stale, and a backup
// that copies the device gets the old content. Nothing is ever read, therefore, but these blocks:
// - the superblock, the group descriptors, the inode bitmaps and the used part of each table, which never
// hold
//   data. The unused part is left out, because the kernel zeroes it past the cache too.
// - those of directories. They may hold data later, but the kernel itself reads them all into the cache when
// it
//   removes the directory (ext4_empty_dir).
// There is thus nothing to clean up, and a kill leaves no more behind than a walk's end.
#pragma once

#include <memory>

#include "sys/scan/source.h"

namespace sys {

class Ext4Source : public InodeSource {
 public:
  // For a walk that is about to read this inode. The first call for each part of a table brings that part and
  // the blocks of its directories into the cache, in a few long reads. It throws no Doubt.
  virtual void readAhead(uint64_t ino) = 0;
  // Asks the kernel to start the writes that it owes for committed metadata, and does not wait for them.
  //
  // A full journal stops every writer until those blocks are in place. It writes them 64 at a time, in the
  // order in which they were changed (jbd2_log_do_checkpoint), and a walk's threads shuffle that order, so
  // few writes merge. Writeback goes in disk order, and leaves the journal nothing to wait for.
  virtual void startWriteback() = 0;
};

// Takes the number of the mounted filesystem's device. Throws a Doubt.
std::unique_ptr<Ext4Source> openExt4Source(uint64_t device);

}  // namespace sys
