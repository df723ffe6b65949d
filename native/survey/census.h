// Counts the entries that a sample meets by their owner, group and mode. Those decide what a pod can use.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "sys/inode.h"

namespace survey {

struct EntryClass {
  uint32_t uid = 0;
  uint32_t gid = 0;
  uint32_t mode = 0;
  bool isDirectory = false;
  uint64_t count = 0;
  std::string example;  // The path of the first one that was met.
};

class Census {
 public:
  void meet(const sys::Stat& stat, const std::string& directory, const char* name) {
    // A symlink's owner and mode give no access.
    if (stat.isSymlink()) return;
    Key key{stat.uid, stat.gid, stat.mode & ACCESSPERMS, stat.isDirectory()};
    if (classes_.size() >= kMostClasses && !classes_.contains(key)) key = kClosedToAll;
    EntryClass& found = classes_[key];
    if (found.count++ > 0) return;
    std::tie(found.uid, found.gid, found.mode, found.isDirectory) = key;
    found.example = directory + name;
  }

  [[nodiscard]] std::vector<EntryClass> classes() const {
    std::vector<EntryClass> all;
    all.reserve(classes_.size());
    for (const auto& [key, each] : classes_) all.push_back(each);
    return all;
  }

 private:
  using Key = std::tuple<uint32_t, uint32_t, uint32_t, bool>;

  // This bounds a node's report. Further entries count as closed to every pod, which makes the advice
  // cautious.
  static constexpr size_t kMostClasses = 256;
  static constexpr Key kClosedToAll{UINT32_MAX, UINT32_MAX, 0, false};

  std::map<Key, EntryClass> classes_;
};

}  // namespace survey
