#pragma once

#include <memory>
#include <mutex>

#include "sys/inode.h"
#include "sys/stop.h"
#include "walk/counters.h"
#include "walk/directory.h"
#include "walk/pool.h"

namespace walk {

// One name in one open directory. The root itself has no parent.
struct Entry {
  const std::shared_ptr<Directory>& parent;
  int parentFd;
  const char* name;
  uint64_t listedIno;
  uint8_t listedType;
  unsigned lane;
  // An entry counts once, however many of its calls fail.
  mutable bool hasFailed = false;
  mutable bool hasVanished = false;

  [[nodiscard]] sys::Target target() const { return sys::Target::named(parentFd, name); }
  [[nodiscard]] std::string path() const { return parent ? parent->pathOf(name) : "."; }
};

// What the passes over one tree share. It must outlive every Directory.
struct Tree {
  Tree(int rootFd, const Excludes& excludes, const Pacing& pacing, sys::Stop& stop, Counters& counters);

  [[nodiscard]] Entry rootEntry() const { return {noParent_, -1, "", root.id.ino, 0, 0}; }
  [[nodiscard]] sys::Target rootTarget() const {
    return root.isDirectory() ? sys::Target::open(rootFd) : sys::Target::pinned(rootFd);
  }

  // Records a failed call, as a vanished entry where that explains it. Returns whether it was a failure.
  bool fail(const Entry& entry, const char* op, int code);
  // Ends the walk, with a failure that is already recorded as its cause.
  void abort(Failure cause);

  const int rootFd;
  sys::Stat root;
  const Excludes& excludes;
  const Pacing& pacing;
  sys::Stop& stop;
  Counters& counters;
  Budget budget;
  DirectoryCache directories{budget};

 private:
  [[nodiscard]] bool isHopeless(int code) const;

  const std::shared_ptr<Directory> noParent_;
  std::once_flag aborted_;
};

}  // namespace walk
