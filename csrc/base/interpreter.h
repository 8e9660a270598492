#pragma once

#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <string>

namespace torch_tpu {

// A line of the user's code. Sites are never freed, so equal ones have one address.
struct Site {
  std::string file;
  int line = 0;
  // "file:line" of the library that the line has called into, if any.
  std::string inside;

  auto operator<=>(const Site&) const = default;
};

// The base class of what Ctrl-C throws. It is not a c10::Error, because nothing has failed.
struct Interruption {};

// The services of Python that the layers below the bindings need. The bindings fill them in.
struct Interpreter {
  // Throws an Interruption if the user has pressed Ctrl-C, and this is the main thread.
  void (*check_interrupt)() = [] {};
  void (*without_gil)(c10::function_ref<void()>) = [](c10::function_ref<void()> wait) { wait(); };
  // Returns the user's current line, or null on a thread that runs none of the user's code.
  const Site* (*find_site)() = []() -> const Site* { return nullptr; };
  // Replaces the line of status, if a user is watching. It may throw an Interruption.
  void (*show_status)(const std::string&) = [](const std::string& /*line*/) {};
  // Whether the user has called `torch.use_deterministic_algorithms(True)`.
  bool (*is_deterministic)() = [] { return false; };
};

inline Interpreter& interpreter() {
  static Interpreter instance;
  return instance;
}

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds kBetweenInterruptChecks(50);

// Returns whether the future is ready by the deadline. Ctrl-C ends the wait.
template <typename Future>
bool WaitUntil(const Future& future, Clock::time_point deadline = Clock::time_point::max()) {
  while (future.wait_until(std::min(deadline, Clock::now() + kBetweenInterruptChecks)) !=
         std::future_status::ready) {
    if (Clock::now() >= deadline) return false;
    interpreter().check_interrupt();
  }
  return true;
}

inline double Seconds(Clock::duration duration) {
  return std::chrono::duration<double>(duration).count();
}

}  // namespace torch_tpu
