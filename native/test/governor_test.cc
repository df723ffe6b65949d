#include "walk/pool/governor.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <random>

#include "test/harness.h"

namespace test {
namespace {

constexpr unsigned kCores = 2;

// What a pool of some width would see.
struct Storage {
  double namesPerSecond;
  double blocked;
  double bytesPerSecond = 0;
  double resting = 0;
};

enum class Place : uint8_t { kLocal, kRemote };

// Drives a governor through simulated time, a millisecond a step. Like the pool, it looks at a few workers in
// each step, so the governor gets the noise of real samples.
class Simulation {
 public:
  explicit Simulation(Place place = Place::kLocal, unsigned seed = 1)
      : governor_(kCores, place == Place::kRemote), random_(seed) {}

  // Returns the milliseconds spent at each width.
  std::map<unsigned, unsigned> run(unsigned milliseconds, const std::function<Storage(unsigned width)>& at,
                                   unsigned most = 128) {
    std::map<unsigned, unsigned> spent;
    while (milliseconds-- > 0) {
      const Storage storage = at(governor_.width());
      ++spent[governor_.width()];
      names_ += storage.namesPerSecond / 1000;
      window_.length += std::chrono::milliseconds(1);
      window_.finished = static_cast<uint64_t>(names_);
      window_.bytesRead += static_cast<uint64_t>(storage.bytesPerSecond / 1000);
      for (unsigned looks = std::min(governor_.width(), 8U); looks > 0; --looks) look(storage);
      if (!governor_.judge(window_, most)) continue;
      window_ = {};
      names_ -= std::floor(names_);
    }
    return spent;
  }

  // The names done, as a share of what the best fixed width would do.
  double shareOfBest(unsigned milliseconds, const std::function<Storage(unsigned width)>& at) {
    double names = 0;
    for (const auto& [width, spent] : run(milliseconds, at)) names += at(width).namesPerSecond * spent;
    double best = 0;
    for (unsigned width = 1; width <= 128; ++width) best = std::max(best, at(width).namesPerSecond);
    return names / milliseconds / best;
  }

 private:
  void look(const Storage& storage) {
    const double draw = static_cast<double>(random_()) / std::mt19937::max();
    ++window_.samples;
    if (draw < storage.blocked) {
      ++window_.blocked;
    } else if (draw < storage.blocked + storage.resting) {
      ++window_.resting;
    }
  }

  walk::Governor governor_;
  std::mt19937 random_;
  walk::Window window_;
  double names_ = 0;
};

// Each worker reads for 1 ms, then computes for 0.15 ms on the 20 names that it got. This is the machine
// repairman model of queueing theory, solved by mean value analysis with the cores as one fast server.
Storage coldDisk(unsigned width) {
  constexpr double kReadSeconds = 0.001;
  constexpr double kComputeSeconds = 0.00015 / kCores;
  double reads = 0;
  double awake = 0;
  for (unsigned workers = 1; workers <= width; ++workers) {
    const double turn = kComputeSeconds * (1 + awake);
    reads = workers / (kReadSeconds + turn);
    awake = reads * turn;
  }
  return {20 * reads, 1 - awake / width, 16384 * reads};
}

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
  expect(Simulation(Place::kRemote).run(100, remote)[128] > 80);
  expect(Simulation(Place::kRemote).run(60000, remote)[128] > 58000);
  expect(Simulation(Place::kRemote).run(5000, remote, 20).rbegin()->first == 20);
}

TEST(widensForAServerAfterNamesThatWereCached) {
  const auto farAway = [](unsigned width) { return Storage{width / 0.080, 1}; };
  Simulation simulation(Place::kRemote);
  simulation.run(1000, local);
  expect(simulation.run(200, farAway)[128] > 150);
}

TEST(staysWideWhileOneWorkerLists) {
  const auto listing = [](unsigned width) { return Storage{0, 1.0 / width, 0, 1 - 1.0 / width}; };
  Simulation simulation(Place::kRemote);
  simulation.run(1000, remote);
  expect(simulation.run(10000, listing)[128] == 10000);
}

TEST(isNearItsBestOnAColdDiskWithinAFewHundredMilliseconds) {
  for (unsigned seed = 1; seed <= 20; ++seed) {
    expect(Simulation(Place::kLocal, seed).shareOfBest(300, coldDisk) > 0.9);
    expect(Simulation(Place::kLocal, seed).shareOfBest(5000, coldDisk) > 0.95);
  }
}

TEST(returnsToTheCoresOnceTheCacheIsWarm) {
  Simulation simulation;
  simulation.run(1000, coldDisk);
  expect(simulation.run(1000, local)[kCores] > 900);
}

TEST(takesNoStrayReadForAColdDisk) {
  const auto convoy = [](unsigned width) { return Storage{100000, 1 - 1.0 / width, 4096 * 10}; };
  expect(Simulation().run(10000, convoy)[kCores] > 9500);
}

TEST(followsStorageThatChanges) {
  Simulation simulation;
  simulation.run(1000, local);
  expect(simulation.run(1000, remote)[128] > 800);
  expect(simulation.run(1000, local)[kCores] > 900);
}

TEST(doesNotCrowdAFullJournal) {
  Simulation simulation;
  simulation.run(1000, local);
  expect(simulation.run(400, stalled).rbegin()->first <= 4 * kCores);
}

TEST(getsPastEntriesThatHang) {
  Simulation simulation;
  simulation.run(1000, local);
  expect(simulation.run(4000, stalled).contains(128));
}

TEST(leavesAConvoyOnOneLock) {
  const auto convoy = [](unsigned width) { return Storage{100000, 1 - 1.0 / width}; };
  Simulation simulation;
  simulation.run(100, remote);
  expect(simulation.run(10000, convoy)[kCores] > 9500);
}

TEST(keepsCoresBusyDuringShortReads) {
  const auto cold = [](unsigned /*width*/) { return Storage{80000, 0.3, 50e6}; };
  Simulation simulation;
  auto spent = simulation.run(5000, cold);
  expect(spent[kCores] < 100 && spent.rbegin()->first <= 16 * kCores);
  expect(simulation.run(5000, local)[kCores] > 4900);
}

TEST(stopsWhereTheServerDoes) {
  const auto limited = [](unsigned width) { return remote(std::min(width, 32U)); };
  expect(Simulation(Place::kRemote).run(60000, limited)[32] > 54000);
}

}  // namespace
}  // namespace test
