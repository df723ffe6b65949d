#include "survey/risks.h"

#include <filesystem>

#include "sys/open.h"

namespace survey {
namespace {

constexpr size_t kMostLinkedFiles = 200'000;  // Bounds the memory.
constexpr size_t kMostRisksListed = 20;

// Judged by the link's text alone, so nothing is followed.
bool leadsOutside(int directory, const std::string& path, const char* name) {
  std::string target;
  if (sys::readLink(directory, name, target) != 0) return false;
  const std::filesystem::path reached = (std::filesystem::path(path) / target).lexically_normal();
  return reached.is_absolute() || (!reached.empty() && *reached.begin() == "..");
}

}  // namespace

PrivateTo RiskFinder::meetDirectory(const std::string& path, const sys::Stat& stat, PrivateTo around) {
  const std::string self = path.empty() ? "." : path.substr(0, path.size() - 1);
  if (stat.isImmutable) report(Risk::kImmutable, self);
  // PostgreSQL, for one, accepts only 0700 and 0750.
  const bool isPrivate = (stat.mode & (S_IWGRP | S_IRWXO)) == 0 && self != "." && self != "lost+found";
  return isPrivate ? meetPrivate(self, stat, around) : around;
}

void RiskFinder::meetFile(int directory, const std::string& path, const char* name, const sys::Stat& stat,
                          PrivateTo around) {
  // OpenSSH, for one, refuses a key that its group can read.
  if (stat.isRegular() && (stat.mode & (S_IRWXG | S_IRWXO)) == 0) meetPrivate(path + name, stat, around);
  if (stat.isImmutable) report(Risk::kImmutable, path + name);
  if (stat.isSymlink() && leadsOutside(directory, path, name)) report(Risk::kOutsideSymlink, path + name);
  if (stat.hasOtherNames()) countName(stat, path + name);
}

Risks RiskFinder::finish(bool hasMetAll) {
  if (hasMetAll && linked_.size() < kMostLinkedFiles) {
    for (const auto& [id, file] : linked_) report(Risk::kOutsideLink, file.path);
  }
  return risks_;
}

PrivateTo RiskFinder::meetPrivate(const std::string& path, const sys::Stat& stat, PrivateTo around) {
  const PrivateTo privateTo = stat.uid == 0 ? PrivateTo::kRoot : PrivateTo::kUser;
  const Risk ofUser = stat.isDirectory() ? Risk::kPrivateDirectory : Risk::kPrivateFile;
  if (privateTo != around) report(privateTo == PrivateTo::kRoot ? Risk::kPrivateToRoot : ofUser, path);
  return privateTo;
}

void RiskFinder::countName(const sys::Stat& stat, std::string path) {
  if (linked_.size() >= kMostLinkedFiles) return;
  const auto file = linked_.try_emplace(stat.id, LinkedFile{std::move(path), stat.links}).first;
  if (--file->second.namesLeft == 0) linked_.erase(file);
}

void RiskFinder::report(Risk risk, const std::string& path) {
  RiskList& list = risks_.at(static_cast<size_t>(risk));
  if (list.count++ < kMostRisksListed) list.paths.push_back(path);
}

}  // namespace survey
