#pragma once

#include <atomic>
#include <functional>

#include "sys/stop.h"
#include "sys/thread.h"

namespace ops {

// Holds back a walk's first write until the caller has marked the root. A tree that needs no write
// never notifies it, and so is never marked.
class WriteGate {
 public:
  WriteGate(sys::Stop& stop, std::function<void()> notify) : stop_(stop), notify_(std::move(notify)) {}

  // False if the walk was stopped instead.
  bool pass() {
    if (open_) return true;
    if (!notified_.exchange(true)) notify_();
    const sys::Resting resting;
    stop_.waitFor([this] { return open_.load(); });
    return open_;
  }

  void open() {
    open_ = true;
    stop_.wake();
  }

 private:
  sys::Stop& stop_;
  std::function<void()> notify_;
  std::atomic<bool> notified_ = false;
  std::atomic<bool> open_ = false;
};

}  // namespace ops
