#include "sys/mounts/mount_source.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cstring>

#include "sys/error.h"

namespace sys {
namespace {

// From <linux/mount.h> of Linux 6.15. The numbers are the same on x86-64 and arm64.
constexpr long kStatmount = 457;
constexpr long kListmount = 458;
constexpr uint64_t kBelowRoot = UINT64_MAX;
constexpr uint64_t kSuperblock = 0x1, kBasic = 0x2, kRoot = 0x8, kPoint = 0x10, kType = 0x20, kOptions = 0x80,
                   kSubtype = 0x100, kSource = 0x200, kSupportedMask = 0x1000;

struct Request {
  uint32_t size = sizeof(Request);
  uint32_t spare = 0;
  uint64_t id = 0;
  uint64_t parameter = 0;
};

// A text field holds an offset into the bytes that follow this structure.
struct Answer {
  uint32_t size, options;
  uint64_t mask;
  uint32_t major, minor;
  uint64_t magic;
  uint32_t flags, type;
  uint64_t uniqueId, uniqueParentId;
  uint32_t id, parentId;
  uint64_t attributes, propagation, peerGroup, master, propagatesFrom;
  uint32_t root, point;
  uint64_t namespaceId;
  uint32_t subtype, source;
  std::array<uint64_t, 48> rest;
};
static_assert(sizeof(Answer) == 512);

std::string escaped(std::string_view text) {
  std::string out;
  for (const char c : text) {
    if (c == ' ' || c == '\t' || c == '\n' || c == '\\') {
      out += {'\\', static_cast<char>('0' + c / 64), static_cast<char>('0' + c / 8 % 8),
              static_cast<char>('0' + c % 8)};
    } else {
      out += c;
    }
  }
  return out;
}

std::string unescaped(std::string_view field) {
  std::string out;
  for (size_t at = 0; (at = field.find('\\')) != std::string_view::npos && at + 3 < field.size();) {
    unsigned byte = 0;
    std::from_chars(&field[at + 1], &field[at + 3] + 1, byte, 8);
    out.append(field.substr(0, at)).push_back(static_cast<char>(byte));
    field.remove_prefix(at + 4);
  }
  return out.append(field);
}

std::string_view takeField(std::string_view& rest) {
  const std::string_view field = rest.substr(0, rest.find(' '));
  rest.remove_prefix(std::min(rest.size(), field.size() + 1));
  return field;
}

uint64_t numberIn(std::string_view field) {
  uint64_t number = 0;
  std::from_chars(field.begin(), field.end(), number);
  return number;
}

// "server:/a//b/" gives "/a/b".
std::string pathOnServer(const std::string& source) {
  std::string path = source.substr(std::min(source.find('/'), source.size())) + '/';
  const auto isRepeat = [](char a, char b) { return a == '/' && b == '/'; };
  path.erase(std::unique(path.begin(), path.end(), isRepeat), path.end());
  if (path.size() > 1) path.pop_back();
  return path;
}

}  // namespace

std::optional<Mount> parseMount(std::string_view line) {
  Mount mount;
  mount.line = line;
  mount.id = numberIn(takeField(line));
  mount.parentId = numberIn(takeField(line));
  mount.device = takeField(line);
  mount.root = unescaped(takeField(line));
  mount.mountPoint = unescaped(takeField(line));
  const size_t separator = line.find(" - ");
  if (separator == std::string_view::npos) return std::nullopt;
  line.remove_prefix(separator + 3);
  mount.fsType = unescaped(takeField(line));
  // nfs_show_path gives "/" for every mount, and nfs_show_devname the directory that it really shows.
  if (mount.fsType == "nfs" || mount.fsType == "nfs4") mount.root = pathOnServer(unescaped(takeField(line)));
  return mount;
}

bool canStatMounts() {
  static const bool can = [] {
    Request request{.id = kBelowRoot};
    uint64_t first = 0;
    if (syscall(kListmount, &request, &first, 1, 0) != 1) return false;
    request = {.id = first, .parameter = kSupportedMask};
    Answer answer{};
    return syscall(kStatmount, &request, &answer, sizeof answer, 0) == 0 &&
           (answer.mask & kSupportedMask) != 0;
  }();
  return can;
}

std::vector<uint64_t> listMounts(uint64_t after) {
  constexpr size_t kBatch = 1024;
  std::vector<uint64_t> ids;
  for (size_t known = 0; ids.size() == known; known += kBatch) {
    const Request request{.id = kBelowRoot, .parameter = ids.empty() ? after : ids.back()};
    ids.resize(known + kBatch);
    const long count = syscall(kListmount, &request, &ids[known], kBatch, 0);
    if (count < 0) throw Error("listmount", errno);
    ids.resize(known + count);
  }
  return ids;
}

std::optional<Mount> statMount(uint64_t uniqueId) {
  const Request request{
      .id = uniqueId,
      .parameter = kSuperblock | kBasic | kRoot | kPoint | kType | kOptions | kSubtype | kSource};
  std::vector<char> buffer(2 * sizeof(Answer));
  while (syscall(kStatmount, &request, buffer.data(), buffer.size(), 0) != 0) {
    // EPERM: it has been moved out of this process's sight. EACCES: a security module hides it.
    if (errno == ENOENT || errno == EPERM || errno == EACCES) return std::nullopt;
    if (errno != EOVERFLOW) throw Error("statmount", errno);
    buffer.resize(buffer.size() * 4);
  }
  Answer answer{};
  std::memcpy(&answer, buffer.data(), sizeof answer);
  const auto text = [&](uint64_t field, uint32_t offset, const char* lead = "") {
    return (answer.mask & field) == 0 ? "" : lead + std::string(&buffer[sizeof answer + offset]);
  };
  const std::string master = answer.master != 0 ? " master:" + std::to_string(answer.master) : "";
  constexpr uint64_t kIdMapped = 0x100000;  // MOUNT_ATTR_IDMAP
  const std::string ownOptions = (answer.attributes & kIdMapped) != 0 ? " rw,idmapped" : " rw";
  // The options come escaped, and the rest does not.
  auto mount =
      parseMount(std::to_string(answer.id) + ' ' + std::to_string(answer.parentId) + ' ' +
                 std::to_string(answer.major) + ':' + std::to_string(answer.minor) + ' ' +
                 escaped(text(kRoot, answer.root)) + ' ' + escaped(text(kPoint, answer.point)) + ownOptions +
                 master + " - " + escaped(text(kType, answer.type) + text(kSubtype, answer.subtype, ".")) +
                 ' ' + escaped(text(kSource, answer.source)) + ((answer.flags & 1U) != 0 ? " ro" : " rw") +
                 text(kOptions, answer.options, ","));
  if (mount) mount->uniqueId = uniqueId;
  return mount;
}

}  // namespace sys
