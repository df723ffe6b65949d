#include "sys/service.h"

#include <system_error>

#include "addon/exports.h"
#include "sys/error.h"

namespace {

int descriptorOf(const Napi::CallbackInfo& info) {
  return info[0].ToNumber().Int32Value();
}

Napi::Value peerCredentials(const Napi::CallbackInfo& info) {
  const sys::Peer peer = sys::peerOf(descriptorOf(info));
  Napi::Object result = Napi::Object::New(info.Env());
  result.Set("pid", peer.pid);
  result.Set("uid", peer.uid);
  return result;
}

Napi::Value sendDatagram(const Napi::CallbackInfo& info) {
  sys::sendDatagram(info[0].ToString().Utf8Value(), info[1].ToString().Utf8Value());
  return info.Env().Undefined();
}

Napi::Value tryLockFile(const Napi::CallbackInfo& info) {
  return Napi::Boolean::New(info.Env(), sys::tryLockFile(descriptorOf(info)));
}

void exchangeNames(const Napi::CallbackInfo& info) {
  try {
    sys::exchangeNames(info[0].ToString().Utf8Value().c_str(), info[1].ToString().Utf8Value().c_str());
  } catch (const sys::Error& error) {
    throw std::system_error(error.code, std::generic_category(), error.op);
  }
}

void unlockFile(const Napi::CallbackInfo& info) {
  sys::unlockFile(descriptorOf(info));
}

void trimHeap(const Napi::CallbackInfo& /*info*/) {
  sys::trimHeap();
}

Napi::Value kernelFeatures(const Napi::CallbackInfo& info) {
  const sys::KernelFeatures features = sys::probeKernel();
  Napi::Object result = Napi::Object::New(info.Env());
  result.Set("openat2", features.openat2);
  result.Set("fchmodat2", features.fchmodat2);
  result.Set("quotactlFd", features.quotactlFd);
  result.Set("statxMountId", features.statxMountId);
  return result;
}

}  // namespace

void exportService(Napi::Env env, Napi::Object exports) {
  exports.Set("peerCredentials", Napi::Function::New(env, peerCredentials));
  exports.Set("sendDatagram", Napi::Function::New(env, sendDatagram));
  exports.Set("tryLockFile", Napi::Function::New(env, tryLockFile));
  exports.Set("exchangeNames", Napi::Function::New(env, exchangeNames));
  exports.Set("unlockFile", Napi::Function::New(env, unlockFile));
  exports.Set("trimHeap", Napi::Function::New(env, trimHeap));
  exports.Set("kernelFeatures", Napi::Function::New(env, kernelFeatures));
}
