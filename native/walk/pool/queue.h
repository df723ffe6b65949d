// Each worker goes depth first through a lane of its own, which bounds memory. One that runs dry steals
// half of another's oldest task: that spreads workers over distant directories, where they share no
// kernel locks, and still divides one huge directory among all of them.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "walk/listing.h"

namespace walk {

struct Task {
  std::shared_ptr<Directory> directory;
  std::shared_ptr<const Listing> listing;  // Null: read more of the directory.
  size_t begin = 0;
  size_t end = 0;
  bool looksForMissed = false;  // With no listing: read the directory again.

  [[nodiscard]] size_t size() const { return listing ? end - begin : 1; }
};

class Queue {
 public:
  void push(unsigned lane, Task task);
  // Waits for at most `batch` names. Nothing means that this worker should end.
  // `finished` is the size of the task that the caller took before, or 0 if there was none.
  std::optional<Task> take(unsigned lane, size_t batch, size_t finished);

  // Workers in later lanes end, and others steal what they leave.
  void setWidth(unsigned lanes);
  void abandon();
  // True once all work is done or abandoned.
  bool awaitEnd(std::chrono::microseconds timeout);
  bool wantsWorkers();
  // The sizes of the tasks finished since the last call.
  uint64_t takeFinished();

 private:
  void steal(unsigned thief);
  Task cut(std::deque<Task>& lane, size_t batch);
  void end();

  std::mutex mutex_;
  std::condition_variable workArrived_;
  std::condition_variable hasEnded_;
  std::deque<std::deque<Task>> lanes_{1};
  size_t queued_ = 0;
  uint64_t finished_ = 0;
  size_t nextVictim_ = 0;
  unsigned busy_ = 0;
  unsigned idle_ = 0;
  unsigned width_ = 1;
  bool ended_ = false;
};

}  // namespace walk
