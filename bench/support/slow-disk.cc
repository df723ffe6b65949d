// Serves IMAGE as MOUNTPOINT/disk, and delays each read and write. Under a loop device with direct I/O, it is
// a disk with a deep queue, a fixed latency and caps on operations and throughput, as a cloud's are.
//
// usage: slow-disk IMAGE MOUNTPOINT
//        setfattr -n user.speed -v "MICROSECONDS IOPS MEGABYTES_PER_SECOND" MOUNTPOINT/disk
//
// It returns once mounted, and serves until unmounted. A cap of 0 is none, and at first all three are 0.
#define FUSE_USE_VERSION 312
#include <fcntl.h>
#include <fuse.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <mutex>
#include <sstream>
#include <string>
#include <string_view>
#include <thread>

namespace {

constexpr unsigned kQueueDepth = 256;

// Each started piece of this size counts as one operation, as on Amazon's EBS.
constexpr size_t kOperationBytes = 256 << 10;

using Clock = std::chrono::steady_clock;

// Serves requests in their order of arrival, with no credit for idle time.
class Cap {
 public:
  void set(double unitsPerSecond) {
    const std::lock_guard lock(mutex_);
    secondsPerUnit_ = unitsPerSecond > 0 ? 1 / unitsPerSecond : 0;
    freeAt_ = {};
  }

  // Returns when the request may start.
  Clock::time_point admit(size_t units) {
    const std::lock_guard lock(mutex_);
    const std::chrono::duration<double> length(static_cast<double>(units) * secondsPerUnit_);
    const Clock::time_point start = std::max(Clock::now(), freeAt_);
    freeAt_ = start + std::chrono::duration_cast<Clock::duration>(length);
    return start;
  }

 private:
  double secondsPerUnit_ = 0;
  std::mutex mutex_;
  Clock::time_point freeAt_;
};

int image = -1;
std::atomic<std::chrono::microseconds> latency;
Cap operationCap;
Cap byteCap;

int answerLate(ssize_t transferred) {
  const int answer = transferred < 0 ? -errno : static_cast<int>(transferred);
  const size_t bytes = std::max(answer, 0);
  const size_t pieces = (bytes + kOperationBytes - 1) / kOperationBytes;
  std::this_thread::sleep_until(std::max(operationCap.admit(pieces), byteCap.admit(bytes)) + latency.load());
  return answer;
}

int setSpeed(const std::string& words) {
  long microseconds = 0;
  double iops = 0;
  double megabytesPerSecond = 0;
  if (!(std::istringstream(words) >> microseconds >> iops >> megabytesPerSecond)) return -EINVAL;
  latency = std::chrono::microseconds(microseconds);
  operationCap.set(iops);
  byteCap.set(megabytesPerSecond * std::mega::num);
  return 0;
}

fuse_operations operations() {
  fuse_operations calls{};
  calls.init = [](fuse_conn_info* connection, fuse_config* config) -> void* {
    connection->max_background = kQueueDepth;
    connection->congestion_threshold = kQueueDepth;
    config->attr_timeout = 3600;
    return nullptr;
  };
  calls.getattr = [](const char* path, struct stat* facts, fuse_file_info*) {
    if (fstat(image, facts) != 0) return -errno;
    if (std::string_view(path) == "/") facts->st_mode = S_IFDIR | 0700;
    return 0;
  };
  calls.read = [](const char*, char* bytes, size_t size, off_t at, fuse_file_info*) {
    return answerLate(pread(image, bytes, size, at));
  };
  calls.write = [](const char*, const char* bytes, size_t size, off_t at, fuse_file_info*) {
    return answerLate(pwrite(image, bytes, size, at));
  };
  calls.setxattr = [](const char*, const char*, const char* value, size_t size, int) {
    return setSpeed({value, size});
  };
  // Such a disk has no volatile cache to flush.
  calls.fsync = [](const char*, int, fuse_file_info*) { return 0; };
  return calls;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::fputs("usage: slow-disk IMAGE MOUNTPOINT\n", stderr);
    return 2;
  }
  image = open(argv[1], O_RDWR | O_CLOEXEC);
  if (image < 0) {
    std::perror(argv[1]);
    return 1;
  }
  prctl(PR_SET_TIMERSLACK, 1);

  std::string threads = "-omax_threads=" + std::to_string(kQueueDepth);
  std::array arguments{argv[0], argv[2], threads.data()};
  const fuse_operations calls = operations();
  return fuse_main(static_cast<int>(arguments.size()), arguments.data(), &calls, nullptr);
}
