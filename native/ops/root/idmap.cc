#include "ops/root/idmap.h"

#include <unordered_map>

#include "sys/error.h"
#include "sys/mounts/mount_point.h"
#include "sys/open.h"
#include "walk/walker.h"

namespace ops {
namespace {

// For one thread.
class OwnerSampler : public walk::Visitor {
 public:
  explicit OwnerSampler(sys::Stop& stop) : stop_(stop) {}

  void visit(const walk::Entry& /*entry*/, const sys::Stat& stat) override { note(stat); }
  bool enter(const walk::Entry& entry, int /*fd*/, const sys::Stat& stat) override {
    constexpr size_t kDeepestListed = 2;
    note(stat);
    return entry.parent->depth() < kDeepestListed;
  }
  bool visitWithoutStat(const walk::Entry& entry) override {
    constexpr unsigned kFilesPerDirectory = 8;
    constexpr unsigned kMostNames = 4096;
    if (++names_ >= kMostNames) stop_.request();
    return ++filesIn_[entry.parent->id().ino] > kFilesPerDirectory;
  }

  std::vector<uint32_t> owners;

 private:
  void note(const sys::Stat& stat) {
    constexpr size_t kSampleSize = 256;
    owners.push_back(stat.uid);
    if (owners.size() >= kSampleSize) stop_.request();
  }

  sys::Stop& stop_;
  std::unordered_map<uint64_t, unsigned> filesIn_;
  unsigned names_ = 0;
};

}  // namespace

sys::Fd replaceWithMappedMount(int rootFd, const std::string& path, sys::IdSwap users, sys::IdSwap groups) {
  const sys::MountPoint point(path);
  sys::Stat opened;
  sys::Stat atPath;
  sys::check("stat", sys::stat(sys::Target::pinned(rootFd), opened));
  sys::check("stat", sys::stat(sys::Target::pinned(point.pin().get()), atPath));
  sys::check("stat of the mount", opened.isMountRoot && atPath.mountId == opened.mountId ? 0 : EINVAL);

  sys::Fd userNamespace;
  sys::Fd mapped;
  sys::Fd root;
  sys::check("clone", sys::makeUserNamespace(users, groups, userNamespace));
  sys::check("open_tree", sys::cloneMount(rootFd, mapped));
  sys::check("mount_setattr", sys::mapIds(mapped.get(), userNamespace.get()));
  sys::check("open", sys::openDirectory(mapped.get(), ".", root));
  point.put(mapped.get());
  return root;
}

void probeMapping() {
  sys::Fd userNamespace;
  sys::Fd top;
  sys::Fd clone;
  sys::check("clone", sys::makeUserNamespace({}, {}, userNamespace));
  sys::check("open", sys::pinTrustedDirectory("/", top));
  sys::check("open_tree", sys::cloneMount(top.get(), clone));
  // Only a kernel that has the call gets as far as the descriptor.
  const int error = sys::mapIds(-1, userNamespace.get());
  if (error != EBADF) sys::check("mount_setattr", error);
  sys::probeMountPoints();
}

std::vector<uint32_t> sampleOwners(int rootFd) {
  const walk::Excludes nothing;
  walk::Pacing pacing;
  pacing.threads = 1;
  sys::Stop stop;
  walk::Counters counters;
  walk::Tree tree(rootFd, nothing, pacing, stop, counters);
  OwnerSampler sampler(stop);
  walk::walkBelowRoot(tree, sampler);
  return std::move(sampler.owners);
}

}  // namespace ops
