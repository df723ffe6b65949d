#include "sys/accounts.h"

#include <grp.h>
#include <pwd.h>

#include <cerrno>
#include <vector>

namespace sys {
namespace {

template <typename Record, typename Lookup>
std::optional<uint32_t> findId(const std::string& name, Lookup lookup, uint32_t Record::*id) {
  constexpr size_t kLargestRecord = size_t{1} << 26U;
  Record record{};
  Record* found = nullptr;
  std::vector<char> room(4096);
  while (lookup(name.c_str(), &record, room.data(), room.size(), &found) == ERANGE &&
         room.size() < kLargestRecord) {
    room.resize(room.size() * 4);
  }
  return found != nullptr ? std::optional(record.*id) : std::nullopt;
}

}  // namespace

std::optional<uint32_t> findUser(const std::string& name) {
  return findId(name, getpwnam_r, &passwd::pw_uid);
}

std::optional<uint32_t> findGroup(const std::string& name) {
  return findId(name, getgrnam_r, &group::gr_gid);
}

}  // namespace sys
