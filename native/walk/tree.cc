#include "walk/tree.h"

#include <ctime>
#include <ratio>

#include "sys/error.h"

namespace walk {
namespace {

// The clock from which the kernel stamps files.
uint64_t coarseNowNs() {
  timespec now{};
  clock_gettime(CLOCK_REALTIME_COARSE, &now);
  return static_cast<uint64_t>(now.tv_sec) * std::nano::den + now.tv_nsec;
}

}  // namespace

Tree::Tree(int rootFd, const Excludes& excludes, const Pacing& pacing, sys::Stop& stop, Counters& counters)
    : rootFd(rootFd), excludes(excludes), pacing(pacing), stop(stop), counters(counters) {
  sys::check("stat", sys::stat(sys::Target::pinned(rootFd), root));
}

bool Tree::isHopeless(int code) const {
  if (code == EMFILE || code == ENFILE || code == ENOMEM) return true;
  if (code != ESTALE && code != ENOTCONN && code != EIO && code != ESHUTDOWN) return false;
  sys::Stat stat;
  return sys::stat(sys::Target::pinned(rootFd), stat, sys::Freshness::kFromServer) != 0;
}

bool Tree::saysGone(const Entry& entry, int code) const {
  if (!entry.parent || isLastRound) return false;
  if (!storage.isRemote) return code == ENOENT;
  // No listing can bear out the loss of the root.
  if (entry.parent->depth() == 0 && *entry.name == '\0') return false;
  // NFS reports what another client deleted or replaced as stale.
  return code == ENOENT || (code == ESTALE && !isHopeless(code));
}

bool Tree::fail(const Entry& entry, const char* op, int code) {
  if (!saysGone(entry, code)) return failOutright(entry, op, code);
  if (!std::exchange(entry.hasVanished, true)) ++counters.vanished;
  return false;
}

bool Tree::failOutright(const Entry& entry, const char* op, int code) {
  // Workers that meet the cause of an early end at the same moment add nothing to it.
  if (stop.requested()) return false;
  const bool isKnown = !knownFailures_.empty() && knownFailures_.contains(entry.path());
  if (!std::exchange(entry.hasFailed, true) && !isKnown) {
    counters.failures.add([&] { return Failure{entry.path(), op, code}; });
  }
  if (isHopeless(code)) abort({entry.path(), op, code});
  return true;
}

bool Tree::rememberFailures() {
  for (const Failure& failure : counters.failures.items()) knownFailures_.insert(failure.path);
  return counters.failures.items().size() == counters.failures.count();
}

void Tree::watchForMoves() {
  mayHaveMoves = false;
  watchedSinceNs_ = coarseNowNs();
}

void Tree::lookForMoves(int directoryFd) {
  // A server's clock may be a little ahead. An mtime that is further in the future was set by a program.
  constexpr uint64_t kMostSkewNs = uint64_t{2} * std::nano::den;
  sys::Stat now;
  // NFS has just had the directory's attributes with its listing.
  const auto freshness = storage.isNfs ? sys::Freshness::kCached : sys::Freshness::kUsual;
  if (watchedSinceNs_ == 0 || mayHaveMoves || sys::stat(sys::Target::open(directoryFd), now, freshness) != 0)
    return;
  // Some storage keeps whole seconds only, as ext4 does in inodes of 128 bytes.
  const uint64_t lostNs = now.modifiedNs % std::nano::den == 0 ? watchedSinceNs_ % std::nano::den : 0;
  if (now.modifiedNs + lostNs >= watchedSinceNs_ && now.modifiedNs <= coarseNowNs() + kMostSkewNs)
    mayHaveMoves = true;
}

void Tree::abort(Failure cause) {
  std::call_once(aborted_, [&] { counters.fatal = std::move(cause); });
  stop.request();
}

}  // namespace walk
