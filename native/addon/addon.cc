#include <napi.h>

#include "addon/background.h"
#include "addon/convert.h"
#include "addon/exports.h"
#include "ops/label.h"
#include "sys/accounts.h"

namespace {

Napi::Value canonicalLabel(const Napi::CallbackInfo& info) {
  const auto label = ops::canonicalLabel(bytesOf(info[0]));
  return label ? Napi::String::New(info.Env(), *label) : info.Env().Undefined();
}

template <auto Find>
Napi::Value findId(const Napi::CallbackInfo& info) {
  return inBackground(
      info.Env(), [name = bytesOf(info[0])] { return Find(name); },
      [](Napi::Env env, std::optional<uint32_t> id) { return id ? toNumber(env, *id) : env.Undefined(); });
}

Napi::Object init(Napi::Env env, Napi::Object exports) {
  exports["canonicalLabel"] = Napi::Function::New<canonicalLabel>(env);
  exports["findUser"] = Napi::Function::New<findId<sys::findUser>>(env);
  exports["findGroup"] = Napi::Function::New<findId<sys::findGroup>>(env);
  exportRoot(env, exports);
  exportMounts(env, exports);
  exportRemount(env, exports);
  exportWalk(env, exports);
  exportPeek(env, exports);
  exportStarts(env, exports);
  exportQuota(env, exports);
  exportService(env, exports);
  return exports;
}

}  // namespace

NODE_API_MODULE(volready, init)
