#include "ops/inspect.h"

#include "ops/label.h"
#include "sys/open.h"

namespace ops {
namespace {

thread_local std::string storedLabel;

}  // namespace

bool isLeftToAcl(const DesiredState& desired, sys::Target target) {
  std::string acl;
  return desired.modes == Modes::kNeeded && sys::getXattr(target, "system.posix_acl_access", acl) == 0;
}

int verifyGroup(sys::Target target, uint32_t group) {
  sys::Stat now;
  const int error = sys::stat(target, now, sys::Freshness::kFromServer);
  return error == 0 && now.gid != group ? EOPNOTSUPP : error;
}

Needs Inspector::needsOf(const walk::Entry& entry, sys::Target target, const sys::Stat& stat) {
  Needs needs;
  needs.ownership = desired_.ownershipOf(stat) != Ownership::of(stat) && !isLeftToAcl(desired_, target);
  needs.label = needsLabel(entry, target);
  needs.project = needsProject(entry, target, stat, needs.opened);
  return needs;
}

const std::string& Inspector::lastLabel() {
  return storedLabel;
}

bool Inspector::needsLabel(const walk::Entry& entry, sys::Target target) {
  if (desired_.label.empty() || problems_.labelsUnsupported) return false;
  const int error = sys::getXattr(target, kLabelXattr, storedLabel);
  if (error == 0) return !labelsAgree(storedLabel, desired_.label);
  if (error != ENODATA && error != EOPNOTSUPP) tree_.fail(entry, "getlabel", error);
  return error == ENODATA;
}

bool Inspector::needsProject(const walk::Entry& entry, sys::Target target, const sys::Stat& stat,
                             sys::Fd& opened) {
  if (!desired_.project) return false;
  if (!stat.isRegular() && !stat.isDirectory()) {
    ++problems_.untaggable;
    return false;
  }
  sys::Project have;
  int error = target.kind == sys::Target::Kind::kOpen ? 0 : sys::reopenForReading(target.fd, opened);
  if (error == 0) error = sys::readProject(opened ? opened.get() : target.fd, have);
  if (error != 0) {
    tree_.fail(entry, "getproject", error);
    return false;
  }
  if (!desired_.project->isForeign(have)) return have != desired_.project->of(stat);
  ++problems_.foreign;
  return false;
}

bool Inspector::pin(const walk::Entry& entry, sys::Fd& pinned, sys::Stat& stat) {
  const sys::InodeId expected = stat.id;
  const uint32_t type = stat.mode & S_IFMT;
  int error = sys::pin(entry.parentFd, entry.name, pinned);
  if (error == 0) error = sys::stat(sys::Target::pinned(pinned.get()), stat);
  if (error == 0 && (stat.id != expected || (stat.mode & S_IFMT) != type || stat.isMountRoot)) error = ENOENT;
  if (error != 0) tree_.fail(entry, "open", error);
  return error == 0;
}

}  // namespace ops
