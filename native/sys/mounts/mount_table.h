// This process's mounts, indexed, so that no question costs more on a node that has thousands.
//
// The kernel says when a mount comes or goes (POLLPRI on mountinfo). Only then is the table brought up to
// date: mount by mount where statmount can be used, and otherwise by one reading that all waiting callers
// share. Nothing tells of a renamed directory, nor which mount was moved. So a caller that is about to write,
// or that finds an answer to be wrong, asks for kReread.
//
// Even a list of the mounts' IDs costs more than a skip on a crowded node. So `around` first adds only the
// newest mounts, and asks the kernel whether those that its answer rests on are still there.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <tuple>
#include <unordered_map>

#include "sys/fd.h"
#include "sys/mounts/mount_source.h"

namespace sys {

// A mount that shows some directory, and the path at which it does. Another mount may cover that path.
struct View {
  Mount mount;
  std::string path;
};

struct Surroundings {
  // Nothing if the mount is not listed, as in a chroot, or does not hold the path.
  std::optional<Mount> mount;
  // The mount that shows most comes first. Of the mounts that show the same, only those with the shortest
  // paths are here, unless the table was reread.
  std::vector<View> views;
  bool hasMountsBelow = false;
};

// Any thread may call any method. None touches a mounted filesystem unless it says so.
class MountTable {
 public:
  enum class Update : uint8_t { kIfChanged, kReread };

  static MountTable& shared();

  // Afterwards the table holds every mount that was made before the call. Throws sys::Error.
  void update(Update how = Update::kIfChanged);
  // Of the inode at `realPath` on that mount. It updates the table.
  Surroundings around(uint64_t mountId, const std::string& realPath, Update how);
  // The views that `around` may have left out, with the rest. It updates the table.
  std::vector<View> allViews(uint64_t mountId, const std::string& realPath);
  // The mount on which a path with no symlinks ends, as of the last update. It never waits for the kernel.
  std::optional<Mount> mountAt(const std::string& path) const;
  // Follows the symlinks in a path that lie on local filesystems, which it touches. A server may be dead.
  std::string resolveLinks(const std::string& path, int hops = 0) const;

 private:
  using Key = std::tuple<uint64_t, std::string, uint64_t>;

  bool isBehind();
  void addNewest();
  bool isCurrent(const Surroundings& found) const;
  void readMountinfo();
  void statMounts(bool all);
  Surroundings lookUp(uint64_t mountId, const std::string& realPath, size_t mostAlike) const;
  void apply(const std::vector<uint64_t>& gone, std::vector<Mount> found);
  void put(Mount mount);
  void drop(uint64_t id);

  // Held for a whole update, and guards the members down to the next mutex.
  std::mutex updating_;
  Fd watch_;
  bool isBehind_ = true;
  std::atomic<uint64_t> updatesBegun_ = 0;
  uint64_t lastUpdate_ = 0;
  uint64_t lastReread_ = 0;
  std::string text_;
  // Unique IDs in rising order, each with the mount's ID.
  std::vector<std::pair<uint64_t, uint64_t>> listed_;

  // Never held across a system call. Only the holder of both mutexes changes what follows.
  mutable std::mutex reading_;
  uint64_t rootId_ = 0;
  std::unordered_map<uint64_t, Mount> mounts_;
  // By parent, mount point and ID.
  std::set<Key> byPlace_;
  // By device and root: the length of each mount point, and the mount's ID.
  std::map<std::pair<std::string, std::string>, std::set<std::pair<size_t, uint64_t>>> byContent_;
};

bool isAtOrBelow(std::string_view path, std::string_view directory);
// Of an absolute path. The parent of "/" is "/".
std::string parentOf(const std::string& path);

}  // namespace sys
