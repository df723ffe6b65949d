#include <sys/resource.h>

#include <set>
#include <thread>

#include "test/harness.h"
#include "walk/walker.h"

namespace test {
namespace {

class Recorder : public walk::Visitor {
 public:
  void visit(const walk::Entry& entry, const sys::Stat& /*stat*/) override {
    onEntry(entry);
    const std::lock_guard lock(mutex_);
    paths.insert(entry.path());
  }
  bool enter(const walk::Entry& entry, int /*fd*/, const sys::Stat& stat) override {
    visit(entry, stat);
    return true;
  }
  [[nodiscard]] bool writes() const override { return true; }

  void walk(Job& job) {
    walk::Tree tree = job.tree();
    walk::walkBelowRoot(tree, *this);
  }

  std::function<void(const walk::Entry&)> onEntry = [](const walk::Entry&) {};
  std::multiset<std::string> paths;

 private:
  std::mutex mutex_;
};

class DescriptorLimit {
 public:
  explicit DescriptorLimit(rlim_t most) {
    getrlimit(RLIMIT_NOFILE, &before_);
    const rlimit lowered{most, before_.rlim_max};
    expect(setrlimit(RLIMIT_NOFILE, &lowered) == 0);
  }
  ~DescriptorLimit() { setrlimit(RLIMIT_NOFILE, &before_); }

 private:
  rlimit before_{};
};

std::multiset<std::string> pathsBelow(const fs::path& root) {
  std::multiset<std::string> paths;
  for (const auto& entry : fs::recursive_directory_iterator(root))
    paths.insert(entry.path().lexically_relative(root));
  return paths;
}

TEST(visitsEachNameOnce) {
  fill(home, 30, 30);
  fill(home / "wide", 1, 12000);
  fs::create_directory_symlink("..", home / "d0/up");
  const auto expected = pathsBelow(home);
  for (const unsigned threads : {0U, 1U, 7U, 64U}) {
    Job job(home, threads);
    Recorder recorder;
    recorder.walk(job);
    expect(recorder.paths == expected && job.counters.scanned.total() == expected.size());
  }
}

TEST(reopensDirectoriesUnderALowLimit) {
  fs::path path = home;
  for (int level = 0; level < 300; ++level, path /= "d1") fill(path, 3, 1);
  const auto expected = pathsBelow(home);
  const DescriptorLimit limit(96);
  Job job(home);
  Recorder recorder;
  recorder.walk(job);
  expect(recorder.paths == expected);
}

TEST(growsWhileWorkersWait) {
  fill(home, 1, 4000);
  Job job(home, 0);
  Recorder recorder;
  std::atomic<bool> grew = false;
  recorder.onEntry = [&](const walk::Entry&) {
    if (job.counters.threads >= 64) grew = true;
    if (!grew) std::this_thread::sleep_for(std::chrono::milliseconds(20));
  };
  recorder.walk(job);
  expect(grew && recorder.paths.size() == 4001);
}

TEST(sharesItsBudgetWithOtherWalks) {
  const uint64_t names = fill(home, 40, 20);
  std::atomic<int> complete = 0;
  std::vector<std::jthread> walks(12);
  for (auto& thread : walks) {
    thread = std::jthread([&] {
      Job job(home, 64);
      walk::Tree tree = job.tree();
      complete += ops::measure(tree).inodes == names + 1 ? 1 : 0;
    });
  }
  walks.clear();
  expect(complete == 12);
}

TEST(stopsAtAnyMoment) {
  const uint64_t names = fill(home, 50, 20);
  for (int moment = 0; moment < 600; moment += 23) {
    Job job(home);
    Recorder recorder;
    std::atomic<int> seen = 0;
    recorder.onEntry = [&](const walk::Entry&) {
      if (seen++ >= moment) job.stop.request();
    };
    recorder.walk(job);
    expect(recorder.paths.size() < names && job.counters.failures.count() == 0);
  }
}

TEST(leavesADirectoryThatWasMovedOut) {
  fill(home / "tree/moving", 3, 3);
  Job job(home / "tree", 1);
  Recorder recorder;
  recorder.onEntry = [&](const walk::Entry& entry) {
    if (entry.path() == "moving") fs::rename(home / "tree/moving", home / "outside");
  };
  recorder.walk(job);
  expect(recorder.paths.size() == 1 && job.counters.vanished > 0 && job.counters.failures.count() == 0);
}

TEST(followsDirectoriesThatAreRenamedWhileClosed) {
  fs::path path = home / "before";
  for (int level = 0; level < 150; ++level, path /= "d1") fill(path, 3, 1);
  const size_t names = pathsBelow(home).size();
  const DescriptorLimit limit(96);
  Job job(home, 1);
  Recorder recorder;
  recorder.onEntry = [&](const walk::Entry& entry) {
    std::error_code renamedAlready;
    if (entry.parent->depth() == 150) fs::rename(home / "before", home / "after", renamedAlready);
  };
  recorder.walk(job);
  expect(fs::exists(home / "after") && recorder.paths.size() == names && job.counters.vanished == 0);
}

TEST(findsDirectoriesThatChangePlaces) {
  fill(home / "a", 1, 3);
  fill(home / "b", 1, 7);
  Job job(home, 1);
  Recorder recorder;
  std::set<std::string> files;
  bool swapped = false;
  recorder.onEntry = [&](const walk::Entry& entry) {
    if (entry.parent->depth() == 2) files.insert(std::to_string(entry.listedIno));
    if (std::exchange(swapped, true)) return;
    expect(renameat2(AT_FDCWD, (home / "a").c_str(), AT_FDCWD, (home / "b").c_str(), RENAME_EXCHANGE) == 0);
  };
  recorder.walk(job);
  expect(files.size() == 10 && job.counters.failures.count() == 0);
}

TEST(endsWhenMemoryRunsOut) {
  fill(home, 10, 10);
  Job job(home);
  Recorder recorder;
  recorder.onEntry = [](const walk::Entry&) { throw std::bad_alloc(); };
  recorder.walk(job);
  expect(job.counters.fatal && job.counters.fatal->code == ENOMEM);
}

}  // namespace
}  // namespace test
