#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace sys {

// These ask the name service, which may be on the network.
std::optional<uint32_t> findUser(const std::string& name);
std::optional<uint32_t> findGroup(const std::string& name);

}  // namespace sys
