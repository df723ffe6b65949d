#include "walk/tree.h"

#include "sys/error.h"

namespace walk {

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
  if (!std::exchange(entry.hasFailed, true)) {
    counters.failures.add([&] { return Failure{entry.path(), op, code}; });
  }
  if (isHopeless(code)) abort({entry.path(), op, code});
  return true;
}

void Tree::abort(Failure cause) {
  std::call_once(aborted_, [&] { counters.fatal = std::move(cause); });
  stop.request();
}

}  // namespace walk
