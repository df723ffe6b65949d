#include "ops/root/remount.h"

#include <sys/sysmacros.h>

#include "addon/background.h"
#include "addon/convert.h"
#include "addon/exports.h"
#include "sys/mounts/mount_point.h"

namespace {

sys::IdSwap swapAt(const Napi::Object& mapping, const char* key) {
  if (!flagAt(mapping, key)) return {};
  const auto swap = mapping.Get(key).As<Napi::Object>();
  return {numberAt(swap, "onDisk").value_or(0), numberAt(swap, "shown").value_or(0)};
}

ops::Remount remountOf(const Napi::Object& given) {
  ops::Remount remount;
  remount.path = bytesOf(given.Get("path"));
  remount.fsType = textAt(given, "fsType");
  remount.source = bytesOf(given.Get("source"));
  if (const auto major = numberAt(given, "major").value_or(0)) {
    remount.device = makedev(major, numberAt(given, "minor").value_or(0));
  }
  remount.root = bytesOf(given.Get("root"));
  remount.options = listOf(given.Get("options"));
  remount.attributes = numberAt(given, "attributes").value_or(0);
  remount.isShared = flagAt(given, "isShared");
  if (flagAt(given, "mapping")) {
    const auto mapping = given.Get("mapping").As<Napi::Object>();
    remount.usersAndGroups = {swapAt(mapping, "owner"), swapAt(mapping, "group")};
  }
  remount.oldContext = textAt(given, "oldContext");
  remount.newContext = textAt(given, "newContext");
  const auto subPaths = given.Get("subPaths").As<Napi::Array>();
  for (uint32_t index = 0; index < subPaths.Length(); ++index)
    remount.subPaths.push_back(listOf(subPaths.Get(index)));
  return remount;
}

Napi::Value mountAnew(const Napi::CallbackInfo& info) {
  return inBackground(info.Env(),
                      [remount = remountOf(info[0].As<Napi::Object>())] { ops::mountAnew(remount); });
}

Napi::Value removeSpareMount(const Napi::CallbackInfo& info) {
  return inBackground(info.Env(), [path = bytesOf(info[0])] { sys::MountPoint(path).removeSpare(); });
}

}  // namespace

void exportRemount(Napi::Env env, Napi::Object exports) {
  exports["mountAnew"] = Napi::Function::New<mountAnew>(env);
  exports["removeSpareMount"] = Napi::Function::New<removeSpareMount>(env);
}
