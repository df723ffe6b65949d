// The kernel's two accounts of this process's mounts: /proc/self/mountinfo, and listmount with statmount.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sys {

struct Mount {
  // As statx and mountinfo give it. The kernel reuses it.
  uint64_t id = 0;
  uint64_t parentId = 0;
  // Never reused. Zero for a mount that was read from mountinfo.
  uint64_t uniqueId = 0;
  std::string device;
  // The directory of the filesystem that the mount shows. For NFS, its path on the server.
  std::string root;
  std::string mountPoint;
  std::string fsType;
  // In the form of mountinfo. From statmount it lacks all flags but `idmapped`, and all tags but `master`.
  std::string line;
};

std::optional<Mount> parseMount(std::string_view line);

// Whether statmount tells all that mountinfo does. It gained the last fields, and a way to ask, in
// Linux 6.15.
bool canStatMounts();
// The unique IDs above `after`, in rising order. Both throw sys::Error.
std::vector<uint64_t> listMounts(uint64_t after = 0);
// Nothing if the mount has gone.
std::optional<Mount> statMount(uint64_t uniqueId);

}  // namespace sys
