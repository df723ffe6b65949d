#include "walk/listing.h"

#include <dirent.h>

#include <algorithm>
#include <array>
#include <span>
#include <string_view>

#include "sys/open.h"

namespace walk {
namespace {

constexpr size_t kReadBytes = 32768;
// Longer runs sort better on a cold disk; every worker may hold one for each level that it is in.
constexpr size_t kRunBytes = 262144;

void append(Listing& listing, Directory& directory, std::span<const char> records) {
  for (size_t at = 0; at < records.size();) {
    const auto* record = reinterpret_cast<const dirent64*>(&records[at]);
    at += record->d_reclen;
    directory.cursor.position = record->d_off;
    const std::string_view name(record->d_name);
    if (name == "." || name == "..") continue;
    if (directory.excludes() != nullptr && directory.excludes()->covers(name)) continue;
    listing.names.push_back({record->d_ino, static_cast<uint32_t>(listing.text.size()), record->d_type});
    listing.text.append(name).push_back('\0');
  }
}

}  // namespace

int Listing::read(Directory& directory, const Handle& handle) {
  const bool reopened = directory.cursor.position != 0 && directory.cursor.through.lock() != handle;
  int error = reopened ? sys::seekDirectory(handle->get(), directory.cursor.position) : 0;
  directory.cursor.through = handle;

  alignas(dirent64) std::array<char, kReadBytes> buffer;
  for (size_t total = 0; error == 0 && !hasMore;) {
    size_t filled = 0;
    error = sys::readDirectory(handle->get(), buffer, filled);
    if (filled == 0) break;
    append(*this, directory, std::span(buffer).first(filled));
    total += filled;
    hasMore = total >= kRunBytes;
  }

  const auto isDirectory = [](const Name& name) { return name.type == DT_DIR; };
  std::sort(names.begin(), names.end(), [&](const Name& a, const Name& b) {
    return std::pair(isDirectory(a), a.ino) < std::pair(isDirectory(b), b.ino);
  });
  firstDirectory = std::find_if(names.begin(), names.end(), isDirectory) - names.begin();
  return error;
}

}  // namespace walk
