// chown drops a file's set-ID bits, and so does a write by anyone but root. A chmod that names those bits
// after a stranger wrote would make the stranger's content run with the owner's rights. This guard
// vouches that no stranger has written to a pinned file since the guard was made.
#pragma once

#include "sys/fd.h"
#include "sys/inode.h"
#include "sys/open.h"

namespace ops {

class SetIdGuard {
 public:
  SetIdGuard(sys::Target pinned, const sys::Stat& seen) : pinned_(pinned), seen_(seen) {
    if (!seen.isRegular() || !othersMayWrite(seen)) return;
    const bool leased =
        sys::reopenForReading(pinned.fd, lease_) == 0 && sys::takeReadLease(lease_.get()) == 0;
    // A write between the caller's stat and the lease has dropped the bits, or at least moved the mtime.
    sys::Stat now;
    vouches_ =
        leased && sys::stat(pinned, now) == 0 && now.mode == seen.mode && now.modifiedNs == seen.modifiedNs;
  }

  [[nodiscard]] bool holds() const {
    if (!vouches_) return false;
    if (lease_) return sys::isLeaseIntact(lease_.get());
    sys::Stat now;
    return !seen_.isRegular() ||
           (sys::stat(pinned_, now) == 0 && !othersMayWrite(now) && now.modifiedNs == seen_.modifiedNs);
  }

 private:
  // With an ACL the group bits are its mask, so they cover named users too.
  static bool othersMayWrite(const sys::Stat& stat) { return (stat.mode & (S_IWGRP | S_IWOTH)) != 0; }

  sys::Target pinned_;
  sys::Stat seen_;
  sys::Fd lease_;
  bool vouches_ = true;
};

}  // namespace ops
