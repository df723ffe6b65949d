#pragma once

#include <cstddef>

namespace walk {

// One walk's equal share of the process's threads and descriptors. The share shrinks and grows as other
// walks start and end, and is never less than one thread, so no walk waits for another.
class Budget {
 public:
  static constexpr unsigned kProcessThreads = 256;

  Budget();
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();

  // Gives the share back early. A walk that was told to stop may stay in a call on a dead server for good.
  void leave();

  [[nodiscard]] unsigned threads() const;
  [[nodiscard]] size_t openDirectories() const;

 private:
  [[nodiscard]] size_t descriptors() const;

  size_t processDescriptors_;
  bool hasLeft_ = false;
};

}  // namespace walk
