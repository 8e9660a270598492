#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>

namespace torch_tpu {

// What `torch.tpu.metrics()` reports.
struct Metrics {
  std::atomic<int64_t> compilations = 0;
  std::atomic<double> compile_seconds = 0;
  std::atomic<int64_t> cache_hits = 0;
  std::atomic<int64_t> disk_cache_hits = 0;
  std::atomic<int64_t> executions = 0;
  std::atomic<int64_t> bytes_to_device = 0;
  std::atomic<int64_t> bytes_to_host = 0;
  std::atomic<int64_t> padding_failures = 0;
  std::atomic<int64_t> collectives = 0;
  std::atomic<int64_t> host_meetings = 0;

  std::mutex fallbacks_mutex;
  std::map<std::string, int64_t> cpu_fallbacks;

  void Reset() {
    compilations = cache_hits = disk_cache_hits = executions = 0;
    bytes_to_device = bytes_to_host = padding_failures = 0;
    collectives = host_meetings = 0;
    compile_seconds = 0;
    std::scoped_lock lock(fallbacks_mutex);
    cpu_fallbacks.clear();
  }
};

inline Metrics& metrics() {
  static auto& instance = *new Metrics;  // Never destroyed: other threads outlive main.
  return instance;
}

// A count of bytes and its high-water mark.
class Gauge {
 public:
  void Add(int64_t bytes) { Touch(current_ += bytes); }
  void Subtract(int64_t bytes) { current_ -= bytes; }
  void Touch(int64_t level) {
    int64_t peak = peak_;
    while (level > peak && !peak_.compare_exchange_weak(peak, level)) {
    }
  }
  void ResetPeak() { peak_ = current(); }
  int64_t current() const { return current_; }
  int64_t peak() const { return peak_; }

 private:
  std::atomic<int64_t> current_ = 0;
  std::atomic<int64_t> peak_ = 0;
};

}  // namespace torch_tpu
