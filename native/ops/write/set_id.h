// chown drops a file's set-ID bits, and so does a write by anyone but root. A chmod that names those bits
// after a stranger wrote would make the stranger's content run with the owner's rights. This guard
// vouches that no stranger has written to a pinned file since the guard was made.
#pragma once

#include "ops/desired.h"
#include "sys/fd.h"
#include "sys/open.h"

namespace ops {

inline bool isSetIdFile(const sys::Stat& stat) {
  return !stat.isDirectory() && (stat.mode & kSetIdBits) != 0;
}

class SetIdGuard {
 public:
  // On NFS a lease rests on a delegation, which our own chown gives back (nfs4_inode_make_writeable). It
  // would then wait out lease-break-time on that very lease.
  SetIdGuard(sys::Target pinned, const sys::Stat& seen, bool isNfs)
      : pinned_(pinned), seen_(seen), isNfs_(isNfs) {
    if (!seen.isRegular() || !othersMayWrite(seen) || isNfs) return;
    const bool leased =
        sys::reopenForReading(pinned.fd, lease_) == 0 && sys::takeReadLease(lease_.get()) == 0;
    // A write between the caller's stat and the lease has dropped the bits, or at least moved the mtime.
    sys::Stat now;
    vouches_ = leased && isUnwritten(now) && now.mode == seen.mode;
  }

  // Asked just before the chmod that gives the file its bits. On NFS this itself changes the mode.
  [[nodiscard]] bool holds() const {
    if (!vouches_) return false;
    if (lease_) return sys::isLeaseIntact(lease_.get());
    if (!seen_.isRegular()) return true;
    // The server checks the mode at each write (nfsd_permission), so this shuts out open files too.
    if (isNfs_ && othersMayWrite(seen_))
      sys::chmod(pinned_, seen_.permissions() & ~(kSetIdBits | kOthersWrite));
    sys::Stat now;
    return isUnwritten(now) && !othersMayWrite(now);
  }

  // Asked after that chmod, for a server that lets a file be written for as long as it is open.
  [[nodiscard]] bool hasHeld() const {
    sys::Stat now;
    return !isNfs_ || !seen_.isRegular() || isUnwritten(now);
  }

 private:
  // With an ACL the group bits are its mask, so they cover named users too.
  static constexpr uint32_t kOthersWrite = S_IWGRP | S_IWOTH;
  static bool othersMayWrite(const sys::Stat& stat) { return (stat.mode & kOthersWrite) != 0; }

  bool isUnwritten(sys::Stat& now) const {
    return sys::stat(pinned_, now, sys::Freshness::kFromServer) == 0 && now.modifiedNs == seen_.modifiedNs;
  }

  sys::Target pinned_;
  sys::Stat seen_;
  sys::Fd lease_;
  bool isNfs_;
  bool vouches_ = true;
};

}  // namespace ops
