// What the fast starts do at a root, beside walking.
#include "addon/background.h"
#include "addon/convert.h"
#include "addon/exports.h"
#include "addon/root_handle.h"
#include "ops/root/idmap.h"

namespace {

sys::IdSwap swapOf(const Napi::Value& value) {
  if (!value.IsObject()) return {};
  const auto swap = value.As<Napi::Object>();
  return {numberAt(swap, "onDisk").value_or(0), numberAt(swap, "shown").value_or(0)};
}

Napi::Value mapMount(const Napi::CallbackInfo& info) {
  const auto mapping = info[1].As<Napi::Object>();
  return inBackground(info.Env(), [root = rootOf(info[0]), users = swapOf(mapping.Get("owner")),
                                   groups = swapOf(mapping.Get("group"))] { root->mapMount(users, groups); });
}

Napi::Value probeMapping(const Napi::CallbackInfo& info) {
  return inBackground(info.Env(), [] { ops::probeMapping(); });
}

Napi::Value sampleOwners(const Napi::CallbackInfo& info) {
  return inBackground(
      info.Env(), [root = rootOf(info[0])] { return ops::sampleOwners(root->fd()); },
      [](Napi::Env env, const std::vector<uint32_t>& owners) { return toArray(env, owners, toNumber); });
}

Napi::Value setLastMapping(const Napi::CallbackInfo& info) {
  const auto mapping = info[1].IsUndefined() ? std::nullopt : std::optional(bytesOf(info[1]));
  return inBackground(info.Env(), [root = rootOf(info[0]), mapping] { root->setLastMapping(mapping); });
}

Napi::Value addModeBits(const Napi::CallbackInfo& info) {
  return inBackground(
      info.Env(),
      [root = rootOf(info[0]), bits = info[1].As<Napi::Number>().Uint32Value()] {
        return root->addModeBits(bits) / std::micro::den;
      },
      toNumber);
}

}  // namespace

void exportStarts(Napi::Env env, Napi::Object exports) {
  exports["mapMount"] = Napi::Function::New<mapMount>(env);
  exports["probeMapping"] = Napi::Function::New<probeMapping>(env);
  exports["sampleOwners"] = Napi::Function::New<sampleOwners>(env);
  exports["setLastMapping"] = Napi::Function::New<setLastMapping>(env);
  exports["addModeBits"] = Napi::Function::New<addModeBits>(env);
}
