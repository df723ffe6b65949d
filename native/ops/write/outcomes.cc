#include "ops/write/outcomes.h"

#include <bit>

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
  // s3fs answers ENOENT for a directory that has no object of its own. A file gets a second try first.
  const bool isDisproved =
      (stat.isDirectory() || entry.isRevisit) && tree_.saysGone(entry, error) && isStillThere(entry, stat);
  if (!(isDisproved ? tree_.failOutright(entry, name, error) : tree_.fail(entry, name, error))) return false;
  if (!stat.isImmutable && failsEverywhere(write, error, entry, stat)) {
    history.givenUp = true;
    if (!desired_.bestEffort || error == EROFS || !hasOtherWork()) tree_.abort({entry.path(), name, error});
  }
  return false;
}

bool Outcomes::isStillThere(const walk::Entry& entry, const sys::Stat& stat) const {
  sys::Stat now;
  return tree_.storage.isRemote && sys::stat(entry.target(), now, sys::Freshness::kFromServer) == 0 &&
         now.id == stat.id;
}

// The entries that come first say nothing of the rest: they may all be in read-only snapshots, or immutable.
bool Outcomes::failsEverywhere(Write write, int error, const walk::Entry& entry, const sys::Stat& stat) {
  constexpr unsigned kConvincingRejections = 64;
  History& history = history_.at(static_cast<size_t>(write));
  if (!entry.parent || (history.everSucceeded && error != EROFS)) return false;

  // A chown that changes nothing asks the filesystem itself whether it takes any.
  const sys::Stat& root = tree_.root;
  if ((error == EROFS || write == Write::kChown) && std::has_single_bit(++history.failures) &&
      !root.isImmutable && sys::chown(sys::Target::pinned(tree_.rootFd), sys::kKeepId, root.gid) == error) {
    return true;
  }
  // These reject the call or its value, such as a label that the policy lacks, and not the entry.
  // An export with all_squash takes the chown above, and refuses every other.
  const bool isSquashed = error == EPERM && write == Write::kChown && desired_.modes == Modes::kNeeded;
  const bool isRejected = isSquashed || error == EINVAL || error == EOPNOTSUPP || error == ENOSYS;
  return isRejected && !stat.isSymlink() && ++history.rejections >= kConvincingRejections;
}

bool Outcomes::hasOtherWork() const {
  return ((desired_.owner || desired_.group) && !isGivenUp(Write::kChown)) ||
         (desired_.modes != Modes::kKeep && !isGivenUp(Write::kChmod)) ||
         (!desired_.label.empty() && !isGivenUp(Write::kLabel)) ||
         (desired_.project && !isGivenUp(Write::kProject));
}

}  // namespace ops
