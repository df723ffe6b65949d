#include "addon/background.h"

#include <pthread.h>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <system_error>
#include <thread>

#include "ops/root/root.h"
#include "sys/error.h"

namespace {

class SpareThreads {
 public:
  void run(std::function<void()> work) {
    std::unique_lock lock(mutex_);
    const bool someoneIsIdle = idle_ > waiting_.size();
    if (someoneIsIdle) waiting_.push_back(std::exchange(work, nullptr));
    // First, or the thread would wake only to wait for the lock.
    lock.unlock();
    if (someoneIsIdle) return arrived_.notify_one();
    try {
      std::thread([this, work = std::move(work)]() mutable { serve(std::move(work)); }).detach();
    } catch (const std::system_error&) {
      throw sys::Error("thread", EAGAIN);
    }
  }

 private:
  void serve(std::function<void()> work) {
    constexpr std::chrono::seconds kIdleLife(2);
    pthread_setname_np(pthread_self(), "volready-call");
    for (;;) {
      std::exchange(work, nullptr)();
      std::unique_lock lock(mutex_);
      ++idle_;
      const bool hasWork = arrived_.wait_for(lock, kIdleLife, [this] { return !waiting_.empty(); });
      --idle_;
      if (!hasWork) return;
      work = std::move(waiting_.front());
      waiting_.pop_front();
    }
  }

  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<std::function<void()>> waiting_;
  size_t idle_ = 0;
};

Napi::Object systemError(Napi::Env env, const char* op, int code) {
  const std::string message =
      std::string(op) + ": " + std::generic_category().message(code) + " (" + errnoName(code) + ")";
  Napi::Object error = Napi::Error::New(env, message).Value();
  error["code"] = errnoName(code);
  error["syscall"] = op;
  return error;
}

// An environment's replies share a mailbox, since opening one costs more than most calls do.
struct Replies {
  std::shared_ptr<Mailbox> mailbox;
  size_t awaited = 0;

  static Replies& of(Napi::Env env) {
    if (env.GetInstanceData<Replies>() == nullptr) env.SetInstanceData(new Replies{Mailbox::open(env)});
    return *env.GetInstanceData<Replies>();
  }

  void expect(Napi::Env env) {
    if (awaited++ == 0) mailbox->keepLoopAlive(env, true);
  }

  void receive(Napi::Env env) {
    if (--awaited == 0) mailbox->keepLoopAlive(env, false);
  }
};

}  // namespace

std::shared_ptr<Mailbox> Mailbox::open(Napi::Env env, Napi::Function callback) {
  auto mailbox = std::make_shared<Mailbox>();
  mailbox->function_ = Napi::ThreadSafeFunction::New(env, callback, "volready", 0, 1, [mailbox](Napi::Env) {
    const std::lock_guard lock(mailbox->mutex_);
    mailbox->function_.reset();
  });
  return mailbox;
}

void Mailbox::post(Letter letter) {
  const std::lock_guard lock(mutex_);
  if (!function_) return;
  const auto deliver = [letter = std::move(letter)](Napi::Env env, Napi::Function) {
    try {
      letter(env);
    } catch (const Napi::Error&) {
      // Only a worker that is being terminated refuses to settle a promise, and nobody is left to tell.
    }
  };
  if (function_->NonBlockingCall(deliver) == napi_closing) function_.reset();
}

void Mailbox::notify() {
  const std::lock_guard lock(mutex_);
  if (function_ && function_->NonBlockingCall() == napi_closing) function_.reset();
}

void Mailbox::close() {
  const std::lock_guard lock(mutex_);
  if (function_) function_->Release();
  function_.reset();
}

void Mailbox::keepLoopAlive(Napi::Env env, bool keep) {
  const std::lock_guard lock(mutex_);
  if (!function_) return;
  if (keep) {
    function_->Ref(env);
  } else {
    function_->Unref(env);
  }
}

Reply::Reply(Napi::Env env) : deferred_(env), mailbox_(Replies::of(env).mailbox) {
  Replies::of(env).expect(env);
}

void Reply::resolve(std::function<Napi::Value(Napi::Env)> value) const {
  mailbox_->post([deferred = deferred_, value = std::move(value)](Napi::Env env) {
    Replies::of(env).receive(env);
    deferred.Resolve(value(env));
  });
}

void Reply::reject(const std::exception_ptr& error) const {
  mailbox_->post([deferred = deferred_, error](Napi::Env env) {
    Replies::of(env).receive(env);
    deferred.Reject(toJsError(env, error));
  });
}

void runOnSpareThread(std::function<void()> work) {
  // Never freed: its threads may still be running while the process exits.
  static auto* const threads = new SpareThreads;
  threads->run(std::move(work));
}

const char* errnoName(int code) {
  const char* name = strerrorname_np(code);
  return name != nullptr ? name : "EUNKNOWN";
}

Napi::Value toJsError(Napi::Env env, const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const sys::Error& failed) {
    return systemError(env, failed.op, failed.code);
  } catch (const ops::SymlinkInPath& symlink) {
    Napi::Object result = systemError(env, "open", ELOOP);
    result["symlinkIndex"] = static_cast<double>(symlink.index);
    result["symlinkTarget"] = Napi::Buffer<char>::Copy(env, symlink.target.data(), symlink.target.size());
    return result;
  } catch (const std::bad_alloc&) {
    return systemError(env, "allocate", ENOMEM);
  } catch (const std::exception& other) {
    return Napi::Error::New(env, other.what()).Value();
  }
}
