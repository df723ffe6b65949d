#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>

namespace walk {

// Excluded paths as a tree of names, so that a directory with none below it pays nothing.
class Excludes {
 public:
  // Takes a normalised relative path.
  void add(std::string_view path) { nodeAt(path).isNamed_ = true; }
  // Call it before `add`. Everything is then excluded but the entries that are added, and the way to them.
  void invert() { isInverted_ = true; }

  [[nodiscard]] bool isEmpty() const { return children_.empty() && !isInverted_; }

  [[nodiscard]] const Excludes* below(std::string_view name) const {
    const auto found = children_.find(name);
    return found == children_.end() ? nullptr : found->second.get();
  }

  [[nodiscard]] bool covers(std::string_view name) const {
    const Excludes* child = below(name);
    return isInverted_ ? child == nullptr : child != nullptr && child->isNamed_;
  }

  // Whether this is a directory to go through, but not to visit.
  [[nodiscard]] bool isOnlyOnTheWay(std::string_view name) const {
    const Excludes* child = isInverted_ ? below(name) : nullptr;
    return child != nullptr && !child->isNamed_;
  }

 private:
  Excludes& nodeAt(std::string_view path) {
    const size_t slash = path.find('/');
    auto& child = children_[std::string(path.substr(0, slash))];
    if (!child) child = std::make_unique<Excludes>();
    child->isInverted_ = isInverted_;
    return slash == std::string_view::npos ? *child : child->nodeAt(path.substr(slash + 1));
  }

  std::map<std::string, std::unique_ptr<Excludes>, std::less<>> children_;
  bool isNamed_ = false;
  bool isInverted_ = false;
};

}  // namespace walk
