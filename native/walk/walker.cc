#include "walk/walker.h"

#include <dirent.h>

#include <algorithm>

#include "sys/error.h"

namespace walk {
namespace {

using Clock = std::chrono::steady_clock;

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
      : tree_(tree), visitor_(visitor), reports_(pass == Pass::kFirst), writes_(visitor.writes()) {}

  void run() {
    sys::Fd fd;
    sys::check("open", tree_.directories.openChild(tree_.rootFd, ".", fd));
    auto root = std::make_shared<Directory>(tree_.directories, nullptr, "", tree_.root.id, &tree_.excludes);
    tree_.directories.keep(*root, std::make_shared<const sys::Fd>(std::move(fd)));
    queue_.push(0, {std::move(root), nullptr});
    Pool(queue_, tree_.budget, tree_.pacing, tree_.stop, [this](unsigned lane) {
      work(lane);
    }).run(tree_.counters.threads);
  }

 private:
  void work(unsigned lane) {
    try {
      size_t batch = 1;
      size_t finished = 0;
      Yielding yielding(tree_.pacing, tree_.stop);
      while (const auto task = queue_.take(lane, batch, finished)) {
        finished = task->size();
        const auto start = Clock::now();
        perform(*task, lane);
        if (tree_.stop.requested()) queue_.abandon();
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
    if (error == 0 && writes_ && isDueForInsideTest(directory.depth())) {
      error = verifyInside(handle->get(), directory.depth(), tree_.root.id);
    }
    if (error != 0) return fail({task.directory, -1, "", 0, DT_DIR, lane}, "open", error);
    if (!task.listing) return list(task.directory, handle, lane);

    sys::forgetDirectory();
    size_t at = task.begin;
    for (; at < task.end && !tree_.stop.requested(); ++at) {
      const Listing::Name& name = task.listing->names[at];
      visit({task.directory, handle->get(), task.listing->textOf(name), name.ino, name.type, lane});
    }
    if (reports_) tree_.counters.scanned.add(lane, at - task.begin);
  }

  void list(const std::shared_ptr<Directory>& directory, const Handle& handle, unsigned lane) {
    auto listing = std::make_shared<Listing>();
    if (const int error = listing->read(*directory, handle)) {
      fail({directory, -1, "", 0, DT_DIR, lane}, "readdir", error);
    }
    // The rest goes below this run, so it is read only when this worker or an idle one has room for it.
    if (listing->hasMore) queue_.push(lane, {directory, nullptr});
    const size_t count = listing->names.size();
    if (count > 0) queue_.push(lane, {directory, std::move(listing), 0, count});
  }

  void visit(const Entry& entry) {
    if (entry.listedType == DT_DIR && descend(entry)) return;
    if (entry.listedType == DT_REG && visitor_.visitWithoutStat(entry)) return;
    sys::Stat stat;
    if (const int error = sys::stat(entry.target(), stat)) return fail(entry, "stat", error);
    if (!admits(entry, stat)) return;
    if (!stat.isDirectory()) return visitor_.visit(entry, stat);
    if (!descend(entry)) fail(entry, "open", ENOENT);
  }

  bool admits(const Entry& entry, const sys::Stat& stat) {
    if (stat.mountId != tree_.root.mountId) {
      passMount(entry);
      return false;
    }
    // Not the inode that was listed: it may have been put there while its directory was outside the tree.
    if (!writes_ || stat.id.ino == entry.listedIno) return true;
    const int error = verifyInside(entry.parentFd, entry.parent->depth(), tree_.root.id);
    if (error != 0) fail(entry, "stat", error);
    return error == 0;
  }

  // False if the name is not a directory.
  bool descend(const Entry& entry) {
    sys::Fd fd;
    int error = tree_.directories.openChild(entry.parentFd, entry.name, fd);
    if (error == EACCES && visitor_.visitLocked(entry)) {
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
    } else if (admits(entry, stat) && visitor_.enter(entry, fd.get(), stat)) {
      const Excludes* excludes = entry.parent->excludes();
      auto child = std::make_shared<Directory>(tree_.directories, entry.parent, entry.name, stat.id,
                                               excludes != nullptr ? excludes->below(entry.name) : nullptr);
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
    // A repeated pass that misses entries must not pass for complete.
    if (reports_ || (code != ENOENT && tree_.counters.failures.count() == 0)) tree_.fail(entry, op, code);
  }

  Tree& tree_;
  Visitor& visitor_;
  const bool reports_;
  const bool writes_;
  Queue queue_;
};

}  // namespace

void walkBelowRoot(Tree& tree, Visitor& visitor, Pass pass) {
  if (tree.root.isDirectory()) Walker(tree, visitor, pass).run();
}

}  // namespace walk
