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
  void add(std::string_view path) {
    const size_t slash = path.find('/');
    auto& child = children_[std::string(path.substr(0, slash))];
    if (!child) child = std::make_unique<Excludes>();
    if (slash == std::string_view::npos) {
      child->excluded_ = true;
    } else {
      child->add(path.substr(slash + 1));
    }
  }

  [[nodiscard]] const Excludes* below(std::string_view name) const {
    const auto found = children_.find(name);
    return found == children_.end() ? nullptr : found->second.get();
  }

  [[nodiscard]] bool covers(std::string_view name) const {
    const Excludes* child = below(name);
    return child != nullptr && child->excluded_;
  }

 private:
  std::map<std::string, std::unique_ptr<Excludes>, std::less<>> children_;
  bool excluded_ = false;
};

}  // namespace walk
