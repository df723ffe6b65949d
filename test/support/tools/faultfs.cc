// A pass-through filesystem that delays each metadata call and fails chosen ones: a stand-in for NFS.
// It speaks the kernel's FUSE protocol itself, so it links statically and runs in any guest with /dev/fuse.
// It checks no permissions, and cannot rename or make links.
//
// usage: faultfs BACKING MOUNTPOINT [--delay-us N] [--cache-seconds N] [--no-xattrs] [--no-inodes]
// [--control]
//
// With --no-inodes each name is a node of its own and listings give no numbers, as in libfuse without
// use_ino.
//
// It returns once mounted, and serves until unmounted. With --control it stays in the foreground, obeys
// lines on standard input (see Weather::command), and detaches the mount when that input ends.
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include <filesystem>
#include <iostream>
#include <thread>

#include "faultfs-calls.h"

namespace {

constexpr int kThreads = 256;

[[noreturn]] void die(const char* what) {
  std::perror(what);
  _exit(1);
}

[[noreturn]] void serve(Filesystem& fs, int device) {
  std::vector<char> request(kMaxTransfer + 4096), reply(kMaxTransfer + 4096);
  for (;;) {
    if (read(device, request.data(), request.size()) < 0) {
      if (errno == EINTR || errno == ENOENT) continue;
      _exit(0);
    }
    const auto& in = *reinterpret_cast<const fuse_in_header*>(request.data());
    if (in.opcode == FUSE_FORGET || in.opcode == FUSE_BATCH_FORGET || in.opcode == FUSE_INTERRUPT) continue;
    long size = 0;
    try {
      size = Call(fs, request.data(), reply.data() + sizeof(fuse_out_header)).answer();
    } catch (int error) {
      size = -error;
    }
    const fuse_out_header out{uint32_t(sizeof out + std::max(size, 0L)), int32_t(std::min(size, 0L)),
                              in.unique};
    std::memcpy(reply.data(), &out, sizeof out);
    if (write(device, reply.data(), out.len) < 0 && errno != ENOENT && errno != ENODEV) die("reply");
  }
}

}  // namespace

int main(int argc, char** argv) {
  static Filesystem fs;
  bool controlled = false, understood = argc >= 3;
  for (int at = 3; at < argc; ++at) {
    const std::string flag = argv[at];
    if (flag == "--control") {
      controlled = true;
    } else if (flag == "--no-xattrs") {
      fs.hasXattrs = false;
    } else if (flag == "--no-inodes") {
      fs.hasInodes = false;
    } else if (flag == "--delay-us" && at + 1 < argc) {
      fs.weather.command(std::string("delay ") + argv[++at]);
    } else if (flag == "--cache-seconds" && at + 1 < argc) {
      fs.cacheSeconds = std::stoul(argv[++at]);
    } else {
      understood = false;
    }
  }
  if (!understood) {
    std::cerr << "usage: faultfs BACKING MOUNTPOINT [--delay-us N] [--cache-seconds N] [--no-xattrs] "
                 "[--no-inodes] [--control]\n";
    return 2;
  }

  const std::string target = std::filesystem::absolute(argv[2]), source = std::filesystem::absolute(argv[1]);
  const int device = open("/dev/fuse", O_RDWR);
  if (device < 0) die("/dev/fuse");
  if (chdir(source.c_str()) != 0) die(argv[1]);
  const std::string options =
      "fd=" + std::to_string(device) +
      ",rootmode=40000,user_id=0,group_id=0,allow_other,max_read=" + std::to_string(kMaxTransfer);
  if (mount(source.c_str(), target.c_str(), "fuse.faultfs", MS_NODEV, options.c_str()) != 0) die("mount");
  if (!controlled && daemon(1, 0) != 0) die("daemon");

  umask(0);
  prctl(PR_SET_TIMERSLACK, 1);
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  for (int started = 1; started < kThreads; ++started) std::thread(serve, std::ref(fs), device).detach();
  if (!controlled) serve(fs, device);

  for (std::string line; std::getline(std::cin, line);) std::cout << fs.weather.command(line) << std::endl;
  umount2(target.c_str(), MNT_DETACH);
  _exit(0);
}
