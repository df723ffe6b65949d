// Serves IMAGE as MOUNTPOINT/disk, and delays each read and write. Under a loop device with direct I/O, it is
// a disk with a deep queue and a fixed latency, as a cloud's are.
//
// usage: slow-disk IMAGE MOUNTPOINT MICROSECONDS
//
// It returns once mounted, and serves until unmounted.
#define FUSE_USE_VERSION 312
#include <fcntl.h>
#include <fuse.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <string>
#include <string_view>
#include <thread>

namespace {

constexpr unsigned kQueueDepth = 256;

int image = -1;
std::chrono::microseconds latency;

int answerLate(ssize_t transferred) {
  const int answer = transferred < 0 ? -errno : static_cast<int>(transferred);
  std::this_thread::sleep_for(latency);
  return answer;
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
  // Such a disk has no volatile cache to flush.
  calls.fsync = [](const char*, int, fuse_file_info*) { return 0; };
  return calls;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) {
    std::fputs("usage: slow-disk IMAGE MOUNTPOINT MICROSECONDS\n", stderr);
    return 2;
  }
  image = open(argv[1], O_RDWR | O_CLOEXEC);
  if (image < 0) {
    std::perror(argv[1]);
    return 1;
  }
  latency = std::chrono::microseconds(std::stol(argv[3]));
  prctl(PR_SET_TIMERSLACK, 1);

  std::string threads = "-omax_threads=" + std::to_string(kQueueDepth);
  std::array arguments{argv[0], argv[2], threads.data()};
  const fuse_operations calls = operations();
  return fuse_main(static_cast<int>(arguments.size()), arguments.data(), &calls, nullptr);
}
