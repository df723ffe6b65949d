#include "ops/tracking.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/sysmacros.h>

#include <array>
#include <chrono>
#include <string_view>

#include "sys/error.h"
#include "sys/inode.h"
#include "sys/mounts/idmap.h"
#include "sys/open.h"

namespace ops::tracking {
namespace {

std::string hex(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const unsigned char byte : bytes) text += {kDigits[byte >> 4U], kDigits[byte & 15U]};
  return text;
}

// Inode numbers are reused at once, so a directory that was made anew must be told apart some other way.
std::string inodeIdentity(int fd, const sys::Stat& stat) {
  long generation = 0;
  if (sys::readGeneration(fd, generation) != 0) generation = static_cast<long>(stat.bornNs % std::nano::den);
  return std::to_string(stat.id.ino) + "." + std::to_string(generation);
}

std::optional<std::string> markOf(int fd, const char* name) {
  std::string value;
  const int error = sys::getXattr(sys::Target::open(fd), name, value);
  if (error == ENODATA || error == EOPNOTSUPP) return std::nullopt;
  sys::check("getxattr", error);
  return value;
}

sys::Project projectOf(int fd) {
  sys::Project project;
  sys::check("getproject", sys::readProject(fd, project));
  return project;
}

// O_PATH and cached attributes ask no server about the root of a mount.
int peek(const std::string& path, sys::Fd& pinned, sys::Stat& stat) {
  if (const int error = sys::pin(AT_FDCWD, path.c_str(), pinned)) return error;
  return sys::stat(sys::Target::pinned(pinned.get()), stat, sys::Freshness::kCached);
}

// Never of a disk: a clone would let its last unmount return before the filesystem is written back.
sys::Fd cloneIfDiskless(const std::string& path) {
  sys::Fd pinned;
  sys::Fd clone;
  sys::Stat stat;
  const bool suits = peek(path, pinned, stat) == 0 && stat.isMountRoot && major(stat.id.dev) == 0;
  return suits && sys::cloneMount(pinned.get(), clone) == 0 ? std::move(clone) : sys::Fd();
}

bool isDirectory(int parent, const dirent64& entry) {
  if (entry.d_type != DT_UNKNOWN) return entry.d_type == DT_DIR;
  sys::Stat stat;
  return sys::stat(sys::Target::named(parent, entry.d_name), stat, sys::Freshness::kCached) == 0 &&
         stat.isDirectory();
}

}  // namespace

std::shared_ptr<Root> openDirectory(const std::string& trustedPrefix, const std::vector<std::string>& names,
                                    bool detached) {
  const sys::Fd clone =
      detached && names.size() == 1 ? cloneIfDiskless(trustedPrefix + '/' + names[0]) : sys::Fd();
  if (clone) return std::make_shared<Root>(sys::procPath(clone.get()), std::vector<std::string>());
  return std::make_shared<Root>(trustedPrefix, names);
}

QuotaState quotaStateOf(int fd) {
  QuotaState quota;
  quota.error = sys::quota::readState(fd, quota.state);
  return quota;
}

Facts inspect(int fd) {
  Facts facts;
  sys::Stat stat;
  sys::check("stat", sys::stat(sys::Target::open(fd), stat, sys::Freshness::kCached));
  if (!stat.isDirectory()) throw sys::Error("open", ENOTDIR);
  sys::check("statfs", sys::statFilesystem(fd, facts.statfs));
  sys::check("readlink", sys::readLink(AT_FDCWD, sys::procPath(fd).c_str(), facts.realPath));
  facts.device = stat.id.dev;

  const uint32_t type = facts.statfs.type;
  const std::string& id = type == TMPFS_MAGIC ? facts.statfs.id : facts.statfs.lastingId;
  const bool hasProjects = type == XFS_SUPER_MAGIC || type == EXT4_SUPER_MAGIC;
  // XFS after a shutdown. It must not pass for another filesystem.
  if (hasProjects && id.empty()) throw sys::Error("statfs", EIO);
  facts.filesystem = id.empty() ? "type-" + std::to_string(type) : hex(id);
  if (!id.empty()) facts.inode = inodeIdentity(fd, stat);
  if (!hasProjects) return facts;

  facts.project = projectOf(fd);
  // Read after the ID: the mark is set before a root gets its ID, so none is missed.
  facts.mark = markOf(fd, kTaggingXattr);
  facts.quota = quotaStateOf(fd);
  if (facts.project.id != 0 || facts.quota.state.counting) facts.ownerMark = markOf(fd, kOwnerXattr);
  if (facts.project.id == 0 || !facts.quota.state.counting) return facts;

  sys::quota::Counters counters;
  const int error = sys::quota::readCounters(fd, facts.project.id, counters);
  if (error == EPERM) return facts;
  sys::check("quotactl", error);
  facts.counters = counters;
  if (stat.isMountRoot) return facts;
  sys::Fd parent;
  sys::check("open", sys::openDirectory(fd, "..", parent));
  facts.parentProjectId = projectOf(parent.get()).id;
  return facts;
}

void setMark(int fd, const char* name, const std::optional<std::string>& value) {
  if (value) {
    sys::check("setxattr", sys::setXattr(sys::Target::open(fd), name, *value));
  } else if (const int error = sys::removeXattr(fd, name); error != ENODATA) {
    sys::check("removexattr", error);
  }
  sys::check("fsync", sys::syncInode(fd));
}

void clearProject(int fd) {
  sys::check("FS_IOC_FSSETXATTR", sys::setProject(fd, {}));
  sys::check("fsync", sys::syncInode(fd));
}

std::string stampOf(const std::string& path) {
  // Before Linux 6.13, ctime moves only with the timer's tick.
  constexpr std::chrono::milliseconds kTicks(50);
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  sys::Fd pinned;
  sys::Stat stat;
  if (const int error = peek(path, pinned, stat)) return std::to_string(error);
  if (std::chrono::abs(now - std::chrono::nanoseconds(stat.changedNs)) < kTicks) return {};
  std::string stamp;
  for (const uint64_t part : {stat.id.dev, stat.id.ino, stat.mountId, stat.changedNs}) {
    stamp += std::to_string(part) + ':';
  }
  return stamp;
}

std::vector<std::string> subdirectoriesOf(const std::string& path) {
  std::vector<std::string> names;
  sys::Fd fd;
  if (sys::pinTrustedDirectory(path.c_str(), fd) != 0 || sys::openDirectory(fd.get(), ".", fd) != 0)
    return names;
  alignas(dirent64) std::array<char, 32768> buffer;
  for (size_t filled = 0; sys::readDirectory(fd.get(), buffer, filled) == 0 && filled > 0;) {
    for (size_t at = 0; at < filled;) {
      const auto* entry = reinterpret_cast<const dirent64*>(&buffer[at]);
      at += entry->d_reclen;
      const std::string_view name(entry->d_name);
      if (name != "." && name != ".." && isDirectory(fd.get(), *entry)) names.emplace_back(name);
    }
  }
  return names;
}

}  // namespace ops::tracking
