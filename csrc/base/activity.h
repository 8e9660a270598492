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

// Records what the host spends its time on, for `torch.profiler` and `torch.tpu.explain`.
namespace torch_tpu {

// How many observers want source lines. Finding the user's source line (a Site) takes the GIL, so
// it happens only while this count is above zero.
inline std::atomic<int> site_watchers = 0;

inline const Site* CurrentSite() { return site_watchers > 0 ? interpreter().find_site() : nullptr; }

struct Note {
  std::string detail;
  std::string advice;
  // The source line to blame. Null means the current line.
  const Site* site = nullptr;
};

// Sums the counts and times of the spans that have notes, from all threads, for as long as it
// exists.
class Journal {
 public:
  // The source line, the span's name, and the note's detail and advice.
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

// Times a scope on one thread.
class Span {
 public:
  // This span is reported only to the profiler. `name` must be a string literal.
  explicit Span(const char* name);
  // This span is also reported to every Journal, minus the time of nested spans that have notes.
  // `describe` is called only if someone is watching.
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
