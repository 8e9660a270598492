// The connectionist temporal classification loss.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

// The states that an alignment passes through: the target's labels, with a blank before and after
// each. `scores` is [time, batch, state], and the other arrays broadcast to [batch, state].
struct Lattice {
  Lattice(const Value& log_probs, const Value& targets, const Value& input_lengths,
          const Value& target_lengths, int64_t blank, int64_t longest) {
    int64_t batch = log_probs.size(1);
    Value lengths = Reshape(Convert(target_lengths, DType::Int), {batch, 1});
    last_time = Reshape(Convert(input_lengths, DType::Int), {batch, 1}) - 1;
    last_state = 2 * lengths;
    states = Iota({batch, 2 * longest + 1}, 1);
    Value starts =
        targets.rank() == 1 ? Cumsum(lengths, 0) - lengths : Iota({batch, 1}, 0) * targets.size(1);
    Value is_label = Equal(states % 2, 1) & (states < last_state);
    labels = CheckedIndex(Select(is_label, Take(Flatten(targets), 0, starts + states / 2), blank),
                          log_probs.size(2));
    may_skip = NotEqual(labels, PadDim(labels, ZeroOf(labels), 1, 2, -2));
    scores =
        TakeAlong(log_probs, 2, BroadcastTo(labels, Join({log_probs.size(0)}, labels.shape())));
    scores = Select(states <= last_state, scores, -kInfinity);
  }

  // Returns the log probability of reaching each state in one step from `from`, without that
  // state's own score. `direction` is 1 to go forward in time, and -1 to go backward.
  Value Step(const Value& from, int64_t direction) const {
    Value never = Constant(-kInfinity, from.dtype());
    auto shifted = [&](const Value& x, int64_t by) {
      return PadDim(x, never, 1, by * direction, -by * direction);
    };
    Value skipping = direction > 0 ? Select(may_skip, shifted(from, 2), never)
                                   : shifted(Select(may_skip, from, never), 2);
    return LogAddExp(LogAddExp(from, shifted(from, 1)), skipping);
  }

  // Returns the log probabilities of all prefixes of an alignment (alpha) if `direction` is 1, and
  // of all suffixes (beta) if it is -1.
  Value Walk(int64_t direction) const {
    int64_t times = scores.size(0);
    Value first_time = direction > 0 ? ZeroOf(last_time) : last_time;
    Value entry = Select(Equal(states, direction > 0 ? ZeroOf(states) : last_state), ZeroOf(scores),
                         -kInfinity);
    auto advance = [&](const Value& i, const Values& state) -> Values {
      Value time = direction > 0 ? i : times - 1 - i;
      Values at = {time, ZeroOf(time), ZeroOf(time)};
      Value now = DynamicSlice(scores, at, WithSize(scores.shape(), 0, 1)) +
                  Step(Select(Equal(time, first_time), entry, state[0]), direction);
      now = Select(time <= last_time, now, -kInfinity);
      return {Squeeze(now, 0), DynamicUpdateSlice(state[1], now, at)};
    };
    return For(times, {FullLike(entry, -kInfinity), FullLike(scores, 0)}, advance)[1];
  }

  Value last_time, last_state, states, labels, may_skip, scores;
};

Values Loss(const Value& log_probs, const Value& targets, const Value& input_lengths,
            const Value& target_lengths, int64_t blank) {
  TPU_REQUIRE(log_probs.rank() == 3 && log_probs.numel() > 0 && blank >= 0 &&
              blank < log_probs.size(2));
  TPU_REQUIRE(IsInteger(input_lengths) && IsInteger(target_lengths));
  TPU_REQUIRE(targets.rank() == 1 || (targets.rank() == 2 && targets.size(0) == log_probs.size(1)));
  CheckRange(input_lengths, 0, log_probs.size(0), "input length {} does not fit log_probs");
  CheckRange(target_lengths, 0, targets.size(-1), "target length {} does not fit the targets");
  int64_t longest = targets.size(-1);
  if (targets.rank() == 1) {
    CheckAll(Equal(Sum(target_lengths, AllDims(target_lengths)), longest),
             "the target lengths must add up to the number of targets");
    longest = ReadSize(Max(target_lengths, AllDims(target_lengths)));
  }

  Lattice lattice(log_probs, targets, input_lengths, target_lengths, blank, longest);
  Value alphas = lattice.Walk(1);
  Value is_end = Equal(Iota(alphas.shape(), 0), lattice.last_time) &
                 (lattice.states >= lattice.last_state - 1);
  Value ends = Max(Select(is_end, alphas, -kInfinity), {0});
  Value total = Reduce({ends}, {Lowest(ends.dtype())}, {1},
                       [](const Values& v) { return Values{LogAddExp(v[0], v[1])}; })[0];
  Value is_empty = (lattice.last_time < 0) & Equal(lattice.last_state, 0);
  return {Select(Flatten(is_empty), 0, -total), MoveDim(alphas, 0, 1)};
}

// As in PyTorch, this is the gradient with respect to the logits that `log_probs` came from.
Value LossBackward(const Value& grad, const Value& log_probs, const Value& targets,
                   const Value& input_lengths, const Value& target_lengths, const Value& losses,
                   const Value& alphas, int64_t blank, bool zero_infinity) {
  Lattice lattice(log_probs, targets, input_lengths, target_lengths, blank, alphas.size(2) / 2);
  Value loss = Unsqueeze(losses, 1);
  Value visits = Exp(MoveDim(alphas, 1, 0) + lattice.Walk(-1) - lattice.scores + loss);
  visits = Select(lattice.states <= lattice.last_state, visits, 0);
  Value expected = PutAlong(FullLike(log_probs, 0), 2, BroadcastTo(lattice.labels, visits.shape()),
                            visits, std::plus<>());
  Value slope = Select(IsInf(loss), zero_infinity ? 0 : kNan,
                       (Exp(log_probs) - expected) * Unsqueeze(grad, 1));
  return Select(Iota(log_probs.shape(), 0) <= lattice.last_time, slope, 0);
}

const Table kOps = {
    {"_ctc_loss.Tensor", kWideFloats, Loss},
    {"_ctc_loss_backward.Tensor", kWideFloats, LossBackward},
};

}  // namespace
}  // namespace torch_tpu::lower
