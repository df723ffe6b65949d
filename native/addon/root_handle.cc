#include "addon/root_handle.h"

#include "addon/background.h"
#include "addon/convert.h"
#include "addon/exports.h"
#include "sys/error.h"

namespace {

using RootPointer = std::shared_ptr<ops::Root>;
constexpr napi_type_tag kRootTag = {0x766f6c7265616479, 0x726f6f7468616e64};

RootPointer& slotOf(const Napi::Value& handle) {
  if (!handle.IsExternal() || !handle.As<Napi::External<RootPointer>>().CheckTypeTag(&kRootTag)) {
    throw Napi::TypeError::New(handle.Env(), "not the handle of a root");
  }
  return *handle.As<Napi::External<RootPointer>>().Data();
}

Napi::Value latin1(Napi::Env env, const std::string& bytes) {
  napi_value text = nullptr;
  NAPI_THROW_IF_FAILED(env, napi_create_string_latin1(env, bytes.data(), bytes.size(), &text), {});
  return {env, text};
}

Napi::Value ancestorToJs(Napi::Env env, const ops::AncestorFacts& ancestor) {
  auto out = Napi::Object::New(env);
  out["levels"] = toNumber(env, ancestor.levels);
  out["ino"] = Napi::BigInt::New(env, ancestor.stat.id.ino);
  out["bornNs"] = Napi::BigInt::New(env, ancestor.stat.bornNs);
  out["filesystemId"] = latin1(env, ancestor.filesystemId);
  return out;
}

Napi::Object factsToJs(Napi::Env env, const ops::RootFacts& facts) {
  auto out = Napi::Object::New(env);
  out["dev"] = Napi::BigInt::New(env, facts.stat.id.dev);
  out["ino"] = Napi::BigInt::New(env, facts.stat.id.ino);
  out["bornNs"] = Napi::BigInt::New(env, facts.stat.bornNs);
  out["mountId"] = toNumber(env, facts.stat.mountId);
  out["mode"] = facts.stat.mode;
  out["uid"] = facts.stat.uid;
  out["gid"] = facts.stat.gid;
  out["isDirectory"] = facts.stat.isDirectory();
  out["isMountRoot"] = facts.stat.isMountRoot;
  out["readOnly"] = facts.filesystem.readOnly;
  out["statfs"] = filesystemToJs(env, facts.filesystem);
  out["filesystemId"] = latin1(env, facts.filesystem.lastingId);
  out["realPath"] = toBuffer(env, facts.realPath);
  const auto& [mount, views, hasMountsBelow] = facts.surroundings;
  if (mount) out["mountinfo"] = latin1(env, mount->line);
  out["spellings"] = toArray(env, views, [](Napi::Env env, auto& view) { return latin1(env, view.path); });
  out["hasWiderMount"] = mount && !views.empty() && views.front().mount.root != mount->root;
  out["hasMountsBelow"] = hasMountsBelow;
  out["ancestors"] = toArray(env, facts.ancestors, ancestorToJs);
  out["marksAbove"] = toArray(env, facts.marksAbove, latin1);
  out["otherWriters"] = toArray(env, facts.otherWriters, latin1);
  if (facts.label) out["label"] = latin1(env, *facts.label);
  if (facts.labelError != 0) out["labelError"] = errnoName(facts.labelError);
  if (facts.mark) out["mark"] = latin1(env, *facts.mark);
  out["hasNamedAcl"] = facts.hasNamedAcl;
  if (facts.lastMapping) out["lastMapping"] = latin1(env, *facts.lastMapping);
  if (facts.markError != 0) out["markError"] = errnoName(facts.markError);
  if (facts.sharedMark) out["sharedMark"] = latin1(env, *facts.sharedMark);
  if (facts.sharedMarkError != 0) out["sharedMarkError"] = errnoName(facts.sharedMarkError);
  if (facts.sharedWriter) out["sharedWriter"] = latin1(env, *facts.sharedWriter);
  return out;
}

Napi::Value openRoot(const Napi::CallbackInfo& info) {
  return inBackground(
      info.Env(),
      [prefix = bytesOf(info[0]), names = listOf(info[1])] {
        auto root = std::make_shared<ops::Root>(prefix, names);
        ops::RootFacts facts = root->inspect();
        return std::pair(std::move(root), std::move(facts));
      },
      [](Napi::Env env, auto& opened) {
        auto out = Napi::Object::New(env);
        out["handle"] = handleFor(env, std::move(opened.first));
        out["facts"] = factsToJs(env, opened.second);
        return out;
      });
}

Napi::Value inspectRoot(const Napi::CallbackInfo& info) {
  return inBackground(
      info.Env(), [root = rootOf(info[0])] { return root->inspect(); }, factsToJs);
}

Napi::Value lockRoot(const Napi::CallbackInfo& info) {
  return inBackground(
      info.Env(), [root = rootOf(info[0])] { return root->lock(); }, factsToJs);
}

std::optional<std::string> optionalBytesOf(const Napi::Value& value) {
  return value.IsUndefined() ? std::nullopt : std::optional(bytesOf(value));
}

Napi::Value setSharedMark(const Napi::CallbackInfo& info) {
  return inBackground(
      info.Env(), [root = rootOf(info[0]), mark = optionalBytesOf(info[1])] { root->setSharedMark(mark); });
}

Napi::Value swapSharedWriter(const Napi::CallbackInfo& info) {
  return inBackground(
      info.Env(),
      [root = rootOf(info[0]), writer = optionalBytesOf(info[1])] { return root->swapSharedWriter(writer); },
      [](Napi::Env env, auto& previous) { return previous ? latin1(env, *previous) : env.Undefined(); });
}

Napi::Value setMark(const Napi::CallbackInfo& info) {
  return inBackground(info.Env(), [root = rootOf(info[0]), mark = bytesOf(info[1])] { root->setMark(mark); });
}

Napi::Value syncFilesystem(const Napi::CallbackInfo& info) {
  return inBackground(info.Env(),
                      [root = rootOf(info[0])] { sys::check("syncfs", sys::syncFilesystem(root->fd())); });
}

template <auto Method>
Napi::Value call(const Napi::CallbackInfo& info) {
  return inBackground(info.Env(), [root = rootOf(info[0])] { (*root.*Method)(); });
}

// Even a close can block on a dead mount.
Napi::Value closeRoot(const Napi::CallbackInfo& info) {
  return inBackground(info.Env(),
                      [root = std::exchange(slotOf(info[0]), nullptr)]() mutable { root.reset(); });
}

}  // namespace

Napi::Object filesystemToJs(Napi::Env env, const sys::FilesystemStat& filesystem) {
  auto out = Napi::Object::New(env);
  out["blockSize"] = toNumber(env, filesystem.blockSize);
  out["blocks"] = toNumber(env, filesystem.blocks);
  out["freeBlocks"] = toNumber(env, filesystem.freeBlocks);
  out["availableBlocks"] = toNumber(env, filesystem.availableBlocks);
  out["inodes"] = toNumber(env, filesystem.inodes);
  out["freeInodes"] = toNumber(env, filesystem.freeInodes);
  return out;
}

Napi::Value handleFor(Napi::Env env, std::shared_ptr<ops::Root> root) {
  auto handle = Napi::External<RootPointer>::New(env, new RootPointer(std::move(root)),
                                                 [](Napi::Env, RootPointer* slot) { delete slot; });
  handle.TypeTag(&kRootTag);
  return handle;
}

std::shared_ptr<ops::Root> rootOf(const Napi::Value& handle) {
  const RootPointer& root = slotOf(handle);
  if (!root) throw Napi::Error::New(handle.Env(), "the root is closed");
  return root;
}

void exportRoot(Napi::Env env, Napi::Object exports) {
  exports["openRoot"] = Napi::Function::New<openRoot>(env);
  exports["inspectRoot"] = Napi::Function::New<inspectRoot>(env);
  exports["lockRoot"] = Napi::Function::New<lockRoot>(env);
  exports["unlockRoot"] = Napi::Function::New<call<&ops::Root::unlock>>(env);
  exports["setMark"] = Napi::Function::New<setMark>(env);
  exports["clearMark"] = Napi::Function::New<call<&ops::Root::clearMark>>(env);
  exports["setSharedMark"] = Napi::Function::New<setSharedMark>(env);
  exports["swapSharedWriter"] = Napi::Function::New<swapSharedWriter>(env);
  exports["dropSetgid"] = Napi::Function::New<call<&ops::Root::dropSetgid>>(env);
  exports["syncFilesystem"] = Napi::Function::New<syncFilesystem>(env);
  exports["closeRoot"] = Napi::Function::New<closeRoot>(env);
}
