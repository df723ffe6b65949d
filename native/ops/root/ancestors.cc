#include "ops/root/ancestors.h"

#include <cerrno>

#include "sys/error.h"
#include "sys/inode.h"
#include "sys/open.h"

namespace ops {
namespace {

constexpr size_t kMostAncestors = 32;

sys::Stat cachedStatOf(int fd) {
  sys::Stat stat;
  sys::check("stat", sys::stat(sys::Target::open(fd), stat, sys::Freshness::kCached));
  return stat;
}

// Running out of descriptors must not pass for having reached the top.
bool opened(int error) {
  if (error == EMFILE || error == ENFILE) throw sys::Error("open", error);
  return error == 0;
}

// Adds what `list` lacks of the directories from `start`, which is `levels` above the root, to its mount's
// top.
void climb(int start, size_t levels, std::vector<Ancestor>& list) {
  const size_t known = list.empty() ? 0 : list.back().levels;
  sys::Fd passed;
  if (levels > known && opened(sys::openDirectory(start, ".", passed))) {
    list.push_back({levels, std::exchange(passed, {})});
  }
  for (int fd = start; list.size() < kMostAncestors && !cachedStatOf(fd).isMountRoot;) {
    sys::Fd parent;
    if (!opened(sys::openDirectory(fd, "..", parent))) return;
    fd = parent.get();
    if (++levels > known) {
      list.push_back({levels, std::move(parent)});
    } else {
      passed = std::move(parent);
    }
  }
}

}  // namespace

Ancestors openAncestors(int fd, const sys::Surroundings& surroundings) {
  Ancestors ancestors;
  climb(fd, 0, ancestors.list);
  for (const auto& [mount, path] : surroundings.views) {
    if (!surroundings.mount || mount.root == surroundings.mount->root) break;
    // Another mount may cover the path from some point on, as when a directory is bound onto itself.
    const auto isInSight = [id = mount.id](const std::string& candidate) {
      const auto found = sys::MountTable::shared().mountAt(candidate);
      return found && found->id == id;
    };
    std::string start = path;
    size_t levels = 0;
    for (; start != mount.mountPoint && !isInSight(start); ++levels) start = sys::parentOf(start);
    if (!isInSight(start)) continue;

    sys::Fd pinned;
    const int error = sys::pinTrustedDirectory(start.c_str(), pinned);
    if (error == EACCES) continue;
    const sys::Stat found = opened(error) ? cachedStatOf(pinned.get()) : sys::Stat{};
    if (error == 0 && found.mountId == mount.id && (levels > 0 || found.id == cachedStatOf(fd).id)) {
      climb(pinned.get(), levels, ancestors.list);
      break;
    }
    ancestors.wasMisled = true;
  }
  return ancestors;
}

}  // namespace ops
