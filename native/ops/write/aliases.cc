#include "ops/write/aliases.h"

#include "sys/open.h"
#include "walk/walker.h"

namespace ops {

class AliasGuard::Collector : public walk::Visitor {
 public:
  explicit Collector(AliasGuard& guard) : guard_(guard) {}

  void visit(const walk::Entry& entry, const sys::Stat& stat) override {
    if (stat.hasOtherNames() && guard_.covers(entry, stat)) guard_.add(entry);
  }
  bool enter(const walk::Entry& /*entry*/, int /*fd*/, const sys::Stat& /*stat*/) override { return true; }
  [[nodiscard]] bool writes() const override { return true; }

 private:
  AliasGuard& guard_;
};

void AliasGuard::ifWrong(const walk::Entry& entry, const Use& use) {
  sys::Fd pinned;
  sys::Stat stat;
  int error = sys::pin(entry.parentFd, entry.name, pinned);
  const auto target = sys::Target::pinned(pinned.get());
  if (error == 0) error = sys::stat(target, stat, sys::Freshness::kFromServer);
  if (error == 0 && (stat.isDirectory() || stat.isMountRoot)) error = ENOENT;
  if (error != 0) {
    tree_.fail(entry, "open", error);
  } else if (isWrong_(entry, target, stat)) {
    use(entry, target, stat);
  }
}

void AliasGuard::ifWrong(const walk::Place& place, unsigned lane, const Use& use) {
  walk::Handle directory;
  if (const int error = tree_.directories.acquire(*place.directory, directory)) {
    tree_.fail(place.entry(-1, lane), "open", error);
  } else {
    ifWrong(place.entry(directory->get(), lane), use);
  }
}

AliasGuard::Places AliasGuard::gather(const walk::Entry& entry, const sys::Stat& stat) {
  constexpr size_t kMostIncomplete = 100000;
  const Likeness likeness{stat.changedNs, stat.modifiedNs, stat.size, stat.links,
                          stat.mode,      stat.uid,        stat.gid};
  std::unique_lock lock(mutex_);
  if (incomplete_.size() >= kMostIncomplete && !incomplete_.contains(likeness)) {
    lock.unlock();
    tree_.fail(entry, "link", ENOMEM);
    return {};
  }
  Places& places = incomplete_[likeness];
  places.try_emplace(entry.path(), walk::Place{entry.parent, entry.name});
  return places.size() < stat.links ? Places() : std::move(incomplete_.extract(likeness).mapped());
}

void AliasGuard::add(const walk::Entry& entry) {
  Places names;
  sys::Stat seen;
  ifWrong(entry, [&](auto& /*entry*/, auto /*pinned*/, auto& stat) { names = gather(entry, seen = stat); });
  // Each name is read again: that refreshes the kernel's copy of its attributes, and shows a false match.
  for (const auto& name : names) {
    ifWrong(name.second, entry.lane, [&](auto& alias, auto pinned, auto& stat) {
      if (stat.links == seen.links && stat.modifiedNs == seen.modifiedNs) return apply_(alias, pinned, stat);
      const std::lock_guard lock(mutex_);
      waiting_.insert(name);
    });
  }
}

void AliasGuard::finish() {
  constexpr int kMostPasses = 4;
  for (int pass = 1; !tree_.stop.requested(); ++pass) {
    for (auto& [likeness, places] : std::exchange(incomplete_, {})) waiting_.merge(places);
    std::erase_if(waiting_, [&](const auto& name) {
      bool isSettled = true;
      if (tree_.stop.requested()) return isSettled;
      ifWrong(name.second, 0, [&](auto& entry, auto pinned, auto& stat) {
        if (!stat.hasOtherNames()) return apply_(entry, pinned, stat);
        isSettled = pass == kMostPasses;
        if (isSettled) tree_.fail(entry, "link", EMLINK);
      });
      return isSettled;
    });
    if (waiting_.empty()) return;
    Collector collector(*this);
    walk::walkBelowRoot(tree_, collector, walk::Pass::kRepeated);
  }
}

}  // namespace ops
