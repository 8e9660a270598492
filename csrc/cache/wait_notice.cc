#include "cache/wait_notice.h"

#include <c10/util/StringUtil.h>

namespace torch_tpu::cache {
namespace {

constexpr std::chrono::seconds kPatience(3);
constexpr std::chrono::seconds kLongestPause(1);

thread_local Clock::time_point waiting_since;
thread_local Clock::time_point last_wait_ended;

}  // namespace

WaitNotice::WaitNotice() {
  if (Clock::now() - last_wait_ended > kLongestPause) waiting_since = Clock::now();
}

void WaitNotice::Update(size_t programs_left) {
  auto waited = std::chrono::floor<std::chrono::seconds>(Clock::now() - waiting_since);
  if (waited < kPatience || programs_left == 0) return;
  is_shown_ = true;
  interpreter().show_status(c10::str("torch_tpu: compiling, ", programs_left,
                                     programs_left == 1 ? " program" : " programs", " left (",
                                     waited.count(), " s)"));
}

void WaitNotice::Clear() {
  last_wait_ended = Clock::now();
  if (std::exchange(is_shown_, false)) interpreter().show_status("");
}

}  // namespace torch_tpu::cache
