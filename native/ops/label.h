#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace ops {

inline constexpr const char* kLabelXattr = "security.selinux";

// Spells `user:role:type:level` as the kernel does, without a trailing NUL. Nothing if it is malformed.
std::optional<std::string> canonicalLabel(std::string_view text);

// Whether a stored value means the same as a canonical label.
bool labelsAgree(std::string_view stored, std::string_view canonical);

}  // namespace ops
