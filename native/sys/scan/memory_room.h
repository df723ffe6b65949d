// Room under the cgroup's hard memory limit for what a call will allocate in the kernel.
//
// XFS's bulkstat allocates inodes inside a transaction, where the kernel may not reclaim any filesystem's
// caches (GFP_NOFS). At the limit it kills the process instead, however much it could have freed. So those
// caches are pushed out beforehand, by allocating ordinary memory and giving it back.
#pragma once

#include <cstdint>

namespace sys {

class MemoryRoom {
 public:
  // Throws a Doubt if the limit is too low for this room beside those that other threads hold.
  explicit MemoryRoom(uint64_t bytes);
  MemoryRoom(const MemoryRoom&) = delete;
  MemoryRoom& operator=(const MemoryRoom&) = delete;
  ~MemoryRoom();

  // A thread that fills the kernel's caches calls this often. It costs nothing while no room is held.
  static void keepOthersFree();

 private:
  uint64_t bytes_;
  uint64_t era_;
};

}  // namespace sys
