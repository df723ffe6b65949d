#include "walk/listing.h"

#include <dirent.h>

#include <algorithm>
#include <string_view>

#include "sys/open.h"

namespace walk {
namespace {

// libfuse lists FUSE_UNKNOWN_INO unless the filesystem asks for `use_ino`.
bool isKnown(uint64_t ino) {
  return ino != 0 && ino != UINT32_MAX;
}

bool mayBeDirectory(uint8_t type) {
  return type == DT_DIR || type == DT_UNKNOWN;
}

// Files are left out where a rename can be followed by number, so a huge directory costs no memory.
bool isRemembered(const sys::Name& name) {
  return mayBeDirectory(name.type) || !isKnown(name.ino);
}

uint64_t hashOf(std::string_view name) {
  return std::hash<std::string_view>()(name);
}

uint64_t keyOf(std::string_view name, uint64_t ino) {
  return isKnown(ino) ? ino : hashOf(name);
}

bool isExcluded(const Directory& directory, const sys::Name& name) {
  return directory.excludes() != nullptr && directory.excludes()->covers(name.text);
}

bool holds(const std::vector<uint64_t>& sorted, uint64_t key) {
  return std::binary_search(sorted.begin(), sorted.end(), key);
}

}  // namespace

Miss::Miss(std::string_view name, uint64_t listedIno, uint8_t listedType)
    : key(keyOf(name, listedIno)), nameHash(hashOf(name)), mayBeDirectory(walk::mayBeDirectory(listedType)) {}

void Listing::add(const sys::Name& name) {
  names.push_back({name.ino, static_cast<uint32_t>(text.size()), name.type});
  text.append(name.text).push_back('\0');
}

void Listing::sort() {
  const auto isDirectory = [](const Name& name) { return name.type == DT_DIR; };
  std::sort(names.begin(), names.end(), [&](const Name& a, const Name& b) {
    return std::pair(isDirectory(a), a.ino) < std::pair(isDirectory(b), b.ino);
  });
  firstDirectory = std::find_if(names.begin(), names.end(), isDirectory) - names.begin();
}

int Listing::read(Directory& directory, const Handle& handle) {
  Directory::Cursor& cursor = directory.cursor;
  const bool reopened = cursor.reader.position() != 0 && cursor.through.lock() != handle;
  cursor.through = handle;
  if (const int error = reopened ? sys::seekDirectory(handle->get(), cursor.reader.position()) : 0) {
    return error;
  }
  const int error = cursor.reader.readRun(handle->get(), [&](const sys::Name& name) {
    if (isExcluded(directory, name)) return;
    if (isRemembered(name)) cursor.seen.push_back(keyOf(name.text, name.ino));
    add(name);
  });
  sort();
  return error;
}

int Listing::readMissed(Directory& directory, const Handle& handle, std::vector<Miss>& misses,
                        bool wantsUnseen) {
  // On a server, a file that took over the name may have got half of what was meant for the old one.
  const bool byName = directory.isRemote();
  std::vector<uint64_t> wanted;
  for (const Miss& miss : misses) {
    wanted.push_back(miss.key);
    if (byName) wanted.push_back(miss.nameHash);
    if (miss.mayBeDirectory && miss.key == miss.nameHash) wantsUnseen = true;
  }
  std::vector<uint64_t>& seen = directory.cursor.seen;
  std::sort(wanted.begin(), wanted.end());
  std::sort(seen.begin(), seen.end());

  std::vector<uint64_t> found;
  std::vector<uint64_t> unseen;
  isRevisit = true;
  const int error = directory.cursor.reader.readAfresh(handle->get(), [&](const sys::Name& name) {
    if (isExcluded(directory, name)) return;
    const uint64_t key = keyOf(name.text, name.ino);
    const bool isUnseen = wantsUnseen && isRemembered(name) && !holds(seen, key);
    if (!isUnseen && !holds(wanted, key) && !(byName && holds(wanted, hashOf(name.text)))) return;
    if (isUnseen) unseen.push_back(key);
    found.push_back(key);
    if (byName) found.push_back(hashOf(name.text));
    add(name);
  });
  seen.insert(seen.end(), unseen.begin(), unseen.end());
  std::sort(found.begin(), found.end());
  std::erase_if(misses,
                [&](const Miss& miss) { return holds(found, miss.key) || holds(found, miss.nameHash); });
  sort();
  return error;
}

}  // namespace walk
