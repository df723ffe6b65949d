#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "walk/directory.h"

namespace walk {

// An entry that was listed, and then not found under its name. It may have been renamed or replaced.
struct Miss {
  Miss(std::string_view name, uint64_t listedIno, uint8_t listedType);

  uint64_t key;  // Its inode number, which a rename keeps; `nameHash` where the listing gives none.
  uint64_t nameHash;
  bool mayBeDirectory;
  uint8_t searches = 0;  // The listings that have failed to find it since.
};

// A run of one directory's names: other entries first, then directories, each by inode number, which is
// their order on disk. Both ways to read return 0 or errno, and keep what was read before an error.
struct Listing {
  struct Name {
    uint64_t ino;
    uint32_t offset;
    uint8_t type;  // DT_*
  };

  // Reads on from the directory's cursor.
  int read(Directory& directory, const Handle& handle);
  // Lists the directory again, keeping only the entries in `misses`, which it takes out of there. With
  // `wantsUnseen`, it also keeps the directories that no earlier listing had.
  int readMissed(Directory& directory, const Handle& handle, std::vector<Miss>& misses, bool wantsUnseen);
  [[nodiscard]] const char* textOf(const Name& name) const { return &text[name.offset]; }

  std::vector<Name> names;
  std::string text;
  size_t firstDirectory = 0;
  bool isRevisit = false;

 private:
  void add(const sys::Name& name);
  void sort();
};

}  // namespace walk
