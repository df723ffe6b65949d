// Project quotas of XFS and ext4. Both answer the XFS flavour of quotactl, so there is one code path.
// Every `fd` is an open directory on the filesystem in question. Each int is 0 or errno.
#pragma once

#include <cstdint>
#include <vector>

#include "sys/fd.h"

namespace sys::quota {

struct State {
  bool counting = false;
  bool enforcing = false;
};

// A limit of 0 is no limit.
struct Counters {
  uint64_t bytes = 0;
  uint64_t inodes = 0;
  uint64_t limitBytes = 0;
  uint64_t limitInodes = 0;
};

struct LimitWarning {
  uint64_t device = 0;
  uint32_t projectId = 0;
  bool inodes = false;
};

// These need quotactl_fd, from Linux 5.14.
int readState(int fd, State& out);
int readCounters(int fd, uint32_t projectId, Counters& out);
int setLimits(int fd, uint32_t projectId, uint64_t bytes, uint64_t inodes);

// A non-blocking socket on which the kernel reports writers that hit a hard limit.
int openLimitWarnings(Fd& out);
std::vector<LimitWarning> drainLimitWarnings(int socket);

}  // namespace sys::quota
