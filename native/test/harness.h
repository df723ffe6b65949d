// The core's tests need no Node and no root, so that they can run under each sanitizer.
#pragma once

#include <fcntl.h>

#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>

#include "ops/check.h"
#include "ops/prepare.h"
#include "ops/usage.h"

namespace test {

namespace fs = std::filesystem;

// Each test gets an empty directory.
bool add(const char* name, void (*body)(const fs::path&)) noexcept;

#define TEST(name)                                    \
  void name(const fs::path& home);                    \
  const bool name##Added = test::add(#name, &(name)); \
  void name([[maybe_unused]] const fs::path& home)

inline void expect(bool holds, const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  if (!holds) throw std::runtime_error(file + (":" + std::to_string(line)));
}

inline void touch(const fs::path& path) {
  expect(std::ofstream(path).good());
}

// Returns the count of names made.
inline uint64_t fill(const fs::path& root, uint64_t directories, uint64_t filesEach) {
  for (uint64_t directory = 0; directory < directories; ++directory) {
    const fs::path path = root / ("d" + std::to_string(directory));
    fs::create_directories(path);
    for (uint64_t file = 0; file < filesEach; ++file) touch(path / ("f" + std::to_string(file)));
  }
  return directories * (1 + filesEach);
}

// One job, with a desired state that any user may ask for their own files.
struct Job {
  explicit Job(const fs::path& path, unsigned threads = 8)
      : root(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)) {
    pacing.threads = threads;
    desired.group = getuid() == 0 ? 2000 : getgid();
    desired.modes = ops::Modes::kKubelet;
  }

  [[nodiscard]] walk::Tree tree() { return {root.get(), excludes, pacing, stop, counters}; }

  Job& prepare() {
    walk::Tree walked = tree();
    ops::prepareBelowRoot(walked, desired, problems, gate);
    return *this;
  }

  uint64_t countDiffering() {
    walk::Tree walked = tree();
    ops::Differences differences;
    ops::check(walked, desired, false, problems, differences);
    return differences.count();
  }

  sys::Fd root;
  ops::DesiredState desired;
  walk::Excludes excludes;
  walk::Pacing pacing;
  sys::Stop stop;
  walk::Counters counters;
  ops::Problems problems;
  std::function<void()> onFirstWrite = [this] { gate.open(); };
  ops::WriteGate gate{stop, [this] { onFirstWrite(); }};
};

}  // namespace test
