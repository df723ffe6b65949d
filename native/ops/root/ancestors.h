// The directories above a root in its filesystem, whose marks and locks bear on it.
#pragma once

#include <string>
#include <vector>

#include "sys/fd.h"
#include "sys/mounts/mount_table.h"

namespace ops {

struct Ancestor {
  // 1 for the parent.
  size_t levels;
  sys::Fd fd;
};

struct Ancestors {
  // The nearest first, as far as some mount shows them and the caller may read them.
  std::vector<Ancestor> list;
  // A path that the mount table gave has led elsewhere.
  bool wasMisled = false;
};

// `..` ends at the top of a bind mount, so the rest is reached through the mount that shows most.
Ancestors openAncestors(int fd, const sys::Surroundings& surroundings);

}  // namespace ops
