#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

namespace sys {

// A request to end work, and waits that it interrupts.
class Stop {
 public:
  void request() {
    requested_ = true;
    wake();
  }
  [[nodiscard]] bool requested() const { return requested_.load(std::memory_order_relaxed); }

  // Makes each waiter test its condition again.
  void wake() {
    const std::lock_guard lock(mutex_);
    changed_.notify_all();
  }

  template <typename Condition>
  void waitFor(Condition condition) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return requested() || condition(); });
  }

  void sleepUntil(std::chrono::steady_clock::time_point end) {
    std::unique_lock lock(mutex_);
    changed_.wait_until(lock, end, [&] { return requested(); });
  }

 private:
  std::atomic<bool> requested_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace sys
