// A walk that is cut short sees one corner of a tree. So this reads by probes instead, after Knuth's estimate
// of a search tree's size: each goes down from the root by one random branch. A directory's unvisited
// children are taken to be like its visited ones. Its children take turns, and a finished one is folded into
// its parent, so the estimate becomes the exact count if time allows.
#include "survey/sample.h"

#include <dirent.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <list>
#include <random>

#include "survey/stat_timer.h"
#include "sys/error.h"
#include "sys/inode.h"
#include "sys/mounts/idmap.h"
#include "sys/open.h"

namespace survey {
namespace {

// These bound the memory. Names past them are counted, but not read.
constexpr size_t kMostFilesHeld = 2'000'000;
constexpr size_t kMostDirectoriesHeld = 200'000;

// The shares of the budget for listing one directory, for one turn at its files, and for repeated stats.
constexpr double kListingShare = 0.5;
constexpr double kTurnShare = 0.02;
constexpr double kTimingShare = 0.1;

struct Totals {
  double entries = 0;
  double directories = 0;
  double directoriesWithBlocks = 0;

  void add(const Totals& other, double times = 1) {
    entries += other.entries * times;
    directories += other.directories * times;
    directoriesWithBlocks += other.directoriesWithBlocks * times;
  }
};

struct Directory {
  struct File {
    uint64_t ino;
    size_t offset;  // In `names`.
  };

  std::string name;
  bool isListed = false;
  PrivateTo privateTo = PrivateTo::kNobody;  // Its own, or that of the nearest private directory above.
  bool hasBlocks = false;
  double files = 0;
  double children = 0;

  std::vector<File> unread;
  std::string names;
  std::vector<std::string> unvisited;
  std::list<Directory> unfinished;
  Totals finished;
  double finishedChildren = 0;

  [[nodiscard]] bool isFinished() const { return unread.empty() && unvisited.empty() && unfinished.empty(); }

  [[nodiscard]] Totals estimate() const {
    Totals visited = finished;
    for (const Directory& child : unfinished) visited.add(child.estimate());
    const double count = finishedChildren + static_cast<double>(unfinished.size());
    const Totals own{1 + files, 1, hasBlocks ? 1.0 : 0.0};
    Totals all = own;
    // With no child to go by, each is taken to hold as many files as this one.
    all.add(count > 0 ? visited : own, children / std::max(count, 1.0));
    return all;
  }
};

class Sampler {
 public:
  explicit Sampler(double budget) : budget_(budget), timer_(budget * kTimingShare) {}

  Sample run(int root) {
    sys::Stat stat;
    sys::check("statx", sys::stat(sys::Target::open(root), stat));
    mountId_ = stat.mountId;
    Directory top;
    top.name = ".";
    do {
      probe(top, root, "");
    } while (!top.isFinished() && hasTime());

    const Totals totals = top.estimate();
    sample_.entries = totals.entries;
    sample_.directories = totals.directories;
    sample_.directoriesWithBlocks = totals.directoriesWithBlocks;
    sample_.complete = top.isFinished() && !hasLeftOut_;
    sample_.cachedStatSeconds = timer_.cachedSeconds();
    sample_.freshStatSeconds = timer_.freshSeconds();
    sample_.risks = risks_.finish(sample_.complete && sample_.unreadable == 0);
    sample_.classes = census_.classes();
    return sample_;
  }

 private:
  [[nodiscard]] bool hasTime() const { return secondsSince(start_) < budget_; }

  // `path` is relative to the root: empty for the root itself, and otherwise ending in a slash.
  void probe(Directory& directory, int parent, const std::string& path) {
    sys::Fd fd;
    if (!enter(directory, parent, path, fd)) {
      directory.unread.clear();
      directory.unvisited.clear();
      directory.unfinished.clear();
      return;
    }
    readFiles(directory, fd.get(), path);
    if (!hasTime()) return;

    if (!directory.unvisited.empty()) {
      std::swap(directory.unvisited[random_() % directory.unvisited.size()], directory.unvisited.back());
      Directory& child = directory.unfinished.emplace_front();
      child.name = std::move(directory.unvisited.back());
      child.privateTo = directory.privateTo;
      directory.unvisited.pop_back();
      --directoriesHeld_;
    }
    if (directory.unfinished.empty()) return;
    Directory& child = directory.unfinished.front();
    probe(child, fd.get(), path + child.name + '/');
    if (child.isFinished()) {
      directory.finished.add(child.estimate());
      ++directory.finishedChildren;
      directory.unfinished.pop_front();
    } else {
      directory.unfinished.splice(directory.unfinished.end(), directory.unfinished,
                                  directory.unfinished.begin());
    }
  }

  // Lists the directory at its first visit. False for a mount, and for what is gone or cannot be read.
  bool enter(Directory& directory, int parent, const std::string& path, sys::Fd& fd) {
    // kubelet goes by full paths, so it gets no deeper either.
    if (path.size() >= PATH_MAX) return check(ENAMETOOLONG);
    const Clock::time_point start = Clock::now();
    // Opening it again would cost NFS a round trip, which pinning does not.
    const auto open = directory.isListed ? sys::pin : sys::openDirectory;
    sys::Stat stat;
    if (!check(open(parent, directory.name.c_str(), fd)) ||
        !check(sys::stat(sys::Target::pinned(fd.get()), stat, sys::Freshness::kCached)) ||
        stat.mountId != mountId_) {
      return false;
    }
    if (directory.isListed) return true;
    directory.isListed = true;
    directory.hasBlocks = stat.blocks > 0;
    list(directory, fd.get(), stat);
    sample_.listSeconds += secondsSince(start);

    directory.privateTo = risks_.meetDirectory(path, stat, directory.privateTo);
    if (!path.empty() && path != "lost+found/") census_.meet(stat, path, "");
    timer_.time(fd.get(), ".");
    return true;
  }

  void list(Directory& directory, int fd, const sys::Stat& stat) {
    const Clock::time_point start = Clock::now();
    double bytes = 0;
    for (size_t filled = 0; check(sys::readDirectory(fd, buffer_, filled)) && filled > 0;) {
      for (size_t at = 0; at < filled;) {
        const auto* record = reinterpret_cast<const dirent64*>(&buffer_[at]);
        at += record->d_reclen;
        keep(directory, *record);
      }
      bytes += static_cast<double>(filled);
      if (filled > buffer_.size() / 2 && (!hasTime() || secondsSince(start) > budget_ * kListingShare)) {
        // A name takes about as much room on disk as in a listing.
        const double times = std::max(static_cast<double>(stat.blocks) * 512 / bytes, 1.0);
        directory.files *= times;
        directory.children *= times;
        hasLeftOut_ = true;
        break;
      }
    }
    // In inode order a part of the files shares disk reads as the whole does. They are taken from the back.
    std::sort(directory.unread.begin(), directory.unread.end(), [](auto a, auto b) { return a.ino > b.ino; });
  }

  void keep(Directory& directory, const dirent64& record) {
    const std::string_view name(record.d_name);
    if (name == "." || name == "..") return;
    ++sample_.listed;
    if (record.d_type == DT_DIR) return keepChild(directory, name);
    ++directory.files;
    if (!hasRoom(filesHeld_, kMostFilesHeld)) return;
    directory.unread.push_back({record.d_ino, directory.names.size()});
    directory.names.append(name).push_back('\0');
  }

  void keepChild(Directory& directory, std::string_view name) {
    ++directory.children;
    if (hasRoom(directoriesHeld_, kMostDirectoriesHeld)) directory.unvisited.emplace_back(name);
  }

  bool hasRoom(size_t& held, size_t most) {
    hasLeftOut_ |= held == most;
    return held < most && ++held > 0;
  }

  void readFiles(Directory& directory, int fd, const std::string& path) {
    const Clock::time_point turn = Clock::now();
    for (Clock::time_point start = turn; !directory.unread.empty(); start = Clock::now()) {
      if (std::chrono::duration<double>(start - turn).count() > budget_ * kTurnShare) return;
      const char* name = &directory.names[directory.unread.back().offset];
      directory.unread.pop_back();
      --filesHeld_;
      sys::Stat stat;
      const int error = sys::stat(sys::Target::named(fd, name), stat);
      sample_.statSeconds += secondsSince(start);
      ++sample_.statted;
      if (!check(error) || stat.mountId != mountId_) continue;
      // Some filesystems list no types.
      if (stat.isDirectory()) {
        --directory.files;
        keepChild(directory, name);
        continue;
      }
      risks_.meetFile(fd, path, name, stat, directory.privateTo);
      census_.meet(stat, path, name);
      timer_.time(fd, name);
    }
    directory.unread.shrink_to_fit();
    std::string().swap(directory.names);
  }

  // The workload goes on meanwhile, so an entry may be gone or replaced. EXDEV is a mount.
  bool check(int error) {
    if (error != 0 && error != ENOENT && error != ENOTDIR && error != ELOOP && error != EXDEV)
      ++sample_.unreadable;
    return error == 0;
  }

  const Clock::time_point start_ = Clock::now();
  const double budget_;
  uint64_t mountId_ = 0;
  std::minstd_rand random_;
  alignas(dirent64) std::array<char, 32768> buffer_{};
  size_t filesHeld_ = 0;
  size_t directoriesHeld_ = 0;
  bool hasLeftOut_ = false;
  StatTimer timer_;
  RiskFinder risks_;
  Census census_;
  Sample sample_;
};

}  // namespace

Sample sampleTree(int root, std::chrono::duration<double> budget) {
  // O_NOATIME spares directories, but only a read-only mount spares a symlink. That takes CAP_SYS_ADMIN.
  sys::Fd readOnly;
  return Sampler(budget.count()).run(sys::cloneReadOnly(root, readOnly) == 0 ? readOnly.get() : root);
}

}  // namespace survey
