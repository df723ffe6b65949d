// The kernel's own report that a write was refused. Counters cannot tell: a large write fails well below the
// limit.
#include <linux/genetlink.h>
#include <linux/netlink.h>
#include <linux/quota.h>
#include <sys/socket.h>
#include <sys/sysmacros.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <optional>
#include <span>

#include "sys/quota/quota.h"
#include "sys/thread.h"

namespace sys::quota {
namespace {

// A writer that retries in a loop must not keep the caller reading for ever.
constexpr int kMostMessagesAtOnce = 4096;

template <typename T>
T load(std::span<const char> bytes) {
  T value{};
  std::memcpy(&value, bytes.data(), std::min(bytes.size(), sizeof value));
  return value;
}

std::optional<LimitWarning> parse(std::span<const char> message) {
  std::array<uint64_t, QUOTA_NL_A_MAX + 1> values{};
  for (size_t at = NLMSG_HDRLEN + GENL_HDRLEN; at + NLA_HDRLEN <= message.size();) {
    const auto header = load<nlattr>(message.subspan(at));
    if (header.nla_len < NLA_HDRLEN || at + header.nla_len > message.size()) break;
    const auto payload = message.subspan(at + NLA_HDRLEN, header.nla_len - NLA_HDRLEN);
    if (header.nla_type < values.size()) {
      values[header.nla_type] = payload.size() == 8 ? load<uint64_t>(payload) : load<uint32_t>(payload);
    }
    at += NLA_ALIGN(header.nla_len);
  }
  const uint64_t kind = values[QUOTA_NL_A_WARNING];
  if (values[QUOTA_NL_A_QTYPE] != PRJQUOTA) return std::nullopt;
  if (kind != QUOTA_NL_BHARDWARN && kind != QUOTA_NL_IHARDWARN) return std::nullopt;
  return LimitWarning{.device = makedev(values[QUOTA_NL_A_DEV_MAJOR], values[QUOTA_NL_A_DEV_MINOR]),
                      .projectId = static_cast<uint32_t>(values[QUOTA_NL_A_EXCESS_ID]),
                      .inodes = kind == QUOTA_NL_IHARDWARN};
}

}  // namespace

int openLimitWarnings(Fd& out) {
  out = Fd(socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_GENERIC));
  if (!out) return errno;
  sockaddr_nl address{};
  address.nl_family = AF_NETLINK;
  // genl_validate_assign_mc_groups gives this family's multicast group the same fixed number as the family.
  address.nl_groups = 1U << (GENL_ID_VFS_DQUOT - 1);
  return errorOf([&] { return bind(out.get(), reinterpret_cast<sockaddr*>(&address), sizeof address); });
}

std::vector<LimitWarning> drainLimitWarnings(int socket) {
  std::vector<LimitWarning> warnings;
  std::array<char, 1024> buffer{};
  for (int count = 0; count < kMostMessagesAtOnce; ++count) {
    sockaddr_nl sender{};
    socklen_t senderSize = sizeof sender;
    const ssize_t size =
        recvfrom(socket, buffer.data(), buffer.size(), 0, reinterpret_cast<sockaddr*>(&sender), &senderSize);
    if (size < 0 && errno != ENOBUFS && errno != EINTR) break;
    if (size < 0 || sender.nl_pid != 0) continue;
    if (const auto warning = parse(std::span(buffer).first(size))) warnings.push_back(*warning);
  }
  return warnings;
}

}  // namespace sys::quota
