#include "walk/pool/governor.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <utility>

namespace walk {
namespace {

// Steps are large, so that their effect stands out from noise and slow storage is soon at full width.
constexpr unsigned kStep = 4;
// Workers wake at random, so a core seldom idles only if more than one is ready for it.
constexpr double kAwakePerCore = 2;
// A disk that needs more reads in flight than this has to prove it.
constexpr unsigned kMostReadersPerCore = 32;
// The rate must grow as this power of the width: by 15% for a full step.
constexpr double kWorthwhileScaling = 0.1;
constexpr double kMostlyBlocked = 0.5;
constexpr double kSeldomBlocked = 0.2;
constexpr unsigned kMostRestDoublings = 6;
constexpr unsigned kRestAfterStart = 16;
// On slow storage a trial of fewer workers loses most of a window, so it comes once in this many at most.
constexpr unsigned kWindowsToStayWide = 32;

}  // namespace

Governor::Governor(unsigned cores, bool isRemote)
    : cores_(cores),
      isRemote_(isRemote),
      width_(cores),
      mostWithoutTrial_(isRemote ? UINT_MAX : kMostReadersPerCore * cores) {}

// Trials would hold up slow storage whose reads go uncounted, and fast storage is past this point at once.
bool Governor::isStarting(const Window& window) const {
  constexpr uint64_t kNamesOnTrust = 256;
  return finished_ < kNamesOnTrust && !baseline_ && !waitsForStorage(window);
}

// A stray read does not explain why a whole pool sleeps.
bool Governor::waitsForStorage(const Window& window) const {
  constexpr uint64_t kLeastBytesPerWorker = 2048;
  return isRemote_ || window.bytesRead >= kLeastBytesPerWorker * width_;
}

bool Governor::showsRate(const Window& window) const {
  using std::chrono::milliseconds;
  constexpr uint64_t kNamesPerWorker = 2;
  constexpr milliseconds kShortest(5);
  // One read or one listing brings many names, so they finish in bursts.
  constexpr milliseconds kShortestOnSlowStorage(100);
  // Where nothing finishes at all, the workers may be stuck on a few entries that others could pass.
  constexpr milliseconds kLongest(500);
  if (window.finished < kNamesPerWorker * width_) return window.length >= kLongest;
  const bool isSlow = waitsForStorage(window) && window.blocked >= kSeldomBlocked * window.samples;
  return window.length >= (isSlow ? kShortestOnSlowStorage : kShortest);
}

// By Little's law, the number of workers that are awake grows in proportion to the width. One that rests
// counts as awake: more of those would be of no use.
unsigned Governor::widthToFillCores(const Window& window, unsigned most) const {
  // In a wide pool, it takes many looks to find the few that are awake.
  constexpr unsigned kEnoughSamples = 32;
  if (window.samples < std::min(2 * width_, kEnoughSamples)) return width_;
  const double blocked = 1.0 * window.blocked / window.samples;
  if (baseline_ || !waitsForStorage(window) || blocked < kSeldomBlocked) return width_;
  const double wanted = std::ceil(kAwakePerCore * cores_ / std::max(1 - blocked, 1.0 / UINT16_MAX));
  return std::max(width_, std::min({static_cast<unsigned>(wanted), width_ * kStep, most, mostWithoutTrial_}));
}

bool Governor::judge(const Window& window, unsigned most) {
  constexpr unsigned kFewestSamples = 8;
  if (window.samples < kFewestSamples) return false;
  if (const unsigned filling = widthToFillCores(window, most); filling > width_) {
    width_ = filling;
    windowsToStayWide_ = kWindowsToStayWide;
  } else if (isStarting(window) || showsRate(window)) {
    judgeByRate(window, most);
  } else {
    return false;
  }
  finished_ += window.finished;
  return true;
}

void Governor::judgeByRate(const Window& window, unsigned most) {
  const double rate = static_cast<double>(window.finished) / window.length.count();
  const bool isSlow = waitsForStorage(window);
  const bool isMostlyBlocked = window.blocked >= kMostlyBlocked * window.samples;
  // While one worker lists a large directory the others rest, but they are needed again in a moment.
  const bool isSeldomBlocked = window.blocked <= kSeldomBlocked * (window.samples - window.resting);
  const bool lacksWork = isSlow && 2 * window.resting > window.samples;
  const unsigned wider = isMostlyBlocked ? std::clamp(most, width_, width_ * kStep) : width_;
  // The reads of a cold cache leave cores idle, but by less than a trial can tell from noise.
  const unsigned least = isSlow && !isRemote_ && width_ > cores_ ? std::min(width_, 2 * cores_) : cores_;
  const unsigned narrower = std::max(width_ / kStep, least);
  const bool isOnTrust = isStarting(window);
  const auto before = std::exchange(baseline_, std::nullopt);
  windowsToStayWide_ = isSlow ? std::max(windowsToStayWide_, 1U) - 1 : 0;

  if (isOnTrust) {
    width_ = wider;
    windowsToRest_ = width_ > cores_ ? kRestAfterStart : 0;
  } else if (before && lacksWork) {
    width_ = before->width;
  } else if (before && !trialSucceeded(*before, rate)) {
    if (isSlow && width_ > before->width) mostWithoutTrial_ = before->width;
    width_ = before->width;
    windowsToRest_ = 1U << failedTrials_;
    windowsToStayWide_ = kWindowsToStayWide;
  } else if (isSeldomBlocked) {
    width_ = narrower;
  } else if (!lacksWork) {
    // What a trial has shown stands until another trial shows otherwise.
    if (before && isSlow) mostWithoutTrial_ = width_;
    if (wider > width_ && (widenNext_ || narrower == width_)) {
      tryUnlessResting(wider, rate);
    } else if (narrower < width_ && windowsToStayWide_ == 0) {
      tryUnlessResting(narrower, rate);
    }
  }
}

bool Governor::trialSucceeded(const Baseline& before, double rate) {
  const bool widened = width_ > before.width;
  const bool succeeded = rate >= before.rate * std::pow(1.0 * width_ / before.width, kWorthwhileScaling);
  widenNext_ = widened == succeeded;
  failedTrials_ = succeeded ? 0 : std::min(failedTrials_ + 1, kMostRestDoublings);
  return succeeded;
}

void Governor::tryUnlessResting(unsigned width, double rate) {
  if (windowsToRest_ > 0) {
    --windowsToRest_;
  } else {
    baseline_ = {std::exchange(width_, width), rate};
  }
}

}  // namespace walk
