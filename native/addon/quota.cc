#include "sys/quota/quota.h"

#include <napi.h>

#include <optional>
#include <string>
#include <vector>

#include "addon/background.h"
#include "addon/convert.h"
#include "addon/exports.h"
#include "addon/root_handle.h"
#include "ops/tracking.h"
#include "sys/error.h"

namespace {

namespace quota = sys::quota;
namespace tracking = ops::tracking;

Napi::Value textToJs(Napi::Env env, const std::string& text) {
  return Napi::String::New(env, text);
}

Napi::Value textsToJs(Napi::Env env, const std::vector<std::string>& texts) {
  return toArray(env, texts, textToJs);
}

Napi::Object stateToJs(Napi::Env env, const tracking::QuotaState& quota) {
  auto out = Napi::Object::New(env);
  out["counting"] = quota.state.counting;
  out["enforcing"] = quota.state.enforcing;
  out["errno"] = quota.error;
  return out;
}

Napi::Object countersToJs(Napi::Env env, const quota::Counters& counters) {
  auto out = Napi::Object::New(env);
  out["bytes"] = toNumber(env, counters.bytes);
  out["inodes"] = toNumber(env, counters.inodes);
  out["limitBytes"] = toNumber(env, counters.limitBytes);
  out["limitInodes"] = toNumber(env, counters.limitInodes);
  return out;
}

Napi::Object factsToJs(Napi::Env env, const tracking::Facts& facts) {
  auto out = Napi::Object::New(env);
  out["device"] = toNumber(env, facts.device);
  out["filesystem"] = facts.filesystem;
  out["inode"] = facts.inode;
  out["realPath"] = facts.realPath;
  out["statfs"] = filesystemToJs(env, facts.statfs);
  out["projectId"] = facts.project.id;
  out["inherits"] = facts.project.inherits;
  out["quota"] = stateToJs(env, facts.quota);
  if (facts.mark) out["mark"] = *facts.mark;
  if (facts.ownerMark) out["ownerMark"] = *facts.ownerMark;
  if (facts.parentProjectId) out["parentProjectId"] = *facts.parentProjectId;
  if (facts.counters) out["counters"] = countersToJs(env, *facts.counters);
  return out;
}

Napi::Object warningToJs(Napi::Env env, const quota::LimitWarning& warning) {
  auto out = Napi::Object::New(env);
  out["device"] = toNumber(env, warning.device);
  out["projectId"] = warning.projectId;
  out["resource"] = warning.inodes ? "inodes" : "bytes";
  return out;
}

int64_t integer(const Napi::Value& value) {
  return value.As<Napi::Number>().Int64Value();
}

// From the arguments (trustedPrefix, names, detached).
auto directoryOpener(const Napi::CallbackInfo& info) {
  return [prefix = bytesOf(info[0]), names = listOf(info[1]), detached = info[2].ToBoolean().Value()] {
    return tracking::openDirectory(prefix, names, detached);
  };
}

Napi::Value quotaState(const Napi::CallbackInfo& info) {
  return inBackground(
      info.Env(), [root = rootOf(info[0])] { return tracking::quotaStateOf(root->fd()); }, stateToJs);
}

Napi::Value projectFacts(const Napi::CallbackInfo& info) {
  return inBackground(
      info.Env(), [root = rootOf(info[0])] { return tracking::inspect(root->fd()); }, factsToJs);
}

Napi::Value projectFactsAt(const Napi::CallbackInfo& info) {
  return inBackground(
      info.Env(), [open = directoryOpener(info)] { return tracking::inspect(open()->fd()); }, factsToJs);
}

Napi::Value openDirectory(const Napi::CallbackInfo& info) {
  return inBackground(
      info.Env(),
      [open = directoryOpener(info)] {
        auto root = open();
        tracking::Facts facts = tracking::inspect(root->fd());
        return std::pair(std::move(root), std::move(facts));
      },
      [](Napi::Env env, auto& opened) {
        auto out = Napi::Object::New(env);
        out["handle"] = handleFor(env, std::move(opened.first));
        out["facts"] = factsToJs(env, opened.second);
        return out;
      });
}

template <auto Read, auto ToJs>
Napi::Value forEachPath(const Napi::CallbackInfo& info) {
  return inBackground(
      info.Env(),
      [paths = listOf(info[0])] {
        std::vector<decltype(Read(paths[0]))> results(paths.size());
        for (size_t at = 0; at < paths.size(); ++at) results[at] = Read(paths[at]);
        return results;
      },
      [](Napi::Env env, const auto& results) { return toArray(env, results, ToJs); });
}

Napi::Value readCounters(const Napi::CallbackInfo& info) {
  const auto given = info[1].As<Napi::Array>();
  std::vector<uint32_t> ids(given.Length());
  for (uint32_t at = 0; at < ids.size(); ++at) ids[at] = integer(given.Get(at));
  // `work` is moved, so that no copy keeps the root open on this thread.
  auto work = [root = rootOf(info[0]), ids = std::move(ids)] {
    std::vector<quota::Counters> counters(ids.size());
    for (size_t at = 0; at < ids.size(); ++at) {
      sys::check("quotactl", quota::readCounters(root->fd(), ids[at], counters[at]));
    }
    return counters;
  };
  return inBackground(info.Env(), std::move(work), [](Napi::Env env, const auto& counters) {
    return toArray(env, counters, countersToJs);
  });
}

Napi::Value setLimits(const Napi::CallbackInfo& info) {
  return inBackground(info.Env(), [root = rootOf(info[0]), id = integer(info[1]), bytes = integer(info[2]),
                                   inodes = integer(info[3])] {
    sys::check("quotactl", quota::setLimits(root->fd(), id, bytes, inodes));
  });
}

Napi::Value setMark(const Napi::CallbackInfo& info, const char* name) {
  std::optional<std::string> mark;
  if (!info[1].IsUndefined()) mark = info[1].As<Napi::String>();
  return inBackground(info.Env(),
                      [root = rootOf(info[0]), name, mark] { tracking::setMark(root->fd(), name, mark); });
}

Napi::Value setProjectMark(const Napi::CallbackInfo& info) {
  return setMark(info, tracking::kTaggingXattr);
}

Napi::Value setOwnerMark(const Napi::CallbackInfo& info) {
  return setMark(info, tracking::kOwnerXattr);
}

Napi::Value clearRootProject(const Napi::CallbackInfo& info) {
  return inBackground(info.Env(), [root = rootOf(info[0])] { tracking::clearProject(root->fd()); });
}

// These two never block.
Napi::Value openLimitWarnings(const Napi::CallbackInfo& info) {
  sys::Fd socket;
  if (const int error = quota::openLimitWarnings(socket)) {
    throw Napi::Error(info.Env(),
                      toJsError(info.Env(), std::make_exception_ptr(sys::Error("netlink", error))));
  }
  return Napi::Number::New(info.Env(), socket.release());
}

Napi::Value drainLimitWarnings(const Napi::CallbackInfo& info) {
  return toArray(info.Env(), quota::drainLimitWarnings(info[0].ToNumber().Int32Value()), warningToJs);
}

}  // namespace

void exportQuota(Napi::Env env, Napi::Object exports) {
  exports["quotaState"] = Napi::Function::New<quotaState>(env);
  exports["projectFacts"] = Napi::Function::New<projectFacts>(env);
  exports["projectFactsAt"] = Napi::Function::New<projectFactsAt>(env);
  exports["openDirectory"] = Napi::Function::New<openDirectory>(env);
  exports["stampsOf"] = Napi::Function::New<forEachPath<tracking::stampOf, textToJs>>(env);
  exports["subdirectoriesOf"] = Napi::Function::New<forEachPath<tracking::subdirectoriesOf, textsToJs>>(env);
  exports["readCounters"] = Napi::Function::New<readCounters>(env);
  exports["setLimits"] = Napi::Function::New<setLimits>(env);
  exports["setProjectMark"] = Napi::Function::New<setProjectMark>(env);
  exports["setOwnerMark"] = Napi::Function::New<setOwnerMark>(env);
  exports["clearRootProject"] = Napi::Function::New<clearRootProject>(env);
  exports["openLimitWarnings"] = Napi::Function::New<openLimitWarnings>(env);
  exports["drainLimitWarnings"] = Napi::Function::New<drainLimitWarnings>(env);
}
