#pragma once

#include <exception>

namespace sys {

// A failed system call. Per-entry calls return errno instead, since their failures are routine.
struct Error : std::exception {
  Error(const char* op, int code) : op(op), code(code) {}
  [[nodiscard]] const char* what() const noexcept override { return op; }

  const char* op;
  int code;
};

inline void check(const char* op, int code) {
  if (code != 0) throw Error(op, code);
}

}  // namespace sys
