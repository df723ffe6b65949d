#include "walk/walker.h"

#include <dirent.h>

#include <algorithm>
#include <unordered_map>

#include "sys/error.h"

namespace walk {
namespace {

using Clock = std::chrono::steady_clock;

constexpr unsigned kMostLocalRounds = 32;
constexpr unsigned kMostRemoteRounds = 8;
// A busy directory always has new names, and tears every long listing, so neither may prolong a walk for
// long.
constexpr unsigned kLastRoundForUnseen = 4;

// Sized by time, so that batches are long on fast storage and a single name on slow storage.
size_t nextBatchSize(size_t size, size_t done, Clock::duration took) {
  constexpr std::chrono::microseconds kBatchTime(1500);
  constexpr size_t kLargestBatch = 256;
  const size_t fitting = done * kBatchTime / std::max(took, Clock::duration(1));
  return std::clamp<size_t>(fitting, 1, std::min(size * 4, kLargestBatch));
}

// The test costs a step for each level, so very deep trees get it at intervals.
bool isDueForInsideTest(size_t depth) {
  return depth % (depth / 128 * 8 + 1) == 0;
}

class Walker {
 public:
  Walker(Tree& tree, Visitor& visitor, Pass pass)
      : tree_(tree),
        visitor_(visitor),
        reports_(pass == Pass::kFirst),
        verifiesInside_(visitor.writes() && !tree.isWholeFilesystem) {}

  void run() {
    sys::Fd fd;
    sys::check("open", tree_.directories.openChild(tree_.rootFd, ".", fd));
    auto root = std::make_shared<Directory>(tree_.directories, nullptr, "", 0, tree_.root, &tree_.excludes);
    tree_.directories.keep(*root, std::make_shared<const sys::Fd>(std::move(fd)));
    queue_->push(0, {std::move(root), nullptr});
    runRound();
    while (!missed_.empty() && !tree_.stop.requested()) {
      tree_.isLastRound = ++round_ == (tree_.storage.isRemote ? kMostRemoteRounds : kMostLocalRounds);
      outwaitCaches();
      sought_ = std::exchange(missed_, {});
      queue_ = std::make_unique<Queue>();
      for (const auto& [directory, misses] : sought_) queue_->push(0, {directory, nullptr, 0, 0, true});
      runRound();
    }
    tree_.isLastRound = false;
  }

 private:
  using Misses = std::unordered_map<std::shared_ptr<Directory>, std::vector<Miss>>;

  // A name that keeps missing may be in the kernel's cache, where libfuse leaves it for a second by default.
  void outwaitCaches() {
    constexpr std::chrono::milliseconds kFirstPause(80);
    if (!tree_.storage.isRemote || round_ <= kLastRoundForUnseen) return;
    tree_.stop.sleepUntil(Clock::now() + kFirstPause * (1U << (round_ - kLastRoundForUnseen - 1)));
  }

  void runRound() {
    Pool(*queue_, tree_.budget, tree_.pacing, tree_.storage.isRemote, tree_.stop, [this](unsigned lane) {
      work(lane);
    }).run(tree_.counters.threads);
  }

  void work(unsigned lane) {
    try {
      size_t batch = 1;
      size_t finished = 0;
      Yielding yielding(tree_.pacing, tree_.stop);
      while (const auto task = queue_->take(lane, batch, finished)) {
        finished = task->size();
        const auto start = Clock::now();
        perform(*task, lane);
        if (tree_.stop.requested()) queue_->abandon();
        if (task->listing && task->begin < task->listing->firstDirectory) {
          batch = nextBatchSize(batch, finished, Clock::now() - start);
        }
        yielding.afterTask();
      }
    } catch (const std::bad_alloc&) {
      tree_.abort({".", "allocate", ENOMEM});
    }
  }

  void perform(const Task& task, unsigned lane) {
    Directory& directory = *task.directory;
    Handle handle;
    int error = tree_.directories.acquire(directory, handle);
    if (error == 0 && verifiesInside_ && isDueForInsideTest(directory.depth())) {
      error = verifyInside(handle->get(), directory.depth(), tree_.root.id);
    }
    if (error != 0) return failDirectory(task.directory, lane, "open", error);
    if (task.looksForMissed) return listAgain(task.directory, handle, lane);
    if (!task.listing) return list(task.directory, handle, lane);

    sys::forgetDirectory();
    const Listing& listing = *task.listing;
    const bool isRevisit = listing.isRevisit || directory.isRevisit;
    size_t at = task.begin;
    for (; at < task.end && !tree_.stop.requested(); ++at) {
      const Listing::Name& name = listing.names[at];
      const Entry entry{task.directory, handle->get(), listing.textOf(name), name.ino, name.type,
                        lane,           isRevisit};
      visit(entry);
      if (!entry.hasVanished) continue;
      tree_.mayHaveMoves = true;
      if (!entry.hasFailed) {
        seekNextRound(task.directory, {{entry.name, name.ino, name.type}});
      } else if (reports_) {
        --tree_.counters.vanished;
      }
    }
    if (reports_ && !listing.isRevisit) tree_.counters.scanned.add(lane, at - task.begin);
  }

  void list(const std::shared_ptr<Directory>& directory, const Handle& handle, unsigned lane) {
    auto listing = std::make_shared<Listing>();
    const sys::NameReader& reader = directory->cursor.reader;
    const int error = listing->read(*directory, handle);
    if (error == 0 && !reader.hasMore()) tree_.lookForMoves(handle->get());
    if (error != 0) {
      failDirectory(directory, lane, "readdir", error);
    } else if (reader.hasMore()) {
      // The rest goes below this run, so it is read only when this worker or an idle one has room for it.
      queue_->push(lane, {directory, nullptr});
    } else if (reader.isTorn() && round_ < kLastRoundForUnseen) {
      seekNextRound(directory, {});
    }
    enqueue(directory, std::move(listing), lane);
  }

  void listAgain(const std::shared_ptr<Directory>& directory, const Handle& handle, unsigned lane) {
    auto listing = std::make_shared<Listing>();
    std::vector<Miss> misses = std::move(sought_.at(directory));
    const size_t count = misses.size();
    const int error = listing->readMissed(*directory, handle, misses, round_ <= kLastRoundForUnseen);
    const size_t found = count - misses.size();
    for (Miss& miss : misses) ++miss.searches;
    if (reports_) tree_.counters.vanished -= found;
    if (error != 0) {
      failDirectory(directory, lane, "readdir", error);
    } else if (directory->cursor.reader.isTorn() &&
               (mayHaveDodged(misses) || round_ < kLastRoundForUnseen || (found > 0 && found < count))) {
      // Names are being renamed here, so those that were not found may only have dodged this listing.
      if (tree_.isLastRound) {
        failDirectory(directory, lane, "readdir", ENOENT);
      } else {
        seekNextRound(directory, misses);
      }
    }
    enqueue(directory, std::move(listing), lane);
  }

  // A directory that is renamed again and again dodges a listing now and then, in any round, and a whole
  // subtree would be lost with it. A server has too few rounds to spare for this.
  [[nodiscard]] bool mayHaveDodged(const std::vector<Miss>& misses) const {
    constexpr uint8_t kMostSearches = 4;
    return !tree_.storage.isRemote && std::ranges::any_of(misses, [](const Miss& miss) {
      return miss.mayBeDirectory && miss.searches < kMostSearches;
    });
  }

  void enqueue(const std::shared_ptr<Directory>& directory, std::shared_ptr<Listing> listing, unsigned lane) {
    const size_t count = listing->names.size();
    if (count > 0) queue_->push(lane, {directory, std::move(listing), 0, count});
  }

  void seekNextRound(const std::shared_ptr<Directory>& directory, const std::vector<Miss>& misses) {
    const std::lock_guard lock(missedMutex_);
    std::vector<Miss>& all = missed_[directory];
    all.insert(all.end(), misses.begin(), misses.end());
  }

  // A directory that a server no longer knows is sought in the nearest ancestor that it does know.
  void failDirectory(std::shared_ptr<Directory> directory, unsigned lane, const char* op, int code) {
    const Entry entry{directory, -1, "", 0, DT_DIR, lane};
    if (tree_.saysGone(entry, code)) tree_.mayHaveMoves = true;
    if (!tree_.storage.isRemote || !tree_.saysGone(entry, code)) return fail(entry, op, code);
    while (directory->depth() > 1 && !isAlive(*directory->parent())) directory = directory->parent();
    if (directory->isLost.exchange(true)) return;
    if (reports_) ++tree_.counters.vanished;
    seekNextRound(directory->parent(), {{directory->name(), directory->listedIno(), DT_DIR}});
  }

  bool isAlive(Directory& directory) {
    Handle handle;
    sys::Stat stat;
    return tree_.directories.acquire(directory, handle) == 0 &&
           sys::stat(sys::Target::open(handle->get()), stat, sys::Freshness::kFromServer) == 0 &&
           stat.links > 0;
  }

  static bool isOnlyOnTheWay(const Entry& entry) {
    const Excludes* excludes = entry.parent->excludes();
    return excludes != nullptr && excludes->isOnlyOnTheWay(entry.name);
  }

  void visit(const Entry& entry) {
    if (tree_.beforeReading) tree_.beforeReading(entry.listedIno);
    if (visitor_.intercept(entry)) return;
    if (isOnlyOnTheWay(entry)) {
      descend(entry);
      return;
    }
    if (entry.listedType == DT_DIR && descend(entry)) return;
    if (entry.listedType == DT_REG && visitor_.visitWithoutStat(entry)) return;
    sys::Stat stat;
    if (const int error = sys::stat(entry.target(), stat)) return fail(entry, "stat", error);
    if (!admits(entry, stat)) return;
    if (!stat.isDirectory()) return visitor_.visit(entry, stat);
    if (!descend(entry)) fail(entry, "open", ENOENT);
  }

  [[nodiscard]] bool isSwapped(const Entry& entry, const sys::Stat& stat) const {
    // btrfs lists a subvolume by its ID, while stat gives BTRFS_FIRST_FREE_OBJECTID or less.
    constexpr uint64_t kLastSubvolumeIno = 256;
    const bool isSubvolume = tree_.storage.hasSubvolumes && stat.id.ino <= kLastSubvolumeIno;
    return tree_.storage.listsTrueInodes && stat.id.ino != entry.listedIno && !isSubvolume;
  }

  bool admits(const Entry& entry, const sys::Stat& stat) {
    if (stat.mountId != tree_.root.mountId) {
      passMount(entry);
      return false;
    }
    if (stat.id.ino == entry.listedIno) return true;
    if (isSwapped(entry, stat)) {
      // Another inode took the name. The one that was listed may live on under another.
      entry.isRevisit = true;
      fail(entry, "stat", ENOENT);
    }
    // It may have been put there while its directory was outside the tree.
    if (!verifiesInside_) return true;
    const int error = verifyInside(entry.parentFd, entry.parent->depth(), tree_.root.id);
    if (error != 0) fail(entry, "stat", error);
    return error == 0;
  }

  // False if the name is not a directory.
  bool descend(const Entry& entry) {
    sys::Fd fd;
    int error = tree_.directories.openChild(entry.parentFd, entry.name, fd);
    if (error == EACCES && !isOnlyOnTheWay(entry) && visitor_.visitLocked(entry)) {
      error = tree_.directories.openChild(entry.parentFd, entry.name, fd);
    }
    if (error == ENOTDIR || error == ELOOP) return false;
    sys::Stat stat;
    if (error == EXDEV) {
      passMount(entry);
    } else if (error != 0) {
      fail(entry, "open", error);
    } else if (error = sys::stat(sys::Target::open(fd.get()), stat); error != 0) {
      fail(entry, "stat", error);
    } else if (admits(entry, stat) && (isOnlyOnTheWay(entry) || visitor_.enter(entry, fd.get(), stat))) {
      const Excludes* excludes = entry.parent->excludes();
      // A directory that was swapped in is known by its own number, not by the one listed under its name.
      auto child = std::make_shared<Directory>(tree_.directories, entry.parent, entry.name,
                                               isSwapped(entry, stat) ? stat.id.ino : entry.listedIno, stat,
                                               excludes != nullptr ? excludes->below(entry.name) : nullptr);
      child->isRevisit = entry.isRevisit;
      const auto handle = std::make_shared<const sys::Fd>(std::move(fd));
      tree_.directories.keep(*child, handle);
      list(child, handle, entry.lane);
    }
    return true;
  }

  void passMount(const Entry& entry) {
    if (reports_) tree_.counters.mounts.add([&] { return entry.path(); });
  }

  void fail(const Entry& entry, const char* op, int code) {
    if (!reports_ && tree_.saysGone(entry, code)) {
      entry.hasVanished = true;
    } else if (reports_ || tree_.counters.failures.count() == 0) {
      // A repeated pass that misses entries must not pass for complete.
      tree_.fail(entry, op, code);
    }
  }

  Tree& tree_;
  Visitor& visitor_;
  const bool reports_;
  const bool verifiesInside_;
  std::unique_ptr<Queue> queue_ = std::make_unique<Queue>();
  unsigned round_ = 1;
  Misses sought_;  // In this round.
  std::mutex missedMutex_;
  Misses missed_;
};

}  // namespace

void walkBelowRoot(Tree& tree, Visitor& visitor, Pass pass) {
  if (tree.root.isDirectory()) Walker(tree, visitor, pass).run();
}

}  // namespace walk
