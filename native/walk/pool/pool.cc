#include "walk/pool/pool.h"

#include <algorithm>
#include <system_error>

#include "sys/error.h"
#include "sys/scan/memory_room.h"

namespace walk {
namespace {

constexpr unsigned kMostAutomaticThreads = 128;
// Past this, threads on local storage mostly contend for the journal, and the node has other work.
constexpr unsigned kMostCores = 16;
constexpr unsigned kYieldingThreads = 4;
constexpr unsigned kSamplesPerTick = 8;
constexpr std::chrono::microseconds kShortestTick(1000);
constexpr std::chrono::microseconds kLongestTick(16000);

}  // namespace

void Yielding::afterTask() {
  // Four threads then take a quarter of one core.
  constexpr int kRestPerCpuTime = 15;
  // A long task may rest on its way. Each worker has a thread of its own, which ends with its walk.
  thread_local std::optional<std::chrono::nanoseconds> cpuAtLastRest;
  sys::MemoryRoom::keepOthersFree();
  if (!pacing_.yields.load(std::memory_order_relaxed)) return;
  const auto used = sys::threadCpuTime();
  const auto before = std::exchange(cpuAtLastRest, used);
  if (before) {
    const sys::Resting resting;
    stop_.sleepUntil(std::chrono::steady_clock::now() + (used - *before) * kRestPerCpuTime);
  } else if (pacing_.priority == sys::IoPriority::kNormal) {
    sys::lowerPriority(sys::IoPriority::kLow);
  }
}

Pool::Pool(Queue& queue, Budget& budget, const Pacing& pacing, bool isRemote, sys::Stop& stop, Work work)
    : queue_(queue),
      budget_(budget),
      pacing_(pacing),
      stop_(stop),
      work_(std::move(work)),
      governor_(std::min(sys::usableCores(), kMostCores), isRemote) {
  if (pacing.callsPerSecond != 0) throttle_.emplace(pacing.callsPerSecond, stop);
}

Pool::~Pool() {
  queue_.abandon();
  for (Worker& worker : workers_) {
    if (worker.thread.joinable()) worker.thread.join();
  }
}

bool Pool::start(unsigned lane) {
  if (lane == workers_.size()) workers_.emplace_back();
  Worker& worker = workers_[lane];
  if (worker.thread.joinable()) worker.thread.join();
  worker.id = 0;
  worker.running = true;
  try {
    worker.thread = std::thread([this, &worker, lane] {
      {
        const sys::WorkerScope scope(pacing_.priority, throttle_ ? &*throttle_ : nullptr, worker.resting);
        worker.id = gettid();
        work_(lane);
      }
      worker.running = false;
    });
  } catch (const std::system_error&) {
    worker.running = false;
    return false;
  }
  return true;
}

unsigned Pool::staff(unsigned width) {
  queue_.setWidth(width);
  const bool wanted = queue_.wantsWorkers();
  for (unsigned lane = 0; wanted && lane < width; ++lane) {
    if ((lane == workers_.size() || !workers_[lane].running) && !start(lane)) break;
  }
  return std::count_if(workers_.begin(), workers_.end(), [](const Worker& w) { return w.running.load(); });
}

void Pool::observe(bool isSettled) {
  const auto now = std::chrono::steady_clock::now();
  window_.length += now - std::exchange(lastObserved_, now);
  window_.finished += queue_.takeFinished();
  const uint64_t blocksRead = sys::blocksRead();
  window_.bytesRead += (blocksRead - std::exchange(blocksRead_, blocksRead)) * S_BLKSIZE;
  const size_t lanes = std::min<size_t>(governor_.width(), workers_.size());
  for (size_t left = std::min<size_t>(lanes, kSamplesPerTick); left > 0; --left) {
    const Worker& worker = workers_[nextSampled_++ % lanes];
    if (!worker.running || worker.id == 0) continue;
    ++window_.samples;
    if (worker.resting) {
      ++window_.resting;
    } else if (sys::isBlocked(worker.id).value_or(false)) {
      ++window_.blocked;
    }
  }
  const unsigned most = queue_.wantsWorkers() ? std::min(kMostAutomaticThreads, budget_.threads()) : 0;
  if (!isSettled || governor_.judge(window_, most)) window_ = {};
}

void Pool::run(std::atomic<unsigned>& threadCount) {
  const bool automatic = pacing_.threads == 0;
  const auto wantedWidth = [&] {
    if (pacing_.yields)
      return std::min({kYieldingThreads, automatic ? kYieldingThreads : pacing_.threads, budget_.threads()});
    return std::min(automatic ? governor_.width() : pacing_.threads, budget_.threads());
  };
  unsigned width = wantedWidth();
  lastObserved_ = std::chrono::steady_clock::now();
  // A small tree is done before the first tick, and so never pays for a full pool.
  threadCount = staff(std::min(width, 2U));
  if (threadCount == 0 && queue_.wantsWorkers() && !stop_.requested()) throw sys::Error("thread", EAGAIN);

  for (auto tick = kShortestTick; !queue_.awaitEnd(tick) && !stop_.requested();) {
    // What dismissed workers still finish would flatter the narrower pool.
    if (automatic) observe(threadCount <= width);
    const unsigned before = std::exchange(width, wantedWidth());
    tick = width != before ? kShortestTick : std::min(tick * 9 / 8, kLongestTick);
    threadCount = staff(width);
  }
  if (stop_.requested()) budget_.leave();
}

}  // namespace walk
