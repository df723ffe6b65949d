// usage: core-tests EMPTY_DIRECTORY
#include <iostream>
#include <map>

#include "sys/mounts/mount_table.h"
#include "test/harness.h"

namespace test {
namespace {

auto& registry() {
  static std::map<std::string, void (*)(const fs::path&)> tests;
  return tests;
}

auto countDescriptors() {
  return std::distance(fs::directory_iterator("/proc/self/fd"), {});
}

}  // namespace

bool add(const char* name, void (*body)(const fs::path&)) noexcept {
  return registry().emplace(name, body).second;
}

}  // namespace test

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  umask(022);
  // The mount table keeps one descriptor for the life of the process.
  sys::MountTable::shared().update(sys::MountTable::Update::kReread);
  int failures = 0;
  for (const auto& [name, body] : test::registry()) {
    try {
      const auto home = std::filesystem::path(argv[1]) / name;
      std::filesystem::create_directory(home);
      const auto descriptors = test::countDescriptors();
      body(home);
      test::expect(test::countDescriptors() == descriptors);
      std::cout << "ok " << name << '\n';
    } catch (const std::exception& error) {
      std::cout << "not ok " << name << ": " << error.what() << '\n';
      ++failures;
    }
  }
  return failures == 0 ? 0 : 1;
}
