#include "trace/flex.h"

#include "lower/attention_flex.h"
#include "trace/region.h"

namespace torch_tpu::trace {
namespace {

using hlo::Value;
using hlo::Values;

lower::Attention AttentionOf(const FlexCall& call) {
  Values operands = ReadAll(call.operands);
  lower::RequireDType(operands.at(0).dtype(), lower::kFloats);
  return {operands.at(0), operands.at(1), operands.at(2), call.scale};
}

lower::FlexMasking MaskingOf(const FlexCall& call, lower::FlexFunctions functions) {
  TORCH_CHECK(call.block_height > 0 && call.block_width > 0, "BLOCK_SIZE must be positive");
  Values blocks = ReadAll(call.blocks);
  std::optional<lower::BlockList> full;
  if (blocks.size() > 2) full = {blocks[2], blocks.at(3)};
  return {call.block_height,
          call.block_width,
          {blocks.at(0), blocks.at(1)},
          full,
          std::move(functions)};
}

Values Preceded(Values first, const Values& positions) {
  first.insert(first.end(), positions.begin(), positions.end());
  return first;
}

Values RunUnchecked(const TensorFunction& function, const Values& arguments) {
  Values results;
  WithoutChecks([&] { results = ReadAll(function(Placeholders(arguments))); });
  return results;
}

}  // namespace

TensorList Flex(const FlexCall& call) {
  RegionChecks checks;
  auto modify = [&](const Value& products, const Values& positions, Values& extras) {
    Values results = checks.Run(call.modify, Preceded({products}, positions), extras[0]);
    extras[0] = results.back();
    return results;
  };
  Values all_hold = {hlo::Constant(true, DType::Bool)};
  auto [out, logsumexp, peak] = AttendFlex(AttentionOf(call), MaskingOf(call, {modify}), all_hold);
  return checks.Finish({out, hlo::Squeeze(logsumexp, 3), hlo::Squeeze(peak, 3), all_hold[0]},
                       "flex_attention");
}

// The forward pass has made the checks already.
TensorList FlexBackward(const FlexCall& call, const TensorList& results, const TensorList& grads,
                        const TensorList& captured, const TensorFunction& differentiate) {
  auto modify = [&](const Value& products, const Values& positions, Values& /*sums*/) {
    return RunUnchecked(call.modify, Preceded({products}, positions));
  };
  auto add_gradients = [&](const Value& products, const Value& grad, const Values& positions,
                           Values& sums) {
    Values parts = RunUnchecked(differentiate, Preceded({grad, products}, positions));
    for (size_t i = 0; i < sums.size(); ++i) sums[i] = sums[i] + parts.at(i + 1);
    return parts.at(0);
  };
  Values outputs = ReadAll(results);
  Values of_outputs = ReadAll(grads);
  auto upstream = lower::Upstream::Of(of_outputs.at(0), outputs.at(0), outputs.at(1));
  upstream.agreement = upstream.agreement - hlo::Unsqueeze(of_outputs.at(1), 3);

  Values sums = ReadAll(captured);
  for (Value& sum : sums) sum = lower::WideZeros(sum);
  Values of_operands =
      FlexGradients(AttentionOf(call), MaskingOf(call, {modify, add_gradients}), upstream, sums);
  return Placeholders(Preceded(of_operands, sums));
}

}  // namespace torch_tpu::trace
