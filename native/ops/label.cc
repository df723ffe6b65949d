#include "ops/label.h"

#include <algorithm>
#include <bitset>
#include <charconv>

namespace ops {
namespace {

constexpr unsigned kCategories = 1024;
constexpr unsigned kSensitivities = 1024;

struct Level {
  unsigned sensitivity = 0;
  std::bitset<kCategories> categories;
  bool operator==(const Level&) const = default;
};

bool skip(std::string_view& text, char expected) {
  if (!text.starts_with(expected)) return false;
  text.remove_prefix(1);
  return true;
}

// Reads a word such as `s0` or `c12`.
std::optional<unsigned> readNumbered(std::string_view& text, char letter, unsigned limit) {
  if (!skip(text, letter)) return std::nullopt;
  unsigned number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const size_t digits = end - text.data();
  if (error != std::errc() || number >= limit || (digits > 1 && text[0] == '0')) return std::nullopt;
  text.remove_prefix(digits);
  return number;
}

std::optional<Level> readLevel(std::string_view& text) {
  const auto sensitivity = readNumbered(text, 's', kSensitivities);
  if (!sensitivity) return std::nullopt;
  Level level{*sensitivity, {}};
  for (char separator = ':'; skip(text, separator); separator = ',') {
    const auto first = readNumbered(text, 'c', kCategories);
    const bool isRange = skip(text, '.');
    const auto last = isRange ? readNumbered(text, 'c', kCategories) : first;
    if (!first || !last || (isRange && *last <= *first)) return std::nullopt;
    for (unsigned category = *first; category <= *last; ++category) level.categories.set(category);
  }
  return level;
}

std::string spell(const Level& level) {
  std::string text = "s" + std::to_string(level.sensitivity);
  const char* separator = ":c";
  for (unsigned first = 0; first < kCategories; ++first) {
    if (!level.categories[first]) continue;
    unsigned last = first;
    while (last + 1 < kCategories && level.categories[last + 1]) ++last;
    text += separator + std::to_string(first);
    if (last > first) text += (last == first + 1 ? ",c" : ".c") + std::to_string(last);
    separator = ",c";
    first = last;
  }
  return text;
}

bool isIdentifier(std::string_view word) {
  const auto isLetter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); };
  return !word.empty() && isLetter(word[0]) && std::all_of(word.begin(), word.end(), [&](char c) {
    return isLetter(c) || (c >= '0' && c <= '9') || c == '_' || c == '.' || c == '-';
  });
}

std::string_view withoutTrailingNul(std::string_view text) {
  if (text.ends_with('\0')) text.remove_suffix(1);
  return text;
}

}  // namespace

std::optional<std::string> canonicalLabel(std::string_view text) {
  text = withoutTrailingNul(text);
  std::string label;
  for (int field = 0; field < 3; ++field) {
    const size_t colon = text.find(':');
    if (colon == std::string_view::npos || !isIdentifier(text.substr(0, colon))) return std::nullopt;
    label += text.substr(0, colon + 1);
    text.remove_prefix(colon + 1);
  }
  const auto low = readLevel(text);
  const auto high = skip(text, '-') ? readLevel(text) : low;
  if (!low || !high || !text.empty()) return std::nullopt;
  if (high->sensitivity < low->sensitivity || (low->categories & ~high->categories).any())
    return std::nullopt;
  return label + spell(*low) + (*high == *low ? "" : "-" + spell(*high));
}

bool labelsAgree(std::string_view stored, std::string_view canonical) {
  if (withoutTrailingNul(stored) == canonical) return true;
  // Neighbours nearly always carry the same label, so one remembered answer saves most parsing.
  thread_local std::string lastStored;
  thread_local std::optional<std::string> lastMeaning;
  if (stored != lastStored) {
    lastStored = stored;
    lastMeaning = canonicalLabel(stored);
  }
  return lastMeaning == canonical;
}

}  // namespace ops
