#pragma once

#include <sys/types.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <optional>

#include "sys/stop.h"

namespace sys {

enum class IoPriority : uint8_t { kNormal, kLow, kIdle };

// Spaces the calls of all threads that share it evenly.
class Throttle {
 public:
  Throttle(uint64_t callsPerSecond, Stop& stop);
  void awaitTurn();

 private:
  std::chrono::nanoseconds interval_;
  Stop& stop_;
  std::mutex mutex_;
  std::chrono::steady_clock::time_point next_;
};

// Makes the calling thread a worker for this object's life: its priority, its throttle, and a working
// directory of its own, which stands in for the directory descriptor that xattr calls lack.
class WorkerScope {
 public:
  WorkerScope(IoPriority priority, Throttle* throttle, std::atomic<bool>& resting);
  WorkerScope(const WorkerScope&) = delete;
  WorkerScope& operator=(const WorkerScope&) = delete;
  ~WorkerScope();
};

// Marks a wait that is ours, not the storage's, so that it does not grow the pool.
class Resting {
 public:
  Resting();
  Resting(const Resting&) = delete;
  Resting& operator=(const Resting&) = delete;
  ~Resting();
};

// For calls that must follow each other at once. They do not wait for their turns, and the next call waits
// for those too.
class Burst {
 public:
  Burst();
  Burst(const Burst&) = delete;
  Burst& operator=(const Burst&) = delete;
  ~Burst();
};

// Of the calling thread. Failure is harmless: it then keeps the priority that it inherited.
void lowerPriority(IoPriority priority);
std::chrono::nanoseconds threadCpuTime();

bool isWorker();
// Moves this worker into the directory. False where it has no working directory of its own.
bool enterDirectory(int fd);
// Descriptor numbers are reused, so call this whenever the one last entered may have been closed.
void forgetDirectory();

void awaitTurn();

// Runs a system call under this thread's throttle, again after EINTR. Returns its result, or -errno.
template <typename Call>
long attempt(Call call) {
  constexpr int kMostInterruptions = 100;
  for (int interruptions = 0;; ++interruptions) {
    awaitTurn();
    const long result = call();
    if (result >= 0) return result;
    if (errno != EINTR || interruptions == kMostInterruptions) return -errno;
  }
}

// The same, for a call with no result. Returns 0 or errno.
template <typename Call>
int errorOf(Call call) {
  const long result = attempt(call);
  return result < 0 ? static_cast<int>(-result) : 0;
}

// Whether a thread of this process sleeps in the kernel, rather than running or queueing for a core.
std::optional<bool> isBlocked(pid_t thread);
// By the whole process, from block devices.
uint64_t blocksRead();
unsigned usableCores();
uint64_t descriptorLimit();

}  // namespace sys
