#include "sys/thread.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <string>
#include <string_view>
#include <tuple>

#include "sys/fd.h"

namespace sys {
namespace {

struct ThreadState {
  Throttle* throttle = nullptr;
  std::atomic<bool>* resting = nullptr;
  bool ownsWorkingDirectory = false;
  bool isInBurst = false;
  int entered = -1;
};
thread_local ThreadState current;

}  // namespace

void lowerPriority(IoPriority priority) {
  constexpr int kThisThread = 1;
  constexpr int kLowestBestEffort = (2 << 13) | 7;
  constexpr int kIdleClass = 3 << 13;
  const bool idle = priority == IoPriority::kIdle;
  syscall(SYS_ioprio_set, kThisThread, 0, idle ? kIdleClass : kLowestBestEffort);
  setpriority(PRIO_PROCESS, gettid(), idle ? 19 : 10);
}

std::chrono::nanoseconds threadCpuTime() {
  timespec used{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
  return std::chrono::seconds(used.tv_sec) + std::chrono::nanoseconds(used.tv_nsec);
}

Throttle::Throttle(uint64_t callsPerSecond, Stop& stop)
    : interval_(std::nano::den / callsPerSecond), stop_(stop), next_(std::chrono::steady_clock::now()) {}

void Throttle::awaitTurn() {
  // A little credit makes up for sleeps that overrun.
  constexpr std::chrono::milliseconds kCredit(5);
  const auto now = std::chrono::steady_clock::now();
  std::unique_lock lock(mutex_);
  const auto turn = next_ = std::max(next_, now - kCredit) + interval_;
  lock.unlock();
  if (turn <= now || current.isInBurst) return;
  const Resting resting;
  stop_.sleepUntil(turn);
}

WorkerScope::WorkerScope(IoPriority priority, Throttle* throttle, std::atomic<bool>& resting) {
  // Signals belong to the main thread; here they would only interrupt calls on network filesystems.
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  pthread_setname_np(pthread_self(), "volready-walk");
  if (priority != IoPriority::kNormal) lowerPriority(priority);
  current = {.throttle = throttle, .resting = &resting, .ownsWorkingDirectory = unshare(CLONE_FS) == 0};
}

WorkerScope::~WorkerScope() {
  // A joined thread can keep its directory a moment longer, and that would make an unmount fail.
  if (current.ownsWorkingDirectory) std::ignore = chdir("/");
  current = {};
}

Resting::Resting() {
  if (current.resting != nullptr) *current.resting = true;
}

Resting::~Resting() {
  if (current.resting != nullptr) *current.resting = false;
}

Burst::Burst() {
  current.isInBurst = true;
}

Burst::~Burst() {
  current.isInBurst = false;
}

bool isWorker() {
  return current.resting != nullptr;
}

bool enterDirectory(int fd) {
  if (current.entered == fd) return true;
  if (!current.ownsWorkingDirectory || fchdir(fd) != 0) return false;
  current.entered = fd;
  return true;
}

void forgetDirectory() {
  current.entered = -1;
}

void awaitTurn() {
  if (current.throttle != nullptr) current.throttle->awaitTurn();
}

std::optional<bool> isBlocked(pid_t thread) {
  const std::string path = "/proc/self/task/" + std::to_string(thread) + "/stat";
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 64> start{};
  if (!file || read(file.get(), start.data(), start.size() - 1) <= 0) return std::nullopt;
  const std::string_view line(start.data());
  const size_t nameEnd = line.rfind(") ");
  if (nameEnd == std::string_view::npos) return std::nullopt;
  return start.at(nameEnd + 2) != 'R';
}

uint64_t blocksRead() {
  rusage used{};
  getrusage(RUSAGE_SELF, &used);
  return used.ru_inblock;
}

unsigned usableCores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) return std::max(1L, sysconf(_SC_NPROCESSORS_ONLN));
  return CPU_COUNT(&cores);
}

uint64_t descriptorLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

}  // namespace sys
