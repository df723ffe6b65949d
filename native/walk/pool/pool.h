// The threads of one walk, as many as the governor says. It is told the workers' run state, rather than their
// CPU time, because one that queues for a core on a busy node must not look like one that waits for a disk.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <thread>

#include "sys/thread.h"
#include "walk/pool/budget.h"
#include "walk/pool/governor.h"
#include "walk/pool/queue.h"

namespace walk {

struct Pacing {
  unsigned threads = 0;         // 0: automatic.
  uint64_t callsPerSecond = 0;  // 0: no limit.
  sys::IoPriority priority = sys::IoPriority::kNormal;
  // Set, at any moment, once nobody waits for the walk and the workload should have the storage.
  std::atomic<bool> yields = false;
};

// One worker's share of yielding. It rests in proportion to the CPU time that it used, which spares a local
// filesystem's journal and barely slows a walk that only waits for a server. Any worker also yields
// memory to the process's inode scans.
class Yielding {
 public:
  Yielding(const Pacing& pacing, sys::Stop& stop) : pacing_(pacing), stop_(stop) {}
  void afterTask();

 private:
  const Pacing& pacing_;
  sys::Stop& stop_;
};

class Pool {
 public:
  using Work = std::function<void(unsigned lane)>;

  Pool(Queue& queue, Budget& budget, const Pacing& pacing, bool isRemote, sys::Stop& stop, Work work);
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  // Returns once the queue has ended. Throws if not even one thread can be had.
  void run(std::atomic<unsigned>& threadCount);

 private:
  struct Worker {
    std::thread thread;
    std::atomic<pid_t> id = 0;
    std::atomic<bool> running = false;
    std::atomic<bool> resting = false;
  };

  bool start(unsigned lane);
  unsigned staff(unsigned width);
  void observe(bool isSettled);

  Queue& queue_;
  Budget& budget_;
  const Pacing& pacing_;
  sys::Stop& stop_;
  Work work_;
  std::optional<sys::Throttle> throttle_;
  std::deque<Worker> workers_;
  Governor governor_;
  Window window_;
  std::chrono::steady_clock::time_point lastObserved_;
  uint64_t blocksRead_ = sys::blocksRead();
  size_t nextSampled_ = 0;
};

}  // namespace walk
