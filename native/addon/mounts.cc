#include "addon/background.h"
#include "addon/convert.h"
#include "addon/exports.h"
#include "sys/mounts/mount_table.h"

namespace {

Napi::Value mountPointOf(const Napi::CallbackInfo& info) {
  const auto mount = sys::MountTable::shared().mountAt(bytesOf(info[0]));
  return Napi::String::New(info.Env(), mount ? mount->mountPoint : "/");
}

Napi::Value resolveLinks(const Napi::CallbackInfo& info) {
  auto resolve = [paths = listOf(info[0])]() mutable {
    sys::MountTable& table = sys::MountTable::shared();
    table.update();
    for (std::string& path : paths) path = table.resolveLinks(path);
    return paths;
  };
  return inBackground(
      info.Env(), std::move(resolve),
      [](Napi::Env env, const std::vector<std::string>& paths) { return toArray(env, paths, toBuffer); });
}

}  // namespace

void exportMounts(Napi::Env env, Napi::Object exports) {
  exports["mountPointOf"] = Napi::Function::New<mountPointOf>(env);
  exports["resolveLinks"] = Napi::Function::New<resolveLinks>(env);
}
