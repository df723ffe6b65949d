#include "sys/names.h"

#include <dirent.h>

#include <algorithm>
#include <array>
#include <memory>

#include "sys/inode.h"
#include "sys/open.h"

namespace sys {
namespace {

constexpr size_t kReadBytes = 32U << 10U;
// Longer runs sort better on a cold disk; every worker may hold one for each level that it is in.
constexpr size_t kRunBytes = 256U << 10U;
// One getdents64 holds a local directory's lock throughout, so no rename can tear what fits in one.
constexpr size_t kHastyReadBytes = 8U << 20U;
constexpr size_t kHastyRunBytes = 64U << 20U;
// A pending signal also cuts a read short (filldir64), so one short read does not prove the end.
constexpr unsigned kConvincingShortReads = 4;

// Returns the position after the last record.
int64_t parse(std::span<const char> records, const NameReader::OnName& onName) {
  int64_t position = 0;
  for (size_t at = 0; at < records.size();) {
    const auto* record = reinterpret_cast<const dirent64*>(&records[at]);
    at += record->d_reclen;
    position = record->d_off;
    const std::string_view text(record->d_name);
    if (text != "." && text != "..") onName({text, record->d_ino, record->d_type});
  }
  return position;
}

// NFS lists on with READDIRPLUS, which saves a LOOKUP for each name, only if over 8 attributes were used
// since the last getdents64 (nfs_use_readdirplus). The first stat also fetches the directory's ACCESS, for
// which every worker would otherwise ask at the same moment.
void useAttributes(int fd, std::span<const char> records) {
  constexpr unsigned kConvincingUses = 12;
  unsigned uses = 0;
  parse(records, [&](const Name& name) {
    Stat unused;
    if (uses++ < kConvincingUses) stat(Target::named(fd, name.text.data()), unused, Freshness::kCached);
  });
}

}  // namespace

bool NameReader::hasChanged(int fd) {
  Stat now;
  hasChanged_ = hasChanged_ || (stat(Target::open(fd), now) == 0 && now.modifiedNs != modifiedNs_);
  return hasChanged_;
}

bool NameReader::looksLikeEnd(size_t filled, size_t room) const {
  // FUSE answers a page at a time, whatever the room; with READDIRPLUS that is 600 bytes of records or more.
  constexpr size_t kLeastFullPage = 512;
  return storage_.isRemote ? filled < std::max(kLeastFullPage, largestRead_ / 4)
                           : filled + sizeof(dirent64) < room;
}

int NameReader::readRun(int fd, const OnName& onName) {
  using HastyBuffer = std::array<char, kHastyReadBytes>;
  alignas(dirent64) std::array<char, kReadBytes> usual;
  std::unique_ptr<HastyBuffer> hasty;
  hasMore_ = false;
  unsigned shortReads = 0;
  for (size_t total = 0; shortReads < kConvincingShortReads || !hasChanged(fd);) {
    if (total >= kRunBytes && !isInHaste_) isInHaste_ = hasChanged(fd);
    hasMore_ = total >= (isInHaste_ ? kHastyRunBytes : kRunBytes);
    if (hasMore_) return 0;
    if (isInHaste_ && !hasty) hasty = std::make_unique_for_overwrite<HastyBuffer>();
    const std::span<char> buffer = hasty ? std::span<char>(*hasty) : usual;

    size_t filled = 0;
    // From Linux 6.5, btrfs leaves out names made since the open or the last seek (btrfs_dir_llseek).
    const bool rewinds = storage_.hasSubvolumes && largestRead_ == 0;
    if (const int error = (rewinds ? rewindAndReadDirectory : readDirectory)(fd, buffer, filled))
      return error;
    if (filled == 0) break;
    position_ = parse(buffer.first(filled), onName);
    if (storage_.isNfs) useAttributes(fd, buffer.first(filled));
    total += filled;
    const bool isShort = looksLikeEnd(filled, buffer.size());
    isInPieces_ = isInPieces_ || (storage_.isRemote ? largestRead_ > 0 : !isShort);
    shortReads = isShort ? shortReads + 1 : 0;
    largestRead_ = std::max(largestRead_, filled);
  }
  isTorn_ = (isInPieces_ || storage_.hasSubvolumes) && hasChanged(fd);
  return 0;
}

int NameReader::readAfresh(int fd, const OnName& onName) {
  // Asking the server also makes NFS drop a listing that is out of date.
  Stat now;
  Fd own;
  int error = stat(Target::open(fd), now, Freshness::kFromServer);
  if (error == 0) error = openDirectory(fd, ".", own);
  *this = NameReader(now.modifiedNs, storage_);
  isInHaste_ = true;
  for (bool goesOn = true; error == 0 && goesOn; goesOn = hasMore_) error = readRun(own.get(), onName);
  return error;
}

}  // namespace sys
