#include "ops/outcomes.h"

namespace ops {
namespace {

constexpr std::array kWriteNames = {"chown", "chmod", "setlabel", "setproject"};

}  // namespace

bool Outcomes::record(Write write, int error, const walk::Entry& entry, const sys::Stat& stat) {
  History& history = history_.at(static_cast<size_t>(write));
  if (error == 0) {
    if (!history.everSucceeded) history.everSucceeded = true;
    return true;
  }
  if (error == EOPNOTSUPP && write == Write::kLabel && (stat.isSymlink() || !history.everSucceeded)) {
    // Some filesystems say that they hold no labels only when one is written; some, only of symlinks.
    if (stat.isSymlink()) return false;
    problems_.labelsUnsupported = history.givenUp = true;
    if (!hasOtherWork()) tree_.stop.request();
    return false;
  }

  const char* name = kWriteNames.at(static_cast<size_t>(write));
  if (!tree_.fail(entry, name, error)) return false;
  if (!stat.isImmutable && failsEverywhere(write, error, entry)) {
    history.givenUp = true;
    if (!desired_.bestEffort || error == EROFS || !hasOtherWork()) tree_.abort({entry.path(), name, error});
  }
  return false;
}

bool Outcomes::failsEverywhere(Write write, int error, const walk::Entry& entry) {
  constexpr unsigned kConvincingFailures = 64;
  History& history = history_.at(static_cast<size_t>(write));
  if (!entry.parent || (history.everSucceeded && error != EROFS)) return false;

  // A chown that changes nothing asks the filesystem itself whether it takes any.
  const unsigned failures = ++history.failures;
  const sys::Stat& root = tree_.root;
  if ((error == EROFS || (write == Write::kChown && failures == 1)) && !root.isImmutable &&
      sys::chown(sys::Target::pinned(tree_.rootFd), sys::kKeepId, root.gid) == error) {
    return true;
  }
  // One bad subtree, such as a snapshot directory, must not end the walk just because it came first.
  if (entry.parent->depth() == 0) ++history.failuresAtTop;
  return !history.everSucceeded && failures >= kConvincingFailures && history.failuresAtTop > 1;
}

bool Outcomes::hasOtherWork() const {
  return ((desired_.owner || desired_.group) && !isGivenUp(Write::kChown)) ||
         (desired_.directoryBits != 0 && !isGivenUp(Write::kChmod)) ||
         (!desired_.label.empty() && !isGivenUp(Write::kLabel)) ||
         (desired_.project && !isGivenUp(Write::kProject));
}

}  // namespace ops
