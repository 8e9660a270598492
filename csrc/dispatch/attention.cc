#include "dispatch/attention.h"

#include <ATen/ExpandUtils.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>

#include "device/library.h"
#include "dispatch/record.h"
#include "dispatch/transforms.h"
#include "lower/attention_dense.h"

namespace torch_tpu::dispatch {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// Attention stays one op. An unusual shape, or dropout on a short sequence, gets PyTorch's own
// composition of several ops instead.
int64_t ChooseAttention(const Tensor& query, const Tensor& key, const Tensor& value,
                        const OptionalTensor& mask, double dropout, bool /*is_causal*/,
                        std::optional<double> /*scale*/, bool enable_gqa) {
  if (AreTransformed({query, key, value}) || (mask && mask->defined() && AreTransformed(*mask)))
    return static_cast<int64_t>(at::SDPBackend::math);
  if (query.is_nested() || key.is_nested() || value.is_nested())
    return static_cast<int64_t>(at::SDPBackend::math);
  // Sizes are symbolic when torch.compile asks.
  auto fits = [&](const Tensor& t) { return t.dim() == 4 && t.sym_numel() > 0; };
  auto q = query.sym_sizes(), k = key.sym_sizes(), v = value.sym_sizes();
  bool is_plain = at::globalContext().userEnabledOverrideableSDP() && query.is_floating_point() &&
                  fits(query) && fits(key) && fits(value) && k[0] == q[0] && k[3] == q[3] &&
                  k.slice(0, 3) == v.slice(0, 3) && (enable_gqa ? q[1] % k[1] == 0 : q[1] == k[1]);
  if (is_plain && dropout > 0) is_plain = dropout < 1 && q[2] * k[2] > lower::kMostScoresAtOnce;
  if (is_plain && mask && mask->defined()) {
    is_plain = at::is_expandable_to(mask->sym_sizes(), {q[0], q[1], q[2], k[2]});
  }
  return static_cast<int64_t>(is_plain ? at::SDPBackend::overrideable : at::SDPBackend::math);
}

std::tuple<Tensor, Tensor, Tensor, Tensor, c10::SymInt, c10::SymInt, Tensor, Tensor, Tensor>
Attention(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& bias,
          double dropout, bool is_causal, bool /*return_debug_mask*/, std::optional<double> scale) {
  // The result is laid out as [batch, position, head, width], as on the CPU and on CUDA.
  std::vector<Tensor> results =
      Record("attention", {query, key, value, bias, dropout, is_causal, scale});
  Tensor no_offset = query.new_empty({}, c10::kLong);
  return {results[0].transpose(1, 2),
          results[1],
          {},
          {},
          query.size(2),
          key.size(2),
          results[2],
          no_offset,
          {}};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> AttentionBackward(
    const Tensor& grad, const Tensor& query, const Tensor& key, const Tensor& value,
    const Tensor& bias, std::array<bool, 4> wanted, const Tensor& out, const Tensor& logsumexp,
    const Tensor& /*query_starts*/, const Tensor& /*key_starts*/, c10::SymInt /*max_query*/,
    c10::SymInt /*max_key*/, double dropout, bool is_causal, const Tensor& seed,
    const Tensor& /*offset*/, std::optional<double> scale) {
  std::vector<Tensor> grads = Record(
      "attention_backward", {grad, query, key, value, bias, out, logsumexp,
                             dropout > 0 ? seed : Tensor(), dropout, is_causal, scale, wanted[3]});
  return {grads[0], grads[1], grads[2], grads[3]};
}

// Returns what the dimensions before the last two broadcast to, with the query's heads. Returns
// null for shapes that PyTorch has to judge.
std::optional<at::SymDimVector> CommonBatch(const Tensor& query, const Tensor& key,
                                            const Tensor& value, bool enable_gqa) {
  at::SymDimVector batch;
  for (const Tensor& x : {query, key, value}) {
    if (x.is_nested() || x.dim() < (enable_gqa ? 3 : 2) || x.sym_numel() == 0) return std::nullopt;
    at::SymDimVector own(x.sym_sizes().begin(), x.sym_sizes().end() - 2);
    if (enable_gqa) own.back() = query.sym_size(-3);
    batch = at::infer_size_symdimvector(batch, own);
  }
  return batch;
}

// Returns `x` as [batch, head, row, column], where all of `batch` but its heads is one dimension.
Tensor WithOneBatchDim(const Tensor& x, at::SymDimVector batch, c10::SymInt heads) {
  if (batch.empty()) batch.emplace_back(1);
  batch.back() = std::move(heads);
  batch.append({x.sym_size(-2), x.sym_size(-1)});
  Tensor expanded = x.expand_symint(batch);
  return batch.size() == 3 ? expanded.unsqueeze(0) : expanded.flatten(0, -4);
}

c10::SymInt HeadsOf(const Tensor& x) { return x.dim() > 2 ? x.sym_size(-3) : 1; }

// PyTorch gives a fused kernel only four dimensions that need no broadcasting. For any other input
// it would compute all scores at once.
Tensor AttentionOfAnyRank(const Tensor& query, const Tensor& key, const Tensor& value,
                          const OptionalTensor& mask, double dropout, bool is_causal,
                          std::optional<double> scale, bool enable_gqa) {
  auto attend = [&](const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& m) {
    return at::native::scaled_dot_product_attention(q, k, v, m, dropout, is_causal, scale,
                                                    enable_gqa);
  };
  auto is_usual = [&](const Tensor& x) {
    return x.is_nested() || (x.dim() == 4 && x.sym_size(0) == query.sym_size(0) &&
                             (enable_gqa || x.sym_size(1) == query.sym_size(1)));
  };
  if (query.is_nested() || (is_usual(query) && is_usual(key) && is_usual(value)))
    return attend(query, key, value, mask);
  std::optional<at::SymDimVector> batch = CommonBatch(query, key, value, enable_gqa);
  if (!batch) return attend(query, key, value, mask);

  at::SymDimVector shape = *batch;
  shape.append({query.sym_size(-2), key.sym_size(-2)});
  OptionalTensor folded_mask = mask;
  if (mask && mask->defined()) {
    if (!at::is_expandable_to(mask->sym_sizes(), shape)) return attend(query, key, value, mask);
    // A mask that the whole batch shares stays small.
    if (mask->dim() > 3) folded_mask = WithOneBatchDim(*mask, *batch, HeadsOf(*mask));
  }
  auto fold = [&](const Tensor& x) {
    return WithOneBatchDim(x, *batch, enable_gqa || batch->empty() ? HeadsOf(x) : batch->back());
  };
  shape.back() = value.sym_size(-1);
  return attend(fold(query), fold(key), fold(value), folded_mask).reshape_symint(shape);
}

}  // namespace

void RegisterAttention() {
  auto& aten = device::NewLibrary();
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(ChooseAttention);
  aten.impl("_fused_sdp_choice", ChooseAttention);
  aten.impl("_scaled_dot_product_fused_attention_overrideable", Attention);
  aten.impl("_scaled_dot_product_fused_attention_overrideable_backward", AttentionBackward);
  // Inference mode skips the first of these keys.
  for (auto key : {c10::DispatchKey::AutogradPrivateUse1, c10::DispatchKey::PrivateUse1})
    device::NewLibrary("aten", key).impl("scaled_dot_product_attention", AttentionOfAnyRank);
}

}  // namespace torch_tpu::dispatch
