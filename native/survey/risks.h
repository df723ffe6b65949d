// What could go wrong when a volume is prepared, among the entries that a sample meets.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "sys/inode.h"

namespace survey {

enum class Risk : uint8_t { kPrivateDirectory, kImmutable, kOutsideLink, kOutsideSymlink };

struct RiskList {
  uint64_t count = 0;
  std::vector<std::string> paths;  // The first few.
};

using Risks = std::array<RiskList, 4>;  // By Risk.

// A directory's `path` is relative to the root: empty for the root itself, and otherwise ending in a slash.
class RiskFinder {
 public:
  // Returns whether it is private or inside a private directory. Only the outermost is reported.
  bool meetDirectory(const std::string& path, const sys::Stat& stat, bool isInsidePrivate);
  void meetFile(int directory, const std::string& path, const char* name, const sys::Stat& stat);
  // Only a count of every name shows that a file has another outside the tree.
  Risks finish(bool hasMetAll);

 private:
  struct LinkedFile {
    std::string path;
    uint32_t namesLeft;
  };

  void countName(const sys::Stat& stat, std::string path);
  void report(Risk risk, const std::string& path);

  Risks risks_;
  std::unordered_map<sys::InodeId, LinkedFile, sys::InodeIdHash> linked_;
};

}  // namespace survey
