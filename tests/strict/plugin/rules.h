#pragma once

#include <pjrt_c_api.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <map>
#include <mutex>
#include <optional>
#include <string>

// Failures from broken rules, injected failures, and the counters that tests read and set.
namespace strict {

// XLA's CPU plugin, which does the work.
inline const PJRT_Api* cpu = nullptr;

struct Failure {
  PJRT_Error_Code code;
  std::string message;
};

// Tests reach these through `strict_numbers`. tests/strict_plugin.py repeats the fields.
struct Numbers {
  std::atomic<int64_t> violations = 0;
  std::atomic<int64_t> live_errors = 0;
  std::atomic<int64_t> live_events = 0;
  std::atomic<int64_t> live_buffers = 0;
  std::atomic<int64_t> live_executables = 0;
  // The sum over all devices.
  std::atomic<int64_t> bytes_in_use = 0;
  // The most that one device holds now, and the most that one device has held.
  std::atomic<int64_t> fullest_bytes_in_use = 0;
  std::atomic<int64_t> fullest_peak_bytes = 0;
  // The memory of each device.
  std::atomic<int64_t> bytes_limit = int64_t{8} << 30;
  // How late each piece of a device's work starts, and how long a compilation takes at least.
  std::atomic<int64_t> delay_microseconds = 100;
  std::atomic<int64_t> compile_microseconds = 0;
  // Each call of the chosen kind counts this down, and the call that reaches zero fails.
  std::atomic<int64_t> calls_until_fault = 0;
};
inline Numbers numbers;

// A caller might hide the error, so the violation is counted too.
inline void Require(bool condition, const std::string& rule) {
  if (condition) return;
  ++numbers.violations;
  std::fprintf(stderr, "strict plugin: %s\n", rule.c_str());
  throw Failure{PJRT_Error_Code_INVALID_ARGUMENT, rule};
}

template <std::atomic<int64_t> Numbers::* kCount>
struct Counted {
  Counted() { ++(numbers.*kCount); }
  Counted(const Counted&) = delete;
  Counted& operator=(const Counted&) = delete;
  ~Counted() { --(numbers.*kCount); }
};

struct Error {
  Failure failure;
  Counted<&Numbers::live_errors> counted;
};

inline PJRT_Error* NewError(const Failure& failure) {
  return reinterpret_cast<PJRT_Error*>(new Error{failure});
}

// Throws the CPU plugin's error as a Failure.
inline void Check(PJRT_Error* error) {
  if (!error) return;
  PJRT_Error_Message_Args text{.struct_size = PJRT_Error_Message_Args_STRUCT_SIZE, .error = error};
  PJRT_Error_GetCode_Args kind{.struct_size = PJRT_Error_GetCode_Args_STRUCT_SIZE, .error = error};
  PJRT_Error_Destroy_Args end{.struct_size = PJRT_Error_Destroy_Args_STRUCT_SIZE, .error = error};
  cpu->PJRT_Error_Message(&text);
  cpu->PJRT_Error_GetCode(&kind);
  std::string message(text.message, text.message_size);
  cpu->PJRT_Error_Destroy(&end);
  throw Failure{kind.code, message};
}

template <typename Args>
Args Call(PJRT_Error* (*entry)(Args*), Args args) {
  Check(entry(&args));
  return args;
}

#define CPU_CALL(name, ...) \
  Call(cpu->PJRT_##name,    \
       PJRT_##name##_Args{.struct_size = PJRT_##name##_Args_STRUCT_SIZE, __VA_ARGS__})

struct Faults {
  std::mutex mutex;
  std::string chosen;
  // Every kind of call that has been made, each followed by a space.
  std::string seen = " ";
};
inline Faults& faults = *new Faults;

inline void MaybeFail(const std::string& kind) {
  std::scoped_lock lock(faults.mutex);
  if (faults.seen.find(" " + kind + " ") == std::string::npos) faults.seen += kind + " ";
  if (kind == faults.chosen && --numbers.calls_until_fault == 0)
    throw Failure{PJRT_Error_Code_INTERNAL, "an injected failure of " + kind};
}

// A share of one device's memory.
class Memory {
 public:
  Memory(const PJRT_Device* device, int64_t bytes) : device_(device), bytes_(bytes) {
    std::scoped_lock lock(mutex_);
    if (in_use_[device] + bytes > numbers.bytes_limit)
      throw Failure{PJRT_Error_Code_RESOURCE_EXHAUSTED,
                    "no room for " + std::to_string(bytes) + " bytes"};
    Count(bytes);
  }
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory() {
    std::scoped_lock lock(mutex_);
    Count(-bytes_);
  }

  static int64_t InUse(const PJRT_Device* device) {
    std::scoped_lock lock(mutex_);
    return in_use_[device];
  }

  static void ResetPeak() {
    std::scoped_lock lock(mutex_);
    numbers.fullest_peak_bytes = numbers.fullest_bytes_in_use.load();
  }

 private:
  void Count(int64_t change) const {
    in_use_[device_] += change;
    numbers.bytes_in_use += change;
    int64_t most = 0;
    for (auto [device, bytes] : in_use_) most = std::max(most, bytes);
    numbers.fullest_bytes_in_use = most;
    if (most > numbers.fullest_peak_bytes) numbers.fullest_peak_bytes = most;
  }

  static inline std::mutex mutex_;
  static inline auto& in_use_ = *new std::map<const PJRT_Device*, int64_t>;

  const PJRT_Device* device_;
  int64_t bytes_;
};

}  // namespace strict
