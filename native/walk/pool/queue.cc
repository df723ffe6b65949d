#include "walk/pool/queue.h"

#include <algorithm>

#include "sys/thread.h"

namespace walk {

void Queue::push(unsigned lane, Task task) {
  const std::lock_guard lock(mutex_);
  lanes_[lane].push_back(std::move(task));
  ++queued_;
  if (idle_ > 0) workArrived_.notify_one();
}

std::optional<Task> Queue::take(unsigned lane, size_t batch, size_t finished) {
  const sys::Resting resting;
  std::unique_lock lock(mutex_);
  finished_ += finished;
  if (finished > 0 && --busy_ == 0 && queued_ == 0) end();
  ++idle_;
  workArrived_.wait(lock, [&] { return ended_ || lane >= width_ || queued_ > 0; });
  --idle_;

  std::optional<Task> task;
  if (!ended_ && lane < width_) {
    if (lanes_[lane].empty()) steal(lane);
    task = cut(lanes_[lane], batch);
    ++busy_;
  }
  if (queued_ > 0 && idle_ > 0) workArrived_.notify_one();
  return task;
}

void Queue::steal(unsigned thief) {
  do {
    nextVictim_ = (nextVictim_ + 1) % lanes_.size();
  } while (lanes_[nextVictim_].empty());
  std::deque<Task>& victim = lanes_[nextVictim_];
  Task& oldest = victim.front();
  if (oldest.end - oldest.begin > 1) {
    const size_t middle = oldest.begin + (oldest.end - oldest.begin) / 2;
    lanes_[thief].push_back({oldest.directory, oldest.listing, middle, oldest.end});
    oldest.end = middle;
    ++queued_;
  } else {
    lanes_[thief].push_back(std::move(oldest));
    victim.pop_front();
  }
}

Task Queue::cut(std::deque<Task>& lane, size_t batch) {
  Task& newest = lane.back();
  if (newest.listing) {
    // Directories go one at a time, since each brings work of its own.
    const size_t end =
        std::max(newest.begin + 1, std::min(newest.begin + batch, newest.listing->firstDirectory));
    if (end < newest.end) return {newest.directory, newest.listing, std::exchange(newest.begin, end), end};
  }
  Task whole = std::move(newest);
  lane.pop_back();
  --queued_;
  return whole;
}

void Queue::setWidth(unsigned lanes) {
  const std::lock_guard lock(mutex_);
  if (lanes > lanes_.size()) lanes_.resize(lanes);
  if (std::exchange(width_, lanes) > lanes) workArrived_.notify_all();
}

void Queue::end() {
  ended_ = true;
  workArrived_.notify_all();
  hasEnded_.notify_all();
}

void Queue::abandon() {
  const std::lock_guard lock(mutex_);
  end();
}

bool Queue::awaitEnd(std::chrono::microseconds timeout) {
  std::unique_lock lock(mutex_);
  return hasEnded_.wait_for(lock, timeout, [&] { return ended_; });
}

bool Queue::wantsWorkers() {
  const std::lock_guard lock(mutex_);
  return !ended_ && queued_ > 0;
}

uint64_t Queue::takeFinished() {
  const std::lock_guard lock(mutex_);
  return std::exchange(finished_, 0);
}

}  // namespace walk
