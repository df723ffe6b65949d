#include "ops/write/links.h"

#include <algorithm>

#include "sys/open.h"
#include "walk/walker.h"

namespace ops {
namespace {

using walk::Place;

uint32_t stampOf(const sys::Stat& stat) {
  return static_cast<uint32_t>(stat.changedNs ^ (stat.changedNs >> 32U));
}

// A cached link count may still include a name that is long gone.
int statFromServer(const sys::Fd& pinned, sys::Stat& stat) {
  return sys::stat(sys::Target::pinned(pinned.get()), stat, sys::Freshness::kFromServer);
}

}  // namespace

class LinkGuard::Collector : public walk::Visitor {
 public:
  explicit Collector(LinkGuard& guard) : guard_(guard) {}

  void visit(const walk::Entry& entry, const sys::Stat& stat) override {
    const auto found = guard_.pending_.find(stat.id);
    if (found == guard_.pending_.end()) return;
    const std::lock_guard lock(guard_.mutex_);
    found->second.places.push_back({entry.parent, entry.name});
  }
  bool enter(const walk::Entry& /*entry*/, int /*fd*/, const sys::Stat& /*stat*/) override { return true; }
  [[nodiscard]] bool writes() const override { return true; }

 private:
  LinkGuard& guard_;
};

bool LinkGuard::isLastName(const walk::Entry& entry, const sys::Stat& stat) {
  bool isLast = false;
  counts_.update(stat.id, [&](Count& count, bool /*isNew*/) {
    if (std::exchange(count.stamp, stampOf(stat)) != stampOf(stat)) count.names = 0;
    if (!entry.isRevisit) ++count.names;
    isLast = count.names >= stat.links || !stat.hasOtherNames();
    return !isLast;
  });
  return isLast;
}

void LinkGuard::noteSplit(sys::InodeId id) {
  counts_.update(id, [](Count& /*count*/, bool /*isNew*/) { return true; });
  const std::lock_guard lock(mutex_);
  split_.insert(id);
}

LinkGuard::Verdict LinkGuard::judge(sys::InodeId id, Pending& pending, const Apply& apply) {
  // A directory that moved may have been listed twice.
  const auto key = [](const Place& p) { return std::tuple(p.directory->id().ino, std::string_view(p.name)); };
  auto& places = pending.places;
  std::sort(places.begin(), places.end(), [&](const Place& a, const Place& b) { return key(a) < key(b); });
  places.erase(std::unique(places.begin(), places.end(), [&](auto& a, auto& b) { return key(a) == key(b); }),
               places.end());

  const Place* first = nullptr;
  walk::Handle firstDirectory;
  sys::Fd pinned;
  sys::Stat before;
  uint32_t names = 0;
  for (const Place& place : places) {
    walk::Handle directory;
    sys::Fd fd;
    sys::Stat stat;
    if (tree_.directories.acquire(*place.directory, directory) != 0 ||
        sys::pin(directory->get(), place.name.c_str(), fd) != 0 || statFromServer(fd, stat) != 0 ||
        stat.id != id || stat.isMountRoot) {
      continue;
    }
    if (names++ > 0) continue;
    std::tie(first, firstDirectory, pinned, before) = std::tuple(&place, directory, std::move(fd), stat);
  }
  sys::Stat after;
  if (first == nullptr || statFromServer(pinned, after) != 0) return Verdict::kRestless;

  if (pending.splits || after.links <= 1 || (after.changedNs == before.changedNs && names >= after.links)) {
    apply(first->entry(firstDirectory->get(), 0), sys::Target::pinned(pinned.get()), after);
    return Verdict::kApplied;
  }
  return stampOf(after) == pending.stamp ? Verdict::kOutside : Verdict::kRestless;
}

bool LinkGuard::resolve(sys::InodeId id, Pending& pending, const Apply& apply, bool isLastPass,
                        int& retriesLeft) {
  if (pending.splits) {
    for (const Place& place : pending.places) {
      Pending alone{.splits = true, .places = {place}};
      judge(id, alone, apply);
    }
    return true;
  }
  constexpr int kRetriesPerInode = 50;
  if (pending.places.empty()) return true;
  Verdict verdict = judge(id, pending, apply);
  for (int retry = 0; verdict == Verdict::kRestless && retry < kRetriesPerInode && retriesLeft-- > 0;
       ++retry) {
    tree_.stop.sleepUntil(std::chrono::steady_clock::now() + std::chrono::microseconds(200));
    verdict = judge(id, pending, apply);
  }
  if (verdict == Verdict::kRestless && !isLastPass) {
    pending.places.clear();
    return false;
  }
  if (verdict != Verdict::kApplied) tree_.fail(pending.places.front().entry(-1, 0), "link", EMLINK);
  return true;
}

void LinkGuard::finish(const Apply& apply) {
  // Places take far more memory than counts, so many inodes are done in slices, at a walk for each.
  constexpr size_t kLeastSlice = 65536;
  constexpr size_t kMostSlices = 16;
  const size_t slice = std::max(kLeastSlice, counts_.size() / kMostSlices);
  while (counts_.size() > 0 && !tree_.stop.requested()) {
    for (const auto& [id, count] : counts_.take(slice)) pending_[id] = {count.stamp, split_.contains(id), {}};
    applyPending(apply);
  }
}

void LinkGuard::applyPending(const Apply& apply) {
  // These bound the time that a tenant can win by keeping its files restless.
  constexpr int kMostPasses = 4;
  constexpr int kRetriesPerPass = 400;
  for (int pass = 1; !pending_.empty() && !tree_.stop.requested(); ++pass) {
    Collector collector(*this);
    walk::walkBelowRoot(tree_, collector, walk::Pass::kRepeated);
    int retriesLeft = kRetriesPerPass;
    for (auto at = pending_.begin(); at != pending_.end() && !tree_.stop.requested();) {
      const bool resolved = resolve(at->first, at->second, apply, pass == kMostPasses, retriesLeft);
      at = resolved ? pending_.erase(at) : std::next(at);
    }
  }
}

}  // namespace ops
