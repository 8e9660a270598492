#include "base/activity.h"

#include <ATen/record_function.h>

#include <mutex>
#include <set>

namespace torch_tpu {
namespace {

struct Journals {
  std::mutex mutex;
  std::set<Journal*> open;
};

Journals& journals() {
  static auto& instance = *new Journals;
  return instance;
}

thread_local Span* innermost = nullptr;

}  // namespace

Journal::Journal() {
  std::scoped_lock lock(journals().mutex);
  journals().open.insert(this);
  ++site_watchers;
}

Journal::~Journal() {
  std::scoped_lock lock(journals().mutex);
  journals().open.erase(this);
  --site_watchers;
}

void Journal::Add(const char* name, const Note& note, double seconds) {
  std::scoped_lock lock(journals().mutex);
  for (Journal* journal : journals().open) {
    Total& total = journal->totals_[{note.site, name, note.detail, note.advice}];
    ++total.count;
    total.seconds += seconds;
  }
}

std::map<Journal::Key, Journal::Total> Journal::Totals() const {
  std::scoped_lock lock(journals().mutex);
  return totals_;
}

Span::Span(const char* name) : name_(name) {
  if (auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION)) {
    profiled_ = std::make_unique<at::RecordFunction>(std::move(*callbacks));
    profiled_->before(name);
  }
}

Span::Span(const char* name, c10::function_ref<Note()> describe) : Span(name) {
  if (site_watchers == 0) return;
  Note note = describe();
  if (!note.site) note.site = CurrentSite();
  note_ = std::move(note);
  enclosing_ = std::exchange(innermost, this);
  start_ = Clock::now();
}

Span::~Span() {
  if (!note_) return;
  Clock::duration elapsed = Clock::now() - start_;
  innermost = enclosing_;
  if (enclosing_) enclosing_->within_ += elapsed;
  Journal::Add(name_, *note_, Seconds(elapsed - within_));
}

}  // namespace torch_tpu
