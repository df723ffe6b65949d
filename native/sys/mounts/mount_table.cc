#include "sys/mounts/mount_table.h"

#include <fcntl.h>
#include <poll.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <unordered_set>

#include "sys/error.h"
#include "sys/inode.h"
#include "sys/open.h"

namespace sys {
namespace {

constexpr const char* kMountinfo = "/proc/self/mountinfo";
// A directory may be bound thousands of times, once for each subPath. A reader needs only a way up and the
// paths near the top, where system directories are. A writer rereads the table, and then gets them all.
constexpr size_t kMostAlike = 8;

// Moves a path that is at or below `from` to the same place below `to`.
std::string rebase(const std::string& path, const std::string& from, const std::string& to) {
  if (path == from) return to;
  return (to == "/" ? "" : to) + path.substr(from == "/" ? 0 : from.size());
}

// "/a/b" gives "/", "/a" and "/a/b".
std::vector<std::string> prefixesOf(const std::string& path) {
  std::vector<std::string> prefixes{"/"};
  for (size_t end = 1; end < path.size(); ++end) {
    end = path.find('/', end);
    prefixes.push_back(path.substr(0, end));
    if (end == std::string::npos) break;
  }
  return prefixes;
}

bool hasServer(const Mount& mount) {
  constexpr std::array kTypes{"nfs", "fuse",     "cifs", "smb",    "ceph",
                              "9p",  "virtiofs", "afs",  "lustre", "autofs"};
  return std::ranges::any_of(kTypes, [&](const char* type) { return mount.fsType.starts_with(type); });
}

// Also true for a mount that has gone.
bool hasChanged(const Mount& mount) {
  const auto now = statMount(mount.uniqueId);
  return !now || now->line != mount.line;
}

}  // namespace

bool isAtOrBelow(std::string_view path, std::string_view directory) {
  return directory == "/" ||
         (path.starts_with(directory) && (path.size() == directory.size() || path[directory.size()] == '/'));
}

std::string parentOf(const std::string& path) {
  return path.substr(0, std::max<size_t>(path.rfind('/'), 1));
}

MountTable& MountTable::shared() {
  // Never destroyed: a thread that was stuck on a dead mount may come back while the process exits.
  static auto* const table = new MountTable;
  return *table;
}

void MountTable::update(Update how) {
  const uint64_t begunBefore = updatesBegun_;
  const std::scoped_lock lock(updating_);
  // One that began while this caller waited is as good as its own.
  if ((how == Update::kReread ? lastReread_ : lastUpdate_) > begunBefore) return;
  const uint64_t number = ++updatesBegun_;

  if (how == Update::kReread) isBehind_ = true;
  if (isBehind()) {
    Stat top;
    check("stat", stat(Target::named(AT_FDCWD, "/"), top, Freshness::kCached));
    if (canStatMounts()) {
      statMounts(how == Update::kReread);
    } else {
      readMountinfo();
    }
    const std::scoped_lock reading(reading_);
    rootId_ = top.mountId;
  }
  isBehind_ = false;
  lastUpdate_ = number;
  if (how == Update::kReread) lastReread_ = number;
}

bool MountTable::isBehind() {
  if (!watch_) {
    const int fd = open(kMountinfo, O_RDONLY | O_CLOEXEC);
    if (fd < 0) throw Error("mountinfo", errno);
    watch_ = Fd(fd);
  }
  // A change is told once, so it is kept in mind until a whole reading succeeds.
  pollfd change{.fd = watch_.get(), .events = POLLPRI, .revents = 0};
  if (poll(&change, 1, 0) != 0) isBehind_ = true;
  return isBehind_;
}

void MountTable::addNewest() {
  const std::scoped_lock lock(updating_);
  if (listed_.empty() || !isBehind()) return;
  for (const uint64_t uniqueId : listMounts(listed_.back().first)) {
    auto mount = statMount(uniqueId);
    if (!mount) continue;
    listed_.emplace_back(uniqueId, mount->id);
    apply({}, {std::move(*mount)});
  }
}

bool MountTable::isCurrent(const Surroundings& found) const {
  const auto isStale = [&](const View& view) {
    const auto top = mountAt(view.path);
    return hasChanged(view.mount) || (top && top->id != view.mount.id && hasChanged(*top));
  };
  if (!found.mount || !canStatMounts()) return found.mount.has_value();
  return !hasChanged(*found.mount) && std::ranges::none_of(found.views, isStale);
}

void MountTable::readMountinfo() {
  check("mountinfo", readFile(kMountinfo, text_));
  std::unordered_set<uint64_t> present(mounts_.size());
  std::vector<Mount> found;
  for (std::string_view rest = text_; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(rest.size(), line.size() + 1));
    uint64_t id = 0;
    std::from_chars(line.begin(), line.end(), id);
    present.insert(id);
    const auto known = mounts_.find(id);
    if (known != mounts_.end() && known->second.line == line) continue;
    if (auto mount = parseMount(line)) found.push_back(std::move(*mount));
  }
  std::vector<uint64_t> gone;
  for (const auto& [id, mount] : mounts_) {
    if (!present.contains(id)) gone.push_back(id);
  }
  apply(gone, std::move(found));
}

void MountTable::statMounts(bool all) {
  const std::vector<uint64_t> now = listMounts();
  std::vector<std::pair<uint64_t, uint64_t>> listed;
  listed.reserve(now.size());
  std::vector<Mount> found;
  std::vector<uint64_t> gone;
  auto old = listed_.begin();
  // addNewest may already have given its ID to a newer mount.
  const auto noteGone = [&](const std::pair<uint64_t, uint64_t>& entry) {
    const auto known = mounts_.find(entry.second);
    if (known != mounts_.end() && known->second.uniqueId == entry.first) gone.push_back(entry.second);
  };
  for (const uint64_t uniqueId : now) {
    for (; old != listed_.end() && old->first < uniqueId; ++old) noteGone(*old);
    const bool isKnown = old != listed_.end() && old->first == uniqueId;
    if (isKnown && !all) {
      listed.push_back(*old++);
    } else if (auto mount = statMount(uniqueId)) {
      listed.emplace_back(uniqueId, mount->id);
      if (!isKnown || mounts_.at(mount->id).line != mount->line) found.push_back(std::move(*mount));
      if (isKnown) ++old;
    }
  }
  for (; old != listed_.end(); ++old) noteGone(*old);
  apply(gone, std::move(found));
  listed_ = std::move(listed);
}

void MountTable::apply(const std::vector<uint64_t>& gone, std::vector<Mount> found) {
  const std::scoped_lock lock(reading_);
  // In this order, since a new mount may have the ID of one that has gone.
  for (const uint64_t id : gone) drop(id);
  for (Mount& mount : found) put(std::move(mount));
}

void MountTable::put(Mount mount) {
  const uint64_t id = mount.id;
  drop(id);
  byPlace_.emplace(mount.parentId, mount.mountPoint, id);
  byContent_[{mount.device, mount.root}].emplace(mount.mountPoint.size(), id);
  mounts_.emplace(id, std::move(mount));
}

void MountTable::drop(uint64_t id) {
  const auto node = mounts_.extract(id);
  if (!node) return;
  const Mount& mount = node.mapped();
  byPlace_.erase({mount.parentId, mount.mountPoint, id});
  const auto alike = byContent_.find({mount.device, mount.root});
  alike->second.erase({mount.mountPoint.size(), id});
  if (alike->second.empty()) byContent_.erase(alike);
}

Surroundings MountTable::around(uint64_t mountId, const std::string& realPath, Update how) {
  if (how == Update::kIfChanged) {
    if (canStatMounts()) {
      addNewest();
      Surroundings found = lookUp(mountId, realPath, kMostAlike);
      if (!found.hasMountsBelow && isCurrent(found)) return found;
    }
    update(how);
    Surroundings found = lookUp(mountId, realPath, kMostAlike);
    if (isCurrent(found)) return found;
  }
  update(Update::kReread);
  return lookUp(mountId, realPath, SIZE_MAX);
}

std::vector<View> MountTable::allViews(uint64_t mountId, const std::string& realPath) {
  update();
  return lookUp(mountId, realPath, SIZE_MAX).views;
}

Surroundings MountTable::lookUp(uint64_t mountId, const std::string& realPath, size_t mostAlike) const {
  const std::scoped_lock lock(reading_);
  Surroundings found;
  const auto isChildIn = [&](auto child, const std::string& directory) {
    return child != byPlace_.end() && std::get<0>(*child) == mountId &&
           isAtOrBelow(std::get<1>(*child), directory);
  };
  found.hasMountsBelow = isChildIn(byPlace_.lower_bound({mountId, realPath, 0}), realPath) ||
                         isChildIn(byPlace_.lower_bound({mountId, realPath + '/', 0}), realPath);

  const auto own = mounts_.find(mountId);
  if (own == mounts_.end() || !isAtOrBelow(realPath, own->second.mountPoint)) return found;
  found.mount = own->second;
  const std::string inside = rebase(realPath, own->second.mountPoint, own->second.root);
  for (const std::string& root : prefixesOf(inside)) {
    const auto alike = byContent_.find({own->second.device, root});
    if (alike == byContent_.end()) continue;
    size_t taken = 0;
    for (const auto& [length, id] : alike->second) {
      if (++taken > mostAlike) break;
      const Mount& mount = mounts_.at(id);
      found.views.push_back({mount, rebase(inside, root, mount.mountPoint)});
    }
  }
  return found;
}

std::optional<Mount> MountTable::mountAt(const std::string& path) const {
  const std::scoped_lock lock(reading_);
  uint64_t id = rootId_;
  for (const std::string& prefix : prefixesOf(path)) {
    // A lookup starts at the process's root, whatever has been mounted over that. Others may be stacked.
    for (size_t height = 0; prefix != "/" && height < mounts_.size(); ++height) {
      const auto child = byPlace_.lower_bound({id, prefix, 0});
      if (child == byPlace_.end() || std::get<0>(*child) != id || std::get<1>(*child) != prefix) break;
      id = std::get<2>(*child);
    }
  }
  const auto found = mounts_.find(id);
  return found == mounts_.end() ? std::nullopt : std::optional(found->second);
}

std::string MountTable::resolveLinks(const std::string& path, int hops) const {
  constexpr int kMostHops = 8;
  std::string real = "/";
  for (const std::string& prefix : prefixesOf(path)) {
    const std::string name = prefix.substr(prefix.rfind('/') + 1);
    if (name.empty() || name == ".") continue;
    const std::string directory = real == "/" ? real : real + '/';
    real = name == ".." ? parentOf(real) : std::string(directory).append(name);
    const auto mount = mountAt(real);
    const bool isLocal =
        !mount || mount->mountPoint == "/" || (mount->mountPoint != real && !hasServer(*mount));
    std::string target;
    if (isLocal && hops < kMostHops && readLink(AT_FDCWD, real.c_str(), target) == 0) {
      real = resolveLinks(target.starts_with('/') ? target : directory + target, hops + 1);
    }
  }
  return real;
}

}  // namespace sys
