// The one parallel walker. It shows a visitor every entry below the root that is on the root's mount and
// not excluded, a directory before its contents. It follows no symlink, and builds no path but for a report.
//
// An entry that is not found where it was listed may be gone, renamed or replaced, or the storage may have
// erred. Only a new listing tells which. So a pass runs in rounds: each lists again the directories in which
// the one before missed something, and visits just those entries. What the last round misses is a failure.
#pragma once

#include "walk/tree.h"

namespace walk {

// Called on many threads at once.
class Visitor {
 public:
  virtual ~Visitor() = default;

  // Anything but a directory.
  virtual void visit(const Entry& entry, const sys::Stat& stat) = 0;
  // An open directory. Returns whether to go into it.
  virtual bool enter(const Entry& entry, int fd, const sys::Stat& stat) = 0;
  // A chance to handle any entry before the walk makes a call for it. Returns whether that is the end of it.
  virtual bool intercept(const Entry& /*entry*/) { return false; }
  // A chance to handle a regular file more cheaply than after a stat by name. Returns whether it did.
  virtual bool visitWithoutStat(const Entry& /*entry*/) { return false; }
  // A directory that may not be opened. Returns whether opening it is worth another try.
  virtual bool visitLocked(const Entry& /*entry*/) { return false; }
  // A visitor that writes is kept out of directories that have been moved out of the tree.
  [[nodiscard]] virtual bool writes() const { return false; }
};

enum class Pass : uint8_t {
  kFirst,
  kRepeated,  // Counts and reports nothing again.
};

// Returns when all is visited, or after a stop once the calls in flight have returned.
void walkBelowRoot(Tree& tree, Visitor& visitor, Pass pass = Pass::kFirst);

}  // namespace walk
