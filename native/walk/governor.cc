#include "walk/governor.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace walk {
namespace {

// Steps are large, so that their effect stands out from noise and slow storage is soon at full width.
constexpr unsigned kStep = 4;
// The rate must grow as this power of the width: by 15% for a full step.
constexpr double kWorthwhileScaling = 0.1;
constexpr double kMostlyBlocked = 0.5;
constexpr double kSeldomBlocked = 0.2;
constexpr unsigned kMostRestDoublings = 6;
constexpr unsigned kRestAfterStart = 16;

}  // namespace

// Trials would hold up slow storage, and fast storage is past this point at once.
bool Governor::isStarting() const {
  constexpr uint64_t kNamesOnTrust = 256;
  return finished_ < kNamesOnTrust;
}

bool Governor::canJudge(const Window& window) const {
  constexpr unsigned kFewestSamples = 8;
  constexpr uint64_t kNamesPerWorker = 2;
  constexpr std::chrono::milliseconds kShortest(5);
  // Where nothing finishes at all, the workers may be stuck on a few entries that others could pass.
  constexpr std::chrono::milliseconds kLongest(500);
  if (window.samples < kFewestSamples) return false;
  return isStarting() ||
         window.length >= (window.finished >= kNamesPerWorker * width_ ? kShortest : kLongest);
}

bool Governor::trialSucceeded(const Baseline& before, double rate) {
  const bool widened = width_ > before.width;
  const bool succeeded = rate >= before.rate * std::pow(1.0 * width_ / before.width, kWorthwhileScaling);
  widenNext_ = widened == succeeded;
  failedTrials_ = succeeded ? 0 : std::min(failedTrials_ + 1, kMostRestDoublings);
  return succeeded;
}

void Governor::judge(const Window& window, unsigned most) {
  const double rate = static_cast<double>(window.finished) / window.length.count();
  const double blocked = 1.0 * window.blocked / window.samples;
  const unsigned wider = blocked >= kMostlyBlocked ? std::clamp(most, width_, width_ * kStep) : width_;
  // The reads of a cold cache leave cores idle, but by less than a trial can tell from noise.
  const bool wantsSpares = window.readDisk && (blocked >= kSeldomBlocked || width_ > cores_);
  const unsigned least = wantsSpares ? 2 * cores_ : cores_;
  const unsigned narrower = std::max(width_ / kStep, least);
  const auto before = std::exchange(baseline_, std::nullopt);
  finished_ += window.finished;

  if (isStarting()) {
    width_ = wider;
    windowsToRest_ = width_ > cores_ ? kRestAfterStart : 0;
  } else if (before && !trialSucceeded(*before, rate)) {
    width_ = before->width;
    windowsToRest_ = 1U << failedTrials_;
  } else if (blocked < kSeldomBlocked || width_ < least) {
    width_ = narrower;
  } else if (wider > width_ && (widenNext_ || narrower == width_)) {
    tryUnlessResting(wider, rate);
  } else if (narrower < width_) {
    tryUnlessResting(narrower, rate);
  }
}

void Governor::tryUnlessResting(unsigned width, double rate) {
  if (windowsToRest_ > 0) {
    --windowsToRest_;
  } else {
    baseline_ = {std::exchange(width_, width), rate};
  }
}

}  // namespace walk
