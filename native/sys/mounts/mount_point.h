// Replacing a mount so that its path never shows the bare directory, whenever this process is killed.
//
// A directory takes its mounts along when it is renamed, and loses them when it is removed or renamed over,
// in every mount namespace at once. So a new mount is attached to a spare directory beside the path, and that
// is renamed into place. MOVE_MOUNT_BENEATH needs Linux 6.5, and cannot serve where the old mount must go
// first.
//
// Each call may block, and throws sys::Error.
#pragma once

#include <sys/types.h>

#include <string>

#include "sys/fd.h"

namespace sys {

class MountPoint {
 public:
  // Of an absolute path with no symlink in it.
  explicit MountPoint(const std::string& path);

  // The root of the mount that is there now.
  [[nodiscard]] Fd pin() const;
  // Puts a mount that is attached nowhere at the path, in place of any other. After an error nothing has
  // changed. Neither this nor `remove` waits for the old mount's users, who keep it until they are done.
  void put(int mount) const;
  // Takes away the mount together with its directory, and leaves an empty file as a placeholder. So kubelet
  // cannot make the directory again, and a driver finds nothing to bind into a pod.
  void remove() const;
  // Takes away the spare that a killed process may have left, and any mount on it.
  void removeSpare() const;

 private:
  [[nodiscard]] bool hasPlaceholder() const;
  void exchangeWithSpare() const;
  void refuseBindOntoItself() const;
  void forgetSpare() const;

  std::string directory_;
  std::string name_;
  std::string spareName_;
  Fd parent_;
};

// Throws what this process lacks to use a MountPoint. Changes nothing.
void probeMountPoints();

}  // namespace sys
