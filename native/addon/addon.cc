#include <napi.h>

#include "addon/background.h"
#include "addon/convert.h"
#include "addon/exports.h"
#include "ops/label.h"
#include "sys/accounts.h"
#include "sys/inode.h"

namespace {

Napi::Value canonicalLabel(const Napi::CallbackInfo& info) {
  const auto label = ops::canonicalLabel(bytesOf(info[0]));
  return label ? Napi::String::New(info.Env(), *label) : info.Env().Undefined();
}

Napi::Value hasFchmodat2(const Napi::CallbackInfo& info) {
  return Napi::Boolean::New(info.Env(), sys::canChmodByName());
}

template <auto Find>
Napi::Value findId(const Napi::CallbackInfo& info) {
  return inBackground(
      info.Env(), [name = bytesOf(info[0])] { return Find(name); },
      [](Napi::Env env, std::optional<uint32_t> id) { return id ? toNumber(env, *id) : env.Undefined(); });
}

Napi::Object init(Napi::Env env, Napi::Object exports) {
  exports["canonicalLabel"] = Napi::Function::New<canonicalLabel>(env);
  exports["hasFchmodat2"] = Napi::Function::New<hasFchmodat2>(env);
  exports["findUser"] = Napi::Function::New<findId<sys::findUser>>(env);
  exports["findGroup"] = Napi::Function::New<findId<sys::findGroup>>(env);
  exportRoot(env, exports);
  exportWalk(env, exports);
  exportQuota(env, exports);
  exportService(env, exports);
  return exports;
}

}  // namespace

NODE_API_MODULE(volready, init)
