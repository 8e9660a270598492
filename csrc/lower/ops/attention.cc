// The ops of dense and of packed attention. dispatch/ leads PyTorch's ops to them.

#include <cmath>

#include "lower/attention_dense.h"
#include "lower/attention_packed.h"

namespace torch_tpu::lower {
namespace {

Attention Describe(const Value& query, const Value& key, const Value& value,
                   std::optional<double> scale) {
  return {query, key, value, scale.value_or(1 / std::sqrt(query.size(-1)))};
}

Values Attend(const Value& query, const Value& key, const Value& value, const Optional& bias,
              double dropout, bool is_causal, std::optional<double> scale) {
  Value seed = dropout > 0 ? DrawBits({}, DType::UInt64) : Constant(0, DType::UInt64);
  Attended attended =
      AttendDense(Describe(query, key, value, scale), {bias, is_causal, dropout, seed});
  return {Transpose(attended.out, {0, 2, 1, 3}), Squeeze(Finite(attended.logsumexp), 3),
          Convert(seed, DType::Long)};
}

Values AttendBackward(const Value& grad, const Value& query, const Value& key, const Value& value,
                      const Optional& bias, const Value& out, const Value& logsumexp,
                      const Optional& seed, double dropout, bool is_causal,
                      std::optional<double> scale, bool of_bias) {
  DenseMasking masking{bias, is_causal, dropout, seed ? Convert(*seed, DType::UInt64) : Value{}};
  return DenseGradients(Describe(query, key, value, scale), masking,
                        Upstream::Of(grad, out, logsumexp), of_bias);
}

Values AttendVarlen(const Value& query, const Value& key, const Value& value,
                    const Value& query_offsets, const Optional& key_offsets,
                    const Optional& used_keys, const Optional& table, int64_t left, int64_t right,
                    double dropout, std::optional<double> scale) {
  Value seed = dropout > 0 ? DrawBits({}, DType::UInt64) : Value{};
  Values results =
      AttendPacked(Describe(query, key, value, scale),
                   {query_offsets, key_offsets, used_keys, table, left, right, dropout, seed});
  // PyTorch keeps the random state of this op in two words.
  return {results[0], SwapLastDims(results[1]), dropout > 0 ? BroadcastTo(seed, {2}) : Value{}};
}

Values AttendVarlenBackward(const Value& grad, const Value& query, const Value& key,
                            const Value& value, const Value& out, const Value& logsumexp,
                            const Value& query_offsets, const Value& key_offsets, int64_t left,
                            int64_t right, double dropout, const Optional& random_state,
                            std::optional<double> scale) {
  Value seed = random_state ? At(*random_state, 0, 0) : Value{};
  return PackedGradients(Describe(query, key, value, scale),
                         {query_offsets, key_offsets, {}, {}, left, right, dropout, seed},
                         Upstream::Of(grad, out, SwapLastDims(logsumexp)));
}

// Splits packed projections of shape [batch, position, 3 x head x width] into a scaled query, a key
// and a value.
Values SplitProjections(const Value& projections, const Value& bias, int64_t heads) {
  TPU_REQUIRE(heads > 0);
  int64_t width = projections.size(2) / 3 / heads;
  Value all = Reshape(Widen(projections) + Widen(bias),
                      {projections.size(0), projections.size(1), 3, heads, width});
  auto part = [&](int64_t i, double scale) {
    return Convert(MoveDim(At(all, 2, i), 2, 1) * scale, projections.dtype());
  };
  return {part(0, 1 / std::sqrt(width)), part(1, 1), part(2, 1)};
}

const Table kOps = {
    {"attention(Tensor query, Tensor key, Tensor value, Tensor? bias, float dropout, "
     "bool is_causal, float? scale) -> (Tensor out, Tensor logsumexp, Tensor seed)",
     kFloats, Attend},
    {"attention_backward(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor? bias, "
     "Tensor out, Tensor logsumexp, Tensor? seed, float dropout, bool is_causal, float? scale, "
     "bool of_bias) -> (Tensor, Tensor, Tensor, Tensor)",
     kFloats, AttendBackward},
    {"varlen_attn(Tensor query, Tensor key, Tensor value, Tensor query_offsets, "
     "Tensor? key_offsets, Tensor? used_keys, Tensor? table, int left, int right, float dropout, "
     "float? scale) -> (Tensor out, Tensor logsumexp, Tensor random_state)",
     kFloats, AttendVarlen},
    {"varlen_attn_backward(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor out, "
     "Tensor logsumexp, Tensor query_offsets, Tensor key_offsets, int left, int right, "
     "float dropout, Tensor? random_state, float? scale) -> (Tensor, Tensor, Tensor)",
     kFloats, AttendVarlenBackward},
    {"_transform_bias_rescale_qkv", kFloats, SplitProjections},
};

}  // namespace
}  // namespace torch_tpu::lower
