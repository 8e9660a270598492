// What the ranks and the arbiter tell each other. All ranks are numbered as in the whole job.
#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "base/type.h"

namespace torch_tpu::vote {

// Consecutive calls of one channel. The collectives of a process group are one channel, and the
// sends from one rank to another with one tag are another. Each member counts a channel's calls.
struct Calls {
  std::string group;
  std::string channel;
  Dims members;
  int64_t first = 0;
  int64_t count = 1;
  // A hash of what the members have to agree on.
  uint64_t digest = 0;
};

struct Message {
  enum class Kind : uint8_t {
    // From a rank. It would run `calls` within its own programs, whose hash is `program`. It
    // proposes again once it has compiled them.
    kPropose,
    // It takes back its proposal, for the reason in `text`.
    kWithdraw,
    // It is ready to make the one call that `text` describes, or cannot, for the cause in
    // `failure`.
    kOffer,
    // It waits for another rank to offer any of `calls`.
    kSeek,
    // Nobody is to wait for the groups of `calls` any more, for the cause in `failure`.
    kBreak,
    // It will make no more calls, for the cause in `failure`.
    kLeave,

    // From the arbiter. All ranks have the same programs, but this rank has yet to compile them.
    kCompile,
    // Launch. `serial` is the same for all ranks that do. For a search, it is the index of the
    // call that was found.
    kGo,
    // Offer the calls one by one, for the reason in `text`.
    kSplit,
    // The call cannot be made, for the cause in `failure`.
    kRefuse,
    // Another rank is waiting for a call of this one.
    kNudge,
    // A rank has failed, as `failure` says. If `serial` is set, it will never launch those
    // programs.
    kNews,
    // The last message to a rank that has left.
    kFarewell,
  };

  Kind kind;
  // The rank's own number for the question, which the answer repeats.
  int64_t ballot = 0;
  std::vector<Calls> calls;
  std::string text;
  std::string failure;
  std::string program;
  bool is_compiled = false;
  // The programs can run only if at least this many ranks launch them.
  int64_t least_ranks = 0;
  std::chrono::milliseconds timeout{};
  int64_t serial = 0;

  std::string Serialized() const;
  static Message Parse(const std::string& bytes);
};

// A call's description may end in a remark that the ranks need not agree on, such as " (shape
// [2])".
inline std::string_view WithoutRemark(std::string_view call) {
  return call.substr(0, call.find(" ("));
}

}  // namespace torch_tpu::vote
