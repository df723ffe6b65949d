// The hard-link guard for storage that gives each name an inode number of its own, as libfuse does without
// `use_ino`. Names are taken to be one file's if all their other attributes agree, the ctime among them.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <mutex>

#include "walk/tree.h"

namespace ops {

class AliasGuard {
 public:
  using IsWrong = std::function<bool(const walk::Entry&, sys::Target pinned, const sys::Stat&)>;
  using Apply = std::function<void(const walk::Entry&, sys::Target pinned, const sys::Stat&)>;

  AliasGuard(walk::Tree& tree, IsWrong isWrong, Apply apply)
      : tree_(tree), isWrong_(std::move(isWrong)), apply_(std::move(apply)) {}

  // Where the listing and stat disagree on the number, it says nothing of which names are one file's.
  [[nodiscard]] bool covers(const walk::Entry& entry, const sys::Stat& stat) const {
    return tree_.storage.isRemote && entry.listedIno != stat.id.ino;
  }
  // Notes one name of a file that has several. Once it is the last, changes the file.
  void add(const walk::Entry& entry);
  // After the first pass: looks again for names that are missing, and fails the files that still lack one.
  void finish();

 private:
  using Likeness = std::array<uint64_t, 7>;
  using Places = std::map<std::string, walk::Place>;  // By path.
  using Use = std::function<void(const walk::Entry&, sys::Target pinned, const sys::Stat&)>;
  class Collector;

  // Calls `use` with the attributes that the server has now, unless the entry is gone or needs nothing.
  void ifWrong(const walk::Entry& entry, const Use& use);
  void ifWrong(const walk::Place& place, unsigned lane, const Use& use);
  // Returns all the names of the file once this is the last, and none before.
  Places gather(const walk::Entry& entry, const sys::Stat& stat);

  walk::Tree& tree_;
  IsWrong isWrong_;
  Apply apply_;
  std::mutex mutex_;
  std::map<Likeness, Places> incomplete_;
  Places waiting_;  // Names that count for no file any more, and that are still to be changed.
};

}  // namespace ops
