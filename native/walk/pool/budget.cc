#include "walk/pool/budget.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "sys/thread.h"

namespace walk {
namespace {

constexpr size_t kMostDescriptors = 2048;
constexpr size_t kMostOpenDirectories = 256;
constexpr size_t kDescriptorsOfRuntime = 32;
// Its directory, a child or pinned file, that file reopened, and /proc.
constexpr size_t kDescriptorsOfWorker = 4;

std::atomic<unsigned> walks = 0;

unsigned shares() {
  return std::max(walks.load(), 1U);
}

size_t descriptorsForWalks() {
  const size_t limit = std::max<size_t>(sys::descriptorLimit(), kDescriptorsOfRuntime);
  // A quarter stays free for sockets and roots.
  return std::min(kMostDescriptors, (limit - kDescriptorsOfRuntime) / 4 * 3);
}

}  // namespace

Budget::Budget() : processDescriptors_(descriptorsForWalks()) {
  ++walks;
}

Budget::~Budget() {
  leave();
}

void Budget::leave() {
  if (!std::exchange(hasLeft_, true)) --walks;
}

size_t Budget::descriptors() const {
  return processDescriptors_ / shares();
}

unsigned Budget::threads() const {
  const size_t affordable = descriptors() * 2 / 3 / kDescriptorsOfWorker;
  return std::max<size_t>(1, std::min<size_t>(kProcessThreads / shares(), affordable));
}

size_t Budget::openDirectories() const {
  return std::clamp<size_t>(descriptors() / 3, 2, kMostOpenDirectories);
}

}  // namespace walk
