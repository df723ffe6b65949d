// Runs blocking work on the addon's own threads. libuv's four would all be lost to one dead mount.
#pragma once

#include <napi.h>

#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <type_traits>

// Carries calls from any thread to the JavaScript thread, and keeps the event loop alive until closed.
// Calls after the environment has ended are dropped.
class Mailbox {
 public:
  using Letter = std::function<void(Napi::Env)>;

  static std::shared_ptr<Mailbox> open(Napi::Env env, Napi::Function callback = {});
  void post(Letter letter);
  // Calls the function that the mailbox was opened with.
  void notify();
  void close();
  // Only on the JavaScript thread.
  void keepLoopAlive(Napi::Env env, bool keep);

 private:
  std::mutex mutex_;
  std::optional<Napi::ThreadSafeFunction> function_;
};

// A promise that any thread may settle, once. It keeps the event loop alive until then.
class Reply {
 public:
  explicit Reply(Napi::Env env);

  [[nodiscard]] Napi::Promise promise() const { return deferred_.Promise(); }
  void resolve(std::function<Napi::Value(Napi::Env)> value) const;
  void reject(const std::exception_ptr& error) const;

 private:
  Napi::Promise::Deferred deferred_;
  std::shared_ptr<Mailbox> mailbox_;
};

// Never queues behind other work. Throws sys::Error if no thread can be had.
void runOnSpareThread(std::function<void()> work);

// A sys::Error becomes an Error with `code` and `syscall`.
Napi::Value toJsError(Napi::Env env, const std::exception_ptr& error);
const char* errnoName(int code);

// Resolves to `toJs(env, work())`. What `work` captured is released, off the event loop, before that.
template <typename Work, typename ToJs>
Napi::Promise inBackground(Napi::Env env, Work work, ToJs toJs) {
  const Reply reply(env);
  try {
    runOnSpareThread([=, held = std::make_shared<std::optional<Work>>(std::move(work))] {
      try {
        const auto result = std::make_shared<std::invoke_result_t<Work&>>((**held)());
        held->reset();
        reply.resolve([=](Napi::Env env) { return toJs(env, *result); });
      } catch (...) {
        held->reset();
        reply.reject(std::current_exception());
      }
    });
  } catch (...) {
    reply.reject(std::current_exception());
  }
  return reply.promise();
}

// The same for work with no result.
template <typename Work>
Napi::Promise inBackground(Napi::Env env, Work work) {
  return inBackground(
      env,
      [work = std::move(work)]() mutable {
        work();
        return true;
      },
      [](Napi::Env env, bool /*done*/) { return env.Undefined(); });
}
