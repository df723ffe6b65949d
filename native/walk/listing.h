#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "walk/directory.h"

namespace walk {

// A bounded run of one directory's names: other entries first, then directories, each by inode number,
// which is their order on disk.
struct Listing {
  struct Name {
    uint64_t ino;
    uint32_t offset;
    uint8_t type;  // DT_*
  };

  // Reads on from the directory's cursor. Returns 0 or errno; what was read before an error is kept.
  int read(Directory& directory, const Handle& handle);
  [[nodiscard]] const char* textOf(const Name& name) const { return &text[name.offset]; }

  std::vector<Name> names;
  std::string text;
  size_t firstDirectory = 0;
  bool hasMore = false;
};

}  // namespace walk
