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

Napi::Value allSpellings(const Napi::CallbackInfo& info) {
  const auto mountId = static_cast<uint64_t>(info[0].As<Napi::Number>().Int64Value());
  auto find = [mountId, realPath = bytesOf(info[1])] {
    return sys::MountTable::shared().allViews(mountId, realPath);
  };
  return inBackground(info.Env(), std::move(find), [](Napi::Env env, const std::vector<sys::View>& views) {
    return toArray(env, views, [](Napi::Env env, const sys::View& view) { return toBuffer(env, view.path); });
  });
}

}  // namespace

void exportMounts(Napi::Env env, Napi::Object exports) {
  exports["mountPointOf"] = Napi::Function::New<mountPointOf>(env);
  exports["allSpellings"] = Napi::Function::New<allSpellings>(env);
  exports["resolveLinks"] = Napi::Function::New<resolveLinks>(env);
}
