// Times a stat of entries that were just read: one that must ask the server, if there is one, and one that
// the kernel answers from its cache. The first gives a round trip, and the second the processor's speed.
#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

#include "sys/inode.h"

namespace survey {

using Clock = std::chrono::steady_clock;

inline double secondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

class StatTimer {
 public:
  explicit StatTimer(double budgetSeconds) : secondsLeft_(budgetSeconds) {}

  void time(int directory, const char* name) {
    if (fresh_.size() == kMostTimings || secondsLeft_ < 0) return;
    fresh_.push_back(timeOne(directory, name, sys::Freshness::kFromServer));
    cached_.push_back(timeOne(directory, name, sys::Freshness::kCached));
    secondsLeft_ -= fresh_.back() + cached_.back();
  }

  [[nodiscard]] double freshSeconds() const { return medianOf(fresh_); }
  [[nodiscard]] double cachedSeconds() const { return medianOf(cached_); }

 private:
  static constexpr size_t kMostTimings = 2000;

  static double timeOne(int directory, const char* name, sys::Freshness freshness) {
    sys::Stat ignored;
    const Clock::time_point start = Clock::now();
    sys::stat(sys::Target::named(directory, name), ignored, freshness);
    return secondsSince(start);
  }

  static double medianOf(std::vector<double> values) {
    std::sort(values.begin(), values.end());
    return values.empty() ? 0 : values[values.size() / 2];
  }

  double secondsLeft_;
  std::vector<double> fresh_;
  std::vector<double> cached_;
};

}  // namespace survey
