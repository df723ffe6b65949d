#pragma once

#include <cstdint>

namespace sys {

struct Project {
  uint32_t id = 0;
  bool inherits = false;
  bool operator==(const Project&) const = default;
};

// These take an open directory or regular file. Each returns 0 or errno.
int readProject(int fd, Project& out);
int setProject(int fd, Project project);

}  // namespace sys
