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

// As far as that can be told without reading the whole table.
bool hasChanged(const View& view) {
  const auto now = canStatMounts() ? statMount(view.mount.uniqueId) : std::nullopt;
  return now && now->line != view.mount.line;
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

  if (!watch_) {
    const int fd = open(kMountinfo, O_RDONLY | O_CLOEXEC);
    if (fd < 0) throw Error("mountinfo", errno);
    watch_ = Fd(fd);
  }
  // A change is told once, so it is kept in mind until a reading succeeds.
  pollfd change{.fd = watch_.get(), .events = POLLPRI, .revents = 0};
  if (poll(&change, 1, 0) != 0 || how == Update::kReread) isBehind_ = true;
  if (isBehind_) {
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
  for (const uint64_t uniqueId : now) {
    for (; old != listed_.end() && old->first < uniqueId; ++old) gone.push_back(old->second);
    const bool isKnown = old != listed_.end() && old->first == uniqueId;
    if (isKnown && !all) {
      listed.push_back(*old++);
    } else if (auto mount = statMount(uniqueId)) {
      listed.emplace_back(uniqueId, mount->id);
      if (!isKnown || mounts_.at(mount->id).line != mount->line) found.push_back(std::move(*mount));
      if (isKnown) ++old;
    }
  }
  for (; old != listed_.end(); ++old) gone.push_back(old->second);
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
  byContent_[{mount.device, mount.root}].insert(id);
  mounts_.emplace(id, std::move(mount));
}

void MountTable::drop(uint64_t id) {
  const auto node = mounts_.extract(id);
  if (!node) return;
  const Mount& mount = node.mapped();
  byPlace_.erase({mount.parentId, mount.mountPoint, id});
  const auto alike = byContent_.find({mount.device, mount.root});
  alike->second.erase(id);
  if (alike->second.empty()) byContent_.erase(alike);
}

Surroundings MountTable::around(uint64_t mountId, const std::string& realPath, Update how) {
  update(how);
  Surroundings found = lookUp(mountId, realPath);
  if (how == Update::kReread || (found.mount && std::ranges::none_of(found.views, hasChanged))) return found;
  update(Update::kReread);
  return lookUp(mountId, realPath);
}

Surroundings MountTable::lookUp(uint64_t mountId, const std::string& realPath) const {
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
    for (const uint64_t id : alike->second) {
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
