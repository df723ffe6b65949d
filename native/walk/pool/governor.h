// How many threads a walk should have. Cores decide the speed of cached storage, and calls in flight that of
// a server or a cold disk. What sleeping workers mean depends on why they sleep:
//
// - For a server or for reads of a disk. The pool then grows at once, until enough workers are awake to keep
//   the cores busy. Now and then it tries fewer, in case the storage is at its own limit.
// - For anything else, such as a full journal or each other's locks, where more workers do harm. That only
//   starts a trial of another width, and the wider one must prove clearly faster.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

namespace walk {

// What the pool did at one width.
struct Window {
  std::chrono::duration<double> length{};
  uint64_t finished = 0;   // Names.
  uint64_t bytesRead = 0;  // From block devices.
  unsigned samples = 0;    // Looks at a worker,
  unsigned blocked = 0;    // those that found it asleep in a system call,
  unsigned resting = 0;    // and those that found it without work, or held back by us.
};

class Governor {
 public:
  Governor(unsigned cores, bool isRemote);

  [[nodiscard]] unsigned width() const { return width_; }
  // `most` is as many threads as are of use or allowed just now. Returns whether the window is used up; if
  // not, it is too short to tell anything yet.
  bool judge(const Window& window, unsigned most);

 private:
  struct Baseline {
    unsigned width;
    double rate;
  };

  [[nodiscard]] bool isStarting(const Window& window) const;
  [[nodiscard]] bool waitsForStorage(const Window& window) const;
  [[nodiscard]] bool showsRate(const Window& window) const;
  [[nodiscard]] unsigned widthToFillCores(const Window& window, unsigned most) const;
  void judgeByRate(const Window& window, unsigned most);
  bool trialSucceeded(const Baseline& before, double rate);
  void tryUnlessResting(unsigned width, double rate);

  unsigned cores_;
  bool isRemote_;
  unsigned width_;
  unsigned mostWithoutTrial_;
  uint64_t finished_ = 0;
  std::optional<Baseline> baseline_;  // Set during a trial.
  bool widenNext_ = true;
  unsigned failedTrials_ = 0;
  unsigned windowsToRest_ = 0;
  unsigned windowsToStayWide_ = 0;
};

}  // namespace walk
