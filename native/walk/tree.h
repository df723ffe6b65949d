#pragma once

#include <dirent.h>

#include <functional>
#include <memory>
#include <mutex>
#include <unordered_set>

#include "sys/inode.h"
#include "sys/mounts/filesystem.h"
#include "sys/stop.h"
#include "walk/counters.h"
#include "walk/directory.h"
#include "walk/pool/pool.h"

namespace walk {

// One name in one open directory. The root itself has no parent, and no name.
struct Entry {
  const std::shared_ptr<Directory>& parent;
  int parentFd;
  const char* name;
  uint64_t listedIno;
  uint8_t listedType;
  unsigned lane;
  // The walk may have met it before, so it must not count as one more name of its inode.
  mutable bool isRevisit = false;
  // An entry counts once, however many of its calls fail.
  mutable bool hasFailed = false;
  mutable bool hasVanished = false;

  [[nodiscard]] sys::Target target() const { return sys::Target::named(parentFd, name); }
  [[nodiscard]] std::string path() const {
    if (parent) return parent->pathOf(name);
    return *name == '\0' ? "." : name;
  }
};

// An entry to come back to after its batch has ended.
struct Place {
  std::shared_ptr<Directory> directory;
  std::string name;

  [[nodiscard]] Entry entry(int directoryFd, unsigned lane) const {
    return {directory, directoryFd, name.c_str(), 0, DT_UNKNOWN, lane, true};
  }
};

// What the passes over one tree share. It must outlive every Directory.
struct Tree {
  Tree(int rootFd, const Excludes& excludes, const Pacing& pacing, sys::Stop& stop, Counters& counters);

  [[nodiscard]] Entry rootEntry() const { return {noParent_, -1, "", root.id.ino, 0, 0}; }
  [[nodiscard]] sys::Target rootTarget() const {
    return root.isDirectory() ? sys::Target::open(rootFd) : sys::Target::pinned(rootFd);
  }

  // Records a failed call. Returns whether it was a failure. If the errno says that the entry is gone, it
  // counts as vanished instead, until the walker finds it in a new listing of its directory.
  bool fail(const Entry& entry, const char* op, int code);
  // Records a failure, whatever the errno says.
  bool failOutright(const Entry& entry, const char* op, int code);
  [[nodiscard]] bool saysGone(const Entry& entry, int code) const;
  // Ends the walk, with a failure that is already recorded as its cause.
  void abort(Failure cause);
  // Call it between passes, so that the next does not count a failure again. False if there are too many.
  bool rememberFailures();

  // From now on, `mayHaveMoves` tells whether a directory lost or gained a name before its walk had ended.
  void watchForMoves();
  // Takes a directory that has just been listed to its end.
  void lookForMoves(int directoryFd);

  const int rootFd;
  sys::Stat root;
  const Excludes& excludes;
  const Pacing& pacing;
  sys::Stop& stop;
  Counters& counters;
  const sys::Storage storage = sys::storageOf(rootFd);
  Budget budget;
  DirectoryCache directories{budget, storage};
  // No directory can then be moved out of the tree.
  bool isWholeFilesystem = false;
  // No listing will follow, so an entry that is missed now is a failure.
  bool isLastRound = false;
  std::atomic<bool> mayHaveMoves = false;
  // If set, it is told each inode's number just before the walk reads that inode, on many threads at once.
  std::function<void(uint64_t ino)> beforeReading;

 private:
  [[nodiscard]] bool isHopeless(int code) const;

  const std::shared_ptr<Directory> noParent_;
  std::once_flag aborted_;
  std::unordered_set<std::string> knownFailures_;
  uint64_t watchedSinceNs_ = 0;
};

}  // namespace walk
