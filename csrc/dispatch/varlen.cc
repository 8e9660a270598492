#include "dispatch/varlen.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>

#include <limits>

#include "device/library.h"
#include "dispatch/record.h"

namespace torch_tpu::dispatch {
namespace {

using at::Tensor;
using OptionalInt = std::optional<int64_t>;
using OptionalTensor = std::optional<Tensor>;

Tensor OrUndefined(const OptionalTensor& tensor) { return tensor.value_or(Tensor()); }

// The CPU has no kernel that could explain bad input, so the messages are ours.
struct VarlenCall {
  // Without offsets, the operands are [batch, token, head, width], and become one packed batch.
  VarlenCall Packed() const {
    if (query_offsets.defined()) return *this;
    TORCH_CHECK(query.dim() == 4 && key.dim() == 4 && value.dim() == 4 && !table.defined(),
                "varlen_attn: without cu_seq_q, the query, key and value must be [batch, token, "
                "head, width]");
    auto offsets = [](const Tensor& x) {
      return at::arange(x.size(0) + 1, x.options().dtype(c10::kInt)).mul(x.size(1));
    };
    return {query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1),
            offsets(query),      offsets(key),      used_keys};
  }

  void CheckOperands() const {
    int64_t key_rank = table.defined() ? 4 : 3;
    TORCH_CHECK(query.dim() == 3 && key.dim() == key_rank && value.dim() == key_rank,
                "varlen_attn: expected a query of [token, head, width], and a key and value of ",
                table.defined() ? "[page, token, head, width]" : "[token, head, width]",
                ", but got ", query.sizes(), ", ", key.sizes(), " and ", value.sizes());
    TORCH_CHECK(
        query.is_floating_point() && key.dtype() == query.dtype() && value.dtype() == query.dtype(),
        "varlen_attn: the query, key and value must have one floating dtype, but have ",
        query.dtype(), ", ", key.dtype(), " and ", value.dtype());
    TORCH_CHECK(key.sizes().slice(0, key_rank - 1) == value.sizes().slice(0, key_rank - 1),
                "varlen_attn: the key and value may differ only in their width, but are ",
                key.sizes(), " and ", value.sizes());
    TORCH_CHECK(
        key.size(-1) == query.size(-1) && key.size(-2) > 0 && query.size(1) % key.size(-2) == 0,
        "varlen_attn: the query needs the key's width and a multiple of its heads, but "
        "they are ",
        query.sizes(), " and ", key.sizes());
  }

  void CheckTables() const {
    TORCH_CHECK(query_offsets.dim() == 1 && query_offsets.numel() > 0,
                "varlen_attn: cu_seq_q must be a vector of at least one offset, but is ",
                query_offsets.sizes());
    int64_t count = query_offsets.numel() - 1;
    auto check = [&](const Tensor& x, const char* name, int64_t rank, int64_t rows) {
      if (!x.defined()) return;
      TORCH_CHECK(x.scalar_type() == c10::kInt || x.scalar_type() == c10::kLong,
                  "varlen_attn: ", name, " must be int32 or int64, but is ", x.dtype());
      TORCH_CHECK(x.dim() == rank && x.size(0) == rows, "varlen_attn: for ", count, " sequences, ",
                  name, " must have ", rows, rank == 1 ? " elements" : " rows", ", but is ",
                  x.sizes());
    };
    check(query_offsets, "cu_seq_q", 1, count + 1);
    check(key_offsets, "cu_seq_k", 1, count + 1);
    check(used_keys, "seqused_k", 1, count);
    check(table, "block_table", 2, count);
    TORCH_CHECK(!table.defined() || used_keys.defined(),
                "varlen_attn: block_table needs seqused_k");
    TORCH_CHECK(table.defined() || key_offsets.defined(),
                "varlen_attn: cu_seq_k is needed unless there is a block_table");
    TORCH_CHECK(!table.defined() || (key.numel() > 0 && table.size(1) > 0),
                "varlen_attn: the cache and block_table must each have at least one page");
  }

  bool IsEmpty() const { return query.numel() == 0 || query_offsets.numel() == 1; }

  Tensor query, key, value, query_offsets, key_offsets, used_keys, table;
};

int64_t RightWindow(bool is_causal, OptionalInt right) {
  return is_causal ? 0 : right.value_or(-1);
}

// Returns the output, the log-sum-exp, and the random state if dropout has drawn from one.
std::vector<Tensor> AttendVarlen(const VarlenCall& call, int64_t left, int64_t right,
                                 double dropout, std::optional<double> scale) {
  TORCH_CHECK(dropout >= 0 && dropout <= 1,
              "dropout probability has to be between 0 and 1, but got ", dropout);
  call.CheckOperands();
  call.CheckTables();
  const auto& [query, key, value, query_offsets, key_offsets, used_keys, table] = call;
  if (call.IsEmpty()) {
    return {query.new_zeros({query.size(0), query.size(1), value.size(-1)}),
            query.new_full({query.size(1), query.size(0)}, -std::numeric_limits<double>::infinity(),
                           c10::kFloat),
            {}};
  }
  return Record("varlen_attn",
                {query, key, value, query_offsets, table.defined() ? Tensor() : key_offsets,
                 used_keys, table, left, right, dropout, scale});
}

// The loops follow the offsets, so the longest lengths are not needed, and stay out of the program.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> FlashAttention(
    const Tensor& query, const Tensor& key, const Tensor& value,
    const OptionalTensor& query_offsets, const OptionalTensor& key_offsets, int64_t /*max_q*/,
    int64_t /*max_k*/, double dropout, bool is_causal, bool /*return_debug_mask*/,
    std::optional<double> scale, OptionalInt left, OptionalInt right,
    const OptionalTensor& used_keys, const OptionalTensor& alibi_slopes,
    const OptionalTensor& table, OptionalInt /*num_splits*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(!OrUndefined(alibi_slopes).defined(),
                              "flash attention on the tpu device has no alibi_slopes. Use "
                              "flex_attention with a score_mod");
  VarlenCall call{query,
                  key,
                  value,
                  OrUndefined(query_offsets),
                  OrUndefined(key_offsets),
                  OrUndefined(used_keys),
                  OrUndefined(table)};
  std::vector<Tensor> results =
      AttendVarlen(call.Packed(), left.value_or(-1), RightWindow(is_causal, right), dropout, scale);
  Tensor random_state = results[2].defined() ? results[2] : query.new_empty({2}, c10::kUInt64);
  if (!call.query_offsets.defined()) {
    c10::IntArrayRef tokens = query.sizes().slice(0, 2);
    results = {results[0].unflatten(0, tokens),
               results[1].unflatten(1, tokens).transpose(0, 1).contiguous()};
  }
  return {results[0], results[1], random_state, query.new_empty({}, c10::kUInt64),
          query.new_empty({0})};
}

Tensor FlashAttentionInto(Tensor& out, const Tensor& query, const Tensor& key, const Tensor& value,
                          const OptionalTensor& query_offsets, const OptionalTensor& key_offsets,
                          int64_t max_q, int64_t max_k, double dropout, bool is_causal,
                          bool return_debug_mask, std::optional<double> scale, OptionalInt left,
                          OptionalInt right, const OptionalTensor& used_keys,
                          const OptionalTensor& alibi_slopes, const OptionalTensor& table,
                          OptionalInt num_splits) {
  auto results = FlashAttention(query, key, value, query_offsets, key_offsets, max_q, max_k,
                                dropout, is_causal, return_debug_mask, scale, left, right,
                                used_keys, alibi_slopes, table, num_splits);
  const Tensor& result = std::get<0>(results);
  TORCH_CHECK(out.sizes() == result.sizes() && out.dtype() == result.dtype(),
              "varlen_attn_out: out must be ", result.dtype(), result.sizes(), ", but is ",
              out.dtype(), out.sizes());
  out.copy_(result);
  return std::get<1>(results);
}

std::tuple<Tensor, Tensor, Tensor> FlashAttentionBackward(
    const Tensor& grad, const Tensor& query, const Tensor& key, const Tensor& value,
    const Tensor& out, const Tensor& logsumexp, const Tensor& query_offsets,
    const Tensor& key_offsets, int64_t /*max_q*/, int64_t /*max_k*/, double dropout, bool is_causal,
    const Tensor& random_state, const Tensor& /*unused*/, std::optional<double> scale,
    OptionalInt left, OptionalInt right) {
  VarlenCall call = VarlenCall{query, key, value, query_offsets, key_offsets}.Packed();
  call.CheckOperands();
  call.CheckTables();
  if (call.IsEmpty()) {
    return {query.new_zeros(query.sizes()), key.new_zeros(key.sizes()),
            value.new_zeros(value.sizes())};
  }
  Tensor by_head = query_offsets.defined() ? logsumexp : logsumexp.transpose(0, 1).flatten(1);
  std::vector<Tensor> grads = Record(
      "varlen_attn_backward",
      {grad.flatten(0, -3), call.query, call.key, call.value, out.flatten(0, -3), by_head,
       call.query_offsets, call.key_offsets, left.value_or(-1), RightWindow(is_causal, right),
       dropout, dropout > 0 ? random_state : Tensor(), scale});
  return {grads[0].view_as(query), grads[1].view_as(key), grads[2].view_as(value)};
}

}  // namespace

void RegisterVarlenAttention() {
  // Older releases of PyTorch have no paged attention, and give these ops other arguments.
  auto forward =
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::_flash_attention_forward", "");
  if (forward.schema().arguments().back().name() != "num_splits") return;
  auto& aten = device::NewLibrary();
  aten.impl("_flash_attention_forward", FlashAttention);
  aten.impl("_flash_attention_forward_no_dropout_inplace", FlashAttentionInto);
  aten.impl("_flash_attention_backward", FlashAttentionBackward);
}

}  // namespace torch_tpu::dispatch
