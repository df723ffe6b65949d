// Looks below a root without walking all of it.
#include <algorithm>

#include "addon/background.h"
#include "addon/convert.h"
#include "addon/exports.h"
#include "addon/root_handle.h"
#include "survey/sample.h"
#include "sys/open.h"

namespace {

Napi::Value risksToJs(Napi::Env env, const survey::Sample& sample, survey::Risk risk) {
  const survey::RiskList& list = sample.risks.at(static_cast<size_t>(risk));
  auto out = Napi::Object::New(env);
  out["count"] = toNumber(env, list.count);
  out["paths"] = toArray(env, list.paths, toBuffer);
  return out;
}

Napi::Value classToJs(Napi::Env env, const survey::EntryClass& entries) {
  auto out = Napi::Object::New(env);
  out["uid"] = entries.uid;
  out["gid"] = entries.gid;
  out["mode"] = entries.mode;
  out["isDirectory"] = entries.isDirectory;
  out["count"] = toNumber(env, entries.count);
  out["example"] = toBuffer(env, entries.example);
  return out;
}

Napi::Value sampleToJs(Napi::Env env, const survey::Sample& sample) {
  auto risks = Napi::Object::New(env);
  risks["private-directory"] = risksToJs(env, sample, survey::Risk::kPrivateDirectory);
  risks["private-file"] = risksToJs(env, sample, survey::Risk::kPrivateFile);
  risks["private-to-root"] = risksToJs(env, sample, survey::Risk::kPrivateToRoot);
  risks["immutable"] = risksToJs(env, sample, survey::Risk::kImmutable);
  risks["outside-link"] = risksToJs(env, sample, survey::Risk::kOutsideLink);
  risks["outside-symlink"] = risksToJs(env, sample, survey::Risk::kOutsideSymlink);

  auto out = Napi::Object::New(env);
  out["complete"] = sample.complete;
  out["entries"] = sample.entries;
  out["directories"] = sample.directories;
  out["directoriesWithBlocks"] = sample.directoriesWithBlocks;
  out["listed"] = toNumber(env, sample.listed);
  out["listSeconds"] = sample.listSeconds;
  out["statted"] = toNumber(env, sample.statted);
  out["statSeconds"] = sample.statSeconds;
  out["unreadable"] = toNumber(env, sample.unreadable);
  out["cachedStatSeconds"] = sample.cachedStatSeconds;
  out["freshStatSeconds"] = sample.freshStatSeconds;
  out["risks"] = risks;
  out["classes"] = toArray(env, sample.classes, classToJs);
  return out;
}

// sampleTree(root, seconds)
Napi::Value sampleTree(const Napi::CallbackInfo& info) {
  const std::chrono::duration<double> budget(info[1].As<Napi::Number>().DoubleValue());
  return inBackground(
      info.Env(), [root = rootOf(info[0]), budget] { return survey::sampleTree(root->fd(), budget); },
      sampleToJs);
}

// As a walk would see it, so a path through a symlink leads nowhere.
bool leadsNowhere(int directory, const std::string& path) {
  const size_t slash = path.find('/');
  const std::string name = path.substr(0, slash);
  sys::Stat stat;
  if (slash == std::string::npos) {
    return sys::stat(sys::Target::named(directory, name.c_str()), stat, sys::Freshness::kCached) == ENOENT;
  }
  sys::Fd below;
  const int error = sys::openDirectory(directory, name.c_str(), below);
  if (error != 0) return error == ENOENT || error == ENOTDIR || error == ELOOP;
  return leadsNowhere(below.get(), path.substr(slash + 1));
}

// absentPaths(root, normalised relative paths)
Napi::Value absentPaths(const Napi::CallbackInfo& info) {
  auto find = [root = rootOf(info[0]), paths = listOf(info[1])]() mutable {
    std::erase_if(paths, [&](const std::string& path) { return !leadsNowhere(root->fd(), path); });
    return paths;
  };
  return inBackground(info.Env(), std::move(find), [](Napi::Env env, const std::vector<std::string>& paths) {
    return toArray(env, paths, toBuffer);
  });
}

}  // namespace

void exportPeek(Napi::Env env, Napi::Object exports) {
  exports["sampleTree"] = Napi::Function::New<sampleTree>(env);
  exports["absentPaths"] = Napi::Function::New<absentPaths>(env);
}
