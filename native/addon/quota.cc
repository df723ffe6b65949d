#include "sys/quota.h"

#include <napi.h>

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "addon/background.h"
#include "addon/convert.h"
#include "addon/exports.h"
#include "addon/root_handle.h"
#include "sys/error.h"

namespace {

namespace quota = sys::quota;

struct ProjectFacts {
  quota::Directory directory;
  quota::State state;
  std::optional<uint32_t> parentProjectId;
  std::optional<quota::Counters> counters;
};
using DirectoryOrErrno = std::variant<quota::Directory, int>;

Napi::Object convert(Napi::Env env, const quota::State& state) {
  auto object = Napi::Object::New(env);
  object["counting"] = state.counting;
  object["enforcing"] = state.enforcing;
  object["errno"] = state.error;
  return object;
}

Napi::Object convert(Napi::Env env, const quota::Counters& counters) {
  auto object = Napi::Object::New(env);
  object["bytes"] = static_cast<double>(counters.bytes);
  object["inodes"] = static_cast<double>(counters.inodes);
  object["limitBytes"] = static_cast<double>(counters.limitBytes);
  object["limitInodes"] = static_cast<double>(counters.limitInodes);
  object["hasSoftLimit"] = counters.hasSoftLimit;
  return object;
}

Napi::Object convert(Napi::Env env, const quota::Directory& directory) {
  auto object = Napi::Object::New(env);
  object["device"] = static_cast<double>(directory.device);
  object["filesystem"] = directory.filesystem;
  object["inode"] = directory.inode;
  object["projectId"] = directory.projectId;
  object["inherits"] = directory.inherits;
  if (directory.mark) object["mark"] = *directory.mark;
  return object;
}

Napi::Value convert(Napi::Env env, const DirectoryOrErrno& found) {
  if (const int* code = std::get_if<int>(&found)) return Napi::Number::New(env, *code);
  return convert(env, std::get<quota::Directory>(found));
}

Napi::Object convert(Napi::Env env, const ProjectFacts& facts) {
  auto object = convert(env, facts.directory);
  object["quota"] = convert(env, facts.state);
  if (facts.parentProjectId) object["parentProjectId"] = *facts.parentProjectId;
  if (facts.counters) object["counters"] = convert(env, *facts.counters);
  return object;
}

Napi::Object convert(Napi::Env env, const quota::LimitWarning& warning) {
  auto object = Napi::Object::New(env);
  object["device"] = static_cast<double>(warning.device);
  object["projectId"] = warning.projectId;
  object["resource"] = warning.inodes ? "inodes" : "bytes";
  return object;
}

template <typename T>
Napi::Array convert(Napi::Env env, const std::vector<T>& items) {
  auto array = Napi::Array::New(env, items.size());
  for (uint32_t at = 0; at < items.size(); ++at) array[at] = convert(env, items[at]);
  return array;
}

constexpr auto converted = [](Napi::Env env, const auto& value) { return convert(env, value); };

int64_t integer(const Napi::Value& value) {
  return value.As<Napi::Number>().Int64Value();
}

ProjectFacts factsOf(int fd) {
  ProjectFacts facts{quota::describe(fd), quota::state(fd), std::nullopt, std::nullopt};
  if (!facts.state.counting || facts.directory.projectId == 0) return facts;
  try {
    facts.counters = quota::counters(fd, facts.directory.projectId);
  } catch (const sys::Error& error) {
    if (error.code != EPERM) throw;
    return facts;
  }
  facts.parentProjectId = quota::parentProjectId(fd);
  return facts;
}

Napi::Value quotaState(const Napi::CallbackInfo& info) {
  return inBackground(
      info.Env(), [root = rootOf(info[0])] { return quota::state(root->fd()); }, converted);
}

Napi::Value projectFacts(const Napi::CallbackInfo& info) {
  return inBackground(
      info.Env(), [root = rootOf(info[0])] { return factsOf(root->fd()); }, converted);
}

Napi::Value projectFactsAt(const Napi::CallbackInfo& info) {
  const auto work = [prefix = bytesOf(info[0]), names = listOf(info[1])] {
    return factsOf(ops::Root(prefix, names).fd());
  };
  return inBackground(info.Env(), work, converted);
}

Napi::Value describeDirectories(const Napi::CallbackInfo& info) {
  const auto work = [paths = listOf(info[0])] {
    std::vector<DirectoryOrErrno> found(paths.size());
    for (size_t at = 0; at < paths.size(); ++at) {
      try {
        found[at] = quota::describe(paths[at]);
      } catch (const sys::Error& error) {
        found[at] = error.code;
      }
    }
    return found;
  };
  return inBackground(info.Env(), work, converted);
}

Napi::Value readCounters(const Napi::CallbackInfo& info) {
  const auto given = info[1].As<Napi::Array>();
  std::vector<uint32_t> ids(given.Length());
  for (uint32_t at = 0; at < ids.size(); ++at) ids[at] = integer(given.Get(at));
  // `work` is moved, so that no copy keeps the root open on this thread.
  auto work = [root = rootOf(info[0]), ids = std::move(ids)] {
    std::vector<quota::Counters> counters(ids.size());
    for (size_t at = 0; at < ids.size(); ++at) counters[at] = quota::counters(root->fd(), ids[at]);
    return counters;
  };
  return inBackground(info.Env(), std::move(work), converted);
}

Napi::Value setLimits(const Napi::CallbackInfo& info) {
  return inBackground(info.Env(),
                      [root = rootOf(info[0]), id = integer(info[1]), bytes = integer(info[2]),
                       inodes = integer(info[3])] { quota::setLimits(root->fd(), id, bytes, inodes); });
}

Napi::Value setProjectMark(const Napi::CallbackInfo& info) {
  std::optional<std::string> mark;
  if (!info[1].IsUndefined()) mark = info[1].As<Napi::String>();
  return inBackground(info.Env(), [root = rootOf(info[0]), mark] { quota::setMark(root->fd(), mark); });
}

Napi::Value clearRootProject(const Napi::CallbackInfo& info) {
  return inBackground(info.Env(), [root = rootOf(info[0])] { quota::clearProject(root->fd()); });
}

// For calls that never block. `call` gets the descriptor that is the first argument, if there is one.
template <typename Call>
Napi::Function immediate(Napi::Env env, Call call) {
  return Napi::Function::New(env, [call](const Napi::CallbackInfo& info) -> Napi::Value {
    const int fd = info.Length() > 0 ? info[0].As<Napi::Number>().Int32Value() : -1;
    try {
      return Napi::Value::From(info.Env(), call(info.Env(), fd));
    } catch (const sys::Error&) {
      throw Napi::Error(info.Env(), toJsError(info.Env(), std::current_exception()));
    }
  });
}

}  // namespace

void exportQuota(Napi::Env env, Napi::Object exports) {
  exports["quotaState"] = Napi::Function::New<quotaState>(env);
  exports["projectFacts"] = Napi::Function::New<projectFacts>(env);
  exports["projectFactsAt"] = Napi::Function::New<projectFactsAt>(env);
  exports["describeDirectories"] = Napi::Function::New<describeDirectories>(env);
  exports["readCounters"] = Napi::Function::New<readCounters>(env);
  exports["setLimits"] = Napi::Function::New<setLimits>(env);
  exports["setProjectMark"] = Napi::Function::New<setProjectMark>(env);
  exports["clearRootProject"] = Napi::Function::New<clearRootProject>(env);
  exports["tryLockFile"] = immediate(env, [](Napi::Env, int fd) { return quota::tryLock(fd); });
  exports["unlockFile"] = immediate(env, [](Napi::Env env, int fd) {
    quota::unlock(fd);
    return env.Undefined();
  });
  exports["openLimitWarnings"] = immediate(env, [](Napi::Env, int) { return quota::openLimitWarnings(); });
  exports["drainLimitWarnings"] =
      immediate(env, [](Napi::Env env, int fd) { return convert(env, quota::drainLimitWarnings(fd)); });
}
