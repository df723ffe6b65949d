#include "sys/quota/project.h"

#include <linux/fs.h>
#include <sys/ioctl.h>

#include "sys/thread.h"

namespace sys {
namespace {

int readAttributes(int fd, fsxattr& out) {
  return errorOf([&] { return ioctl(fd, FS_IOC_FSGETXATTR, &out); });
}

}  // namespace

int readProject(int fd, Project& out) {
  fsxattr attributes{};
  const int error = readAttributes(fd, attributes);
  out = {attributes.fsx_projid, (attributes.fsx_xflags & FS_XFLAG_PROJINHERIT) != 0};
  return error;
}

int setProject(int fd, Project project) {
  fsxattr attributes{};
  if (const int error = readAttributes(fd, attributes)) return error;
  attributes.fsx_projid = project.id;
  attributes.fsx_xflags &= ~FS_XFLAG_PROJINHERIT;
  if (project.inherits) attributes.fsx_xflags |= FS_XFLAG_PROJINHERIT;
  return errorOf([&] { return ioctl(fd, FS_IOC_FSSETXATTR, &attributes); });
}

}  // namespace sys
