#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <tuple>

#include "base/interpreter.h"

namespace at {
struct RecordFunction;
}

// What the host spends its time on, for `torch.profiler` and `torch.tpu.explain`.
namespace torch_tpu {

// Finding a site takes the GIL, so it happens only while this count is above zero.
inline std::atomic<int> site_watchers = 0;

inline const Site* CurrentSite() { return site_watchers > 0 ? interpreter().find_site() : nullptr; }

struct Note {
  std::string detail;
  std::string advice;
  // If another line than the current one is to blame.
  const Site* site = nullptr;
};

// Totals the spans of all threads that have notes, for as long as it exists.
class Journal {
 public:
  // Site, name, detail and advice.
  using Key = std::tuple<const Site*, std::string, std::string, std::string>;
  struct Total {
    int64_t count = 0;
    double seconds = 0;
  };

  Journal();
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;
  ~Journal();

  static void Add(const char* name, const Note& note, double seconds = 0);
  std::map<Key, Total> Totals() const;

 private:
  std::map<Key, Total> totals_;
};

// A stretch of one thread's time.
class Span {
 public:
  // Only for the profiler. `name` must be a literal.
  explicit Span(const char* name);
  // For journals too, which get its time without that of the noted spans within it.
  Span(const char* name, c10::function_ref<Note()> describe);
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span();

 private:
  const char* name_;
  std::unique_ptr<at::RecordFunction> profiled_;
  std::optional<Note> note_;
  Span* enclosing_ = nullptr;
  Clock::time_point start_;
  Clock::duration within_{};
};

}  // namespace torch_tpu
