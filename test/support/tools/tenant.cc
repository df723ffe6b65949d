// A workload that keeps changing its volume while walks run. It ends when its standard input does.
// usage: tenant < SCRIPT, where each line is a step, and an empty line starts the endless loop over them:
//   exchange A B | rename A B | link A B | create A | unlink A | mkdir A | rmdir A | append A
// A first step `await A` holds the loop back until the ctime of A changes.
// It prints "ready" as the loop starts, and the count of steps that succeeded at its end.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <iostream>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

namespace {

struct Step {
  std::string verb, first, second;
};

bool writeTo(const char* path, int flags) {
  const int fd = open(path, O_WRONLY | O_NONBLOCK | flags, 0644);
  if (fd < 0) return false;
  const bool written = write(fd, "x", 1) == 1;
  return close(fd) == 0 && written;
}

std::pair<long, long> ctimeOf(const std::string& path) {
  struct stat st {};
  stat(path.c_str(), &st);
  return {st.st_ctim.tv_sec, st.st_ctim.tv_nsec};
}

bool take(const Step& step) {
  const char* first = step.first.c_str();
  const char* second = step.second.c_str();
  if (step.verb == "exchange") return renameat2(AT_FDCWD, first, AT_FDCWD, second, RENAME_EXCHANGE) == 0;
  if (step.verb == "rename") return rename(first, second) == 0;
  if (step.verb == "link") return link(first, second) == 0;
  if (step.verb == "create") return writeTo(first, O_CREAT);
  if (step.verb == "append") return writeTo(first, O_APPEND);
  if (step.verb == "unlink") return unlink(first) == 0;
  if (step.verb == "mkdir") return mkdir(first, 0755) == 0;
  if (step.verb == "rmdir") return rmdir(first) == 0;
  std::abort();
}

}  // namespace

int main() {
  std::vector<Step> steps;
  for (std::string line; std::getline(std::cin, line) && !line.empty();) {
    Step& step = steps.emplace_back();
    std::istringstream(line) >> step.verb >> step.first >> step.second;
  }
  std::atomic<bool> ended = false;
  const bool awaits = steps.at(0).verb == "await";
  const auto unchanged = ctimeOf(steps[0].first);
  std::cout << "ready" << std::endl;
  const std::jthread watcher([&] {
    while (std::cin.get() != EOF) {
    }
    ended = true;
  });
  while (awaits && !ended && ctimeOf(steps[0].first) == unchanged) usleep(50);
  if (awaits) steps.erase(steps.begin());
  long succeeded = 0;
  do {
    for (const Step& step : steps) succeeded += take(step);
  } while (!ended);
  std::cout << succeeded << std::endl;
}
