// Directories under a descriptor budget. A directory lives while work at or below it remains, but only
// the most recently used keep a descriptor. The rest are opened again from the nearest open ancestor, one
// name at a time, and each step must arrive at the inode that was first seen there, whatever its name now.
#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "sys/fd.h"
#include "sys/inode.h"
#include "sys/names.h"
#include "walk/excludes.h"
#include "walk/pool/budget.h"

namespace walk {

using Handle = std::shared_ptr<const sys::Fd>;
class DirectoryCache;

class Directory {
 public:
  Directory(DirectoryCache& cache, std::shared_ptr<Directory> parent, std::string name, uint64_t listedIno,
            const sys::Stat& stat, const Excludes* excludes);
  Directory(const Directory&) = delete;
  Directory& operator=(const Directory&) = delete;
  ~Directory();

  [[nodiscard]] const std::shared_ptr<Directory>& parent() const { return parent_; }
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] uint64_t listedIno() const { return listedIno_; }
  [[nodiscard]] bool isRemote() const;
  [[nodiscard]] sys::InodeId id() const { return id_; }
  [[nodiscard]] size_t depth() const { return depth_; }
  [[nodiscard]] const Excludes* excludes() const { return excludes_; }
  // Relative to the root. An empty name gives the directory's own path.
  [[nodiscard]] std::string pathOf(std::string_view name) const;

  // Where a paused listing goes on. Only the one task that lists this directory touches it.
  struct Cursor {
    sys::NameReader reader;
    std::weak_ptr<const sys::Fd> through;
    std::vector<uint64_t> seen;  // Keys, as in Miss, of the directories that were listed.
  } cursor;
  // The walk may have been here before, under another name.
  bool isRevisit = false;
  std::atomic<bool> isLost = false;

 private:
  friend class DirectoryCache;

  DirectoryCache& cache_;
  std::shared_ptr<Directory> parent_;
  std::string name_;
  uint64_t listedIno_;
  sys::InodeId id_;
  size_t depth_;
  const Excludes* excludes_;
  Handle handle_;
  std::list<Directory*>::iterator place_;
};

class DirectoryCache {
 public:
  DirectoryCache(const Budget& budget, sys::Storage storage) : budget_(budget), storage_(storage) {}

  void keep(Directory& directory, const Handle& handle);
  // Returns 0 or errno; ENOENT where the directory is no longer in its parent.
  int acquire(Directory& directory, Handle& out);
  // Opens a child directory, giving up kept descriptors if the process has run out.
  int openChild(int parent, const char* name, sys::Fd& out);
  // From now on, a listing makes the kernel read no block but the directory's own.
  void stopReadingAhead() { readsAhead_ = false; }

 private:
  friend class Directory;
  Handle release(Directory& directory);
  void trim(size_t size);
  int reopen(int parent, const Directory& directory, sys::Fd& out);
  int openIfSame(int parent, const std::string& name, sys::InodeId id, sys::Fd& out);

  const Budget& budget_;
  const sys::Storage storage_;
  bool readsAhead_ = true;
  std::mutex mutex_;
  std::list<Directory*> recentFirst_;  // Never the root, which stays open.
};

// Returns 0 if the open directory is still at or below `root`, ENOENT if it was moved out, or errno.
int verifyInside(int fd, size_t expectedDepth, sys::InodeId root);

}  // namespace walk
