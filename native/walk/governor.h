// How many threads a walk should have. Cores decide the speed of local storage, and calls in flight that of
// remote storage. But workers also sleep on a full journal and on each other's locks, where more of them do
// harm. So sleeping workers only start a trial of another width, and the wider one must prove clearly faster.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

namespace walk {

// What the pool did at one width.
struct Window {
  std::chrono::duration<double> length{};
  uint64_t finished = 0;  // Names.
  unsigned samples = 0;   // Looks at a worker,
  unsigned blocked = 0;   // and those that found it asleep in the kernel.
  bool readDisk = false;
};

class Governor {
 public:
  explicit Governor(unsigned cores) : cores_(cores), width_(cores) {}

  [[nodiscard]] unsigned width() const { return width_; }
  [[nodiscard]] bool canJudge(const Window& window) const;
  // `most` is as many threads as are of use or allowed just now.
  void judge(const Window& window, unsigned most);

 private:
  struct Baseline {
    unsigned width;
    double rate;
  };

  [[nodiscard]] bool isStarting() const;
  bool trialSucceeded(const Baseline& before, double rate);
  void tryUnlessResting(unsigned width, double rate);

  unsigned cores_;
  unsigned width_;
  uint64_t finished_ = 0;
  std::optional<Baseline> baseline_;  // Set during a trial.
  bool widenNext_ = true;
  unsigned failedTrials_ = 0;
  unsigned windowsToRest_ = 0;
};

}  // namespace walk
