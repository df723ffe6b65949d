#include "sys/mounts/remount.h"

#include <sched.h>
#include <sys/mount.h>

#include <thread>

#include "sys/mounts/idmap.h"
#include "sys/mounts/mount_api.h"
#include "sys/open.h"

namespace sys {
namespace {

int setOption(int configuration, const std::string& option) {
  const size_t equals = option.find('=');
  const std::string key = option.substr(0, equals);
  const char* value = equals == std::string::npos ? nullptr : &option[equals + 1];
  const unsigned command = value != nullptr ? kFsconfigSetString : kFsconfigSetFlag;
  return errorOf([&] { return syscall(SYS_fsconfig, configuration, command, key.c_str(), value, 0); });
}

int bindInNewNamespace(int mount, const std::string& path, Fd& out) {
  Fd top;
  int error = errorOf([] { return unshare(CLONE_NEWNS); });
  if (error == 0) error = pinTrustedDirectory("/", top);
  if (error == 0) error = setPropagation(top.get(), MS_SLAVE);
  if (error == 0) error = attachMount(mount, AT_FDCWD, "/");
  return error != 0 ? error : cloneTree(mount, ("." + path).c_str(), AT_SYMLINK_NOFOLLOW, out);
}

}  // namespace

int configureFilesystem(const std::string& type, const std::vector<std::string>& options, Fd& out) {
  int error = descriptorOf([&] { return syscall(SYS_fsopen, type.c_str(), kFsCloseOnExec); }, out);
  for (const std::string& option : options) {
    if (error == 0) error = setOption(out.get(), option);
  }
  return error;
}

int mountFilesystem(int configuration, uint32_t attributes, Fd& out) {
  const int error =
      errorOf([&] { return syscall(SYS_fsconfig, configuration, kFsconfigCreate, nullptr, nullptr, 0); });
  if (error != 0) return error;
  return descriptorOf([&] { return syscall(SYS_fsmount, configuration, kFsCloseOnExec, attributes); }, out);
}

// Before Linux 6.15 only an attached mount can be cloned. So it is attached in a namespace that ends with a
// thread, where nobody sees the whole filesystem and a crash leaves nothing behind.
int bindDirectory(int mount, const std::string& path, Fd& out) {
  int error = 0;
  std::thread([&] { error = bindInNewNamespace(mount, path, out); }).join();
  return error;
}

int setPropagation(int mount, uint64_t propagation) {
  return setAttributes(mount, {0, 0, propagation, 0});
}

}  // namespace sys
