#include "walk/governor.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "test/harness.h"

namespace test {
namespace {

constexpr unsigned kCores = 2;

struct Storage {
  double namesPerSecond;
  double blocked;
  bool readsDisk = false;
};

// Drives a governor through simulated time, a millisecond a step.
class Simulation {
 public:
  // Returns the milliseconds spent at each width.
  std::map<unsigned, unsigned> run(unsigned milliseconds, Storage (*at)(unsigned width),
                                   unsigned most = 128) {
    std::map<unsigned, unsigned> spent;
    while (milliseconds-- > 0) {
      const Storage storage = at(governor_.width());
      ++spent[governor_.width()];
      names_ += storage.namesPerSecond / 1000;
      window_.length += std::chrono::milliseconds(1);
      window_.finished = static_cast<uint64_t>(names_);
      window_.readDisk = storage.readsDisk;
      window_.samples += 10;
      window_.blocked += std::lround(storage.blocked * 10);
      if (!governor_.canJudge(window_)) continue;
      governor_.judge(std::exchange(window_, {}), most);
      names_ -= std::floor(names_);
    }
    return spent;
  }

 private:
  walk::Governor governor_{kCores};
  walk::Window window_;
  double names_ = 0;
};

Storage local(unsigned /*width*/) {
  return {150000, 0};
}

Storage remote(unsigned width) {
  return {width * 300.0, 1};
}

Storage stalled(unsigned /*width*/) {
  return {0, 1};
}

TEST(staysAtTheCoresOnLocalStorage) {
  expect(Simulation().run(5000, local) == std::map<unsigned, unsigned>{{kCores, 5000}});
}

TEST(isSoonAtFullWidthOnRemoteStorage) {
  expect(Simulation().run(100, remote)[128] > 90);
  expect(Simulation().run(60000, remote)[128] > 59000);
  expect(Simulation().run(5000, remote, 20).rbegin()->first == 20);
}

TEST(followsStorageThatChanges) {
  Simulation simulation;
  simulation.run(1000, local);
  expect(simulation.run(1000, remote)[128] > 900);
  expect(simulation.run(1000, local)[kCores] > 950);
}

TEST(doesNotCrowdAFullJournal) {
  Simulation simulation;
  simulation.run(1000, local);
  expect(simulation.run(400, stalled).rbegin()->first <= 4 * kCores);
}

TEST(getsPastEntriesThatHang) {
  Simulation simulation;
  simulation.run(1000, local);
  expect(simulation.run(2000, stalled).contains(128));
}

TEST(leavesAConvoyOnOneLock) {
  const auto convoy = [](unsigned width) { return Storage{100000, 1 - 1.0 / width}; };
  Simulation simulation;
  simulation.run(100, remote);
  expect(simulation.run(10000, convoy)[kCores] > 9500);
}

TEST(keepsCoresBusyDuringShortReads) {
  const auto cold = [](unsigned /*width*/) { return Storage{80000, 0.3, true}; };
  Simulation simulation;
  expect(simulation.run(5000, cold)[2 * kCores] > 4500);
  expect(simulation.run(5000, local)[kCores] > 4900);
}

TEST(stopsWhereTheServerDoes) {
  const auto limited = [](unsigned width) { return remote(std::min(width, 32U)); };
  expect(Simulation().run(60000, limited)[32] > 57000);
}

}  // namespace
}  // namespace test
