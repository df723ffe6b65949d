// What could go wrong when a volume is prepared, among the entries that a sample meets.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "sys/inode.h"

namespace survey {

enum class Risk : uint8_t {
  kPrivateDirectory,
  kPrivateFile,
  kPrivateToRoot,
  kImmutable,
  kOutsideLink,
  kOutsideSymlink,
};

// Whom an entry is private to. keep-private spares a user's entries, but not root's, which the pod could not
// use.
enum class PrivateTo : uint8_t { kNobody, kUser, kRoot };

struct RiskList {
  uint64_t count = 0;
  std::vector<std::string> paths;  // The first few.
};

using Risks = std::array<RiskList, 6>;  // By Risk.

// A directory's `path` is relative to the root: empty for the root itself, and otherwise ending in a slash.
class RiskFinder {
 public:
  // `around` describes the nearest private directory above the entry. An entry that is private in the same
  // way is not reported again. meetDirectory returns the `around` of that directory's own entries.
  PrivateTo meetDirectory(const std::string& path, const sys::Stat& stat, PrivateTo around);
  void meetFile(int directory, const std::string& path, const char* name, const sys::Stat& stat,
                PrivateTo around);
  // Only a count of every name shows that a file has another outside the tree.
  Risks finish(bool hasMetAll);

 private:
  struct LinkedFile {
    std::string path;
    uint32_t namesLeft;
  };

  PrivateTo meetPrivate(const std::string& path, const sys::Stat& stat, PrivateTo around);
  void countName(const sys::Stat& stat, std::string path);
  void report(Risk risk, const std::string& path);

  Risks risks_;
  std::unordered_map<sys::InodeId, LinkedFile, sys::InodeIdHash> linked_;
};

}  // namespace survey
