// What stands between a call and the backing directory: the delay, the injected faults and the counters.
#pragma once
#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

class Weather {
 public:
  static constexpr int kHang = -1;
  static constexpr int kIgnore = -2;

  // Returns the errno that the call must fail with, kIgnore, or 0.
  int pass(std::string_view op, const std::string& path) {
    std::unique_lock lock(mutex_);
    Counter& counter = counters_[op];
    counter.enter();
    all_.enter();
    int error = takeFault(op, path);
    if (error == kHang) {
      ++hanging_;
      cleared_.wait(lock, [this, since = clearings_] { return clearings_ != since; });
      --hanging_;
      error = 0;
    }
    if (const unsigned delay = delayMicroseconds_) {
      lock.unlock();
      usleep(delay);
      lock.lock();
    }
    --counter.inFlight;
    --all_.inFlight;
    return error;
  }

  // Obeys one line, and answers with the counters as JSON:
  //   delay MICROSECONDS | clear | reset
  //   fault OP,OP ERRNO SKIP TIMES GLOB (ERRNO may be kHang or kIgnore; TIMES -1 is for ever)
  std::string command(const std::string& line) {
    const std::lock_guard lock(mutex_);
    std::istringstream words(line);
    std::string verb;
    words >> verb;
    if (verb == "delay") words >> delayMicroseconds_;
    if (verb == "fault") {
      Fault& fault = faults_.emplace_back();
      words >> fault.ops >> fault.error >> fault.skip >> fault.times >> std::ws;
      std::getline(words, fault.glob);
      fault.ops = "," + fault.ops + ",";
    }
    if (verb == "clear") {
      faults_.clear();
      ++clearings_;
      cleared_.notify_all();
    }
    if (verb == "reset") {
      for (auto& [op, counter] : counters_) counter.calls = counter.peak = 0;
      all_.calls = all_.peak = injected_ = 0;
    }
    return report();
  }

 private:
  struct Fault {
    std::string ops, glob;
    int error = 0;
    long skip = 0, times = 0;
  };

  struct Counter {
    long calls = 0, inFlight = 0, peak = 0;
    void enter() {
      ++calls;
      peak = std::max(peak, ++inFlight);
    }
  };

  int takeFault(std::string_view op, const std::string& path) {
    for (Fault& fault : faults_) {
      if (fault.times == 0 || fault.ops.find("," + std::string(op) + ",") == std::string::npos) continue;
      if (fnmatch(fault.glob.c_str(), path.c_str(), 0) != 0 || fault.skip-- > 0) continue;
      --fault.times;
      ++injected_;
      return fault.error;
    }
    return 0;
  }

  std::string report() const {
    std::ostringstream calls, peaks, json;
    calls << "\"all\":" << all_.calls;
    peaks << "\"all\":" << all_.peak;
    for (const auto& [op, counter] : counters_) {
      calls << ",\"" << op << "\":" << counter.calls;
      peaks << ",\"" << op << "\":" << counter.peak;
    }
    json << "{\"hanging\":" << hanging_ << ",\"injected\":" << injected_ << ",\"calls\":{" << calls.str()
         << "},\"peakInFlight\":{" << peaks.str() << "}}";
    return json.str();
  }

  std::mutex mutex_;
  std::condition_variable cleared_;
  std::vector<Fault> faults_;
  std::map<std::string_view, Counter> counters_;
  Counter all_;
  unsigned delayMicroseconds_ = 0;
  long clearings_ = 0, hanging_ = 0, injected_ = 0;
};
