// Embedding tables, and bags of their rows.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

Value Embedding(const Value& table, const Value& index) {
  TPU_REQUIRE(table.rank() == 2);
  return Take(table, 0, CheckedIndex(index, table.size(0)));
}

// Sums the updates into `rows` rows. An update whose position is out of range, such as -1, is
// dropped.
Value SumIntoRows(const Value& updates, const Value& positions, int64_t rows) {
  Value zeros = Constant(0, updates.dtype(), WithSize(updates.shape(), 0, rows));
  return Scatter(zeros, {0}, {positions}, updates, std::plus<>());
}

Value EmbeddingBackward(const Value& grad, const Value& index, int64_t rows, int64_t padding_row,
                        bool scale_by_frequency) {
  Value positions = Flatten(Convert(index, IndexDType(rows)));
  Value updates = Reshape(Widen(grad), {positions.numel(), grad.size(-1)});
  if (scale_by_frequency) {
    Value ones = Constant(1, updates.dtype(), {positions.numel(), 1});
    updates = updates / Take(SumIntoRows(ones, positions, rows), 0, positions);
  }
  if (padding_row >= 0) positions = Select(Equal(positions, padding_row), -1, positions);
  return Convert(SumIntoRows(updates, positions, rows), grad.dtype());
}

Value Renormalize(const Value& table, const Value& index, double max_norm, double order) {
  TPU_REQUIRE(table.rank() == 2);
  Value positions = CheckedIndex(Flatten(index), table.size(0), Negative::kWraps);
  Value rows = Widen(Take(table, 0, positions));
  Value norms = Unsqueeze(Norm(rows, order, {1}), 1);
  rows = Select(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows);
  return Scatter(table, {0}, {positions}, Convert(rows, table.dtype()), Overwrite);
}

enum BagMode : uint8_t { kSumMode, kMeanMode, kMaxMode };

// Unlike `embedding`, PyTorch's bags raise a RuntimeError for a bad index.
Value BagRows(const Value& table, const Value& index) {
  TPU_REQUIRE(table.rank() == 2);
  Value positions =
      CheckedIndex(index, table.size(0), Negative::kRejected, Check::Raises::kRuntimeError);
  return Widen(Take(table, 0, positions));
}

// The last three results are for the backward pass: each index's bag (or -1 for padding), each
// bag's size, and the row that each maximum came from.
Values EmbeddingBag(const Value& table, const Value& index, const Value& offsets,
                    Unused /*scale_grad_by_freq*/, int64_t mode, Unused /*sparse*/,
                    const Optional& weights, bool include_last_offset, int64_t padding_row) {
  int64_t count = index.numel();
  int64_t bags = offsets.numel() - include_last_offset;
  TPU_REQUIRE(index.rank() == 1 && offsets.rank() == 1 && IsInteger(offsets) && bags >= 0);
  TPU_REQUIRE(!weights || (mode == kSumMode && weights->type == Type({{count}, table.dtype()})));
  CheckRange(offsets, 0, count, "offset {} is outside the indices");
  Value starts = Convert(offsets, IndexDType(count));
  if (starts.numel() > 0) {
    CheckAll(Equal(At(starts, 0, 0), 0) & (starts >= PadDim(starts, ZeroOf(starts), 0, 1, -1)),
             "offsets must start at 0 and never decrease");
  }
  Value order = Iota({count}, 0, starts.dtype());
  Value bag = InsertionPoints(starts, order, /*right=*/true) - 1;
  bag = Select(Equal(index, padding_row) | (bag >= bags), -1, bag);
  Value sizes = SumIntoRows(FullLike(bag, 1), bag, bags);

  Value rows = BagRows(table, index);
  if (weights) rows = rows * Unsqueeze(Widen(*weights), 1);
  Value pooled = SumIntoRows(rows, bag, bags);
  Value sources = FullLike(sizes, 0);
  if (mode == kMeanMode) pooled = pooled / Unsqueeze(Convert(Maximum(sizes, 1), rows.dtype()), 1);
  if (mode == kMaxMode) {
    pooled = Scatter(FullLike(pooled, -kInfinity), {0}, {bag}, rows, Both<Maximum>);
    Value candidates = Select(rows < Take(pooled, 0, bag), count, Unsqueeze(order, 1));
    Value first = Scatter(Constant(count, order.dtype(), pooled.shape()), {0}, {bag}, candidates,
                          Both<Minimum>);
    sources = Select(first < count, Take(index, 0, first), -1);
    pooled = Select(first < count, pooled, 0);
  }
  return {Convert(pooled, table.dtype()), Convert(bag, index.dtype()),
          Convert(sizes, index.dtype()), Convert(sources, index.dtype())};
}

Value RowsOfBags(const Value& grad, const Value& bag) {
  return Select(Unsqueeze(bag, 1) >= 0, Take(grad, 0, Convert(bag, DType::Int)), 0);
}

// Returns the gradient of each row that went into a sum or a mean.
Value BagRowsBackward(const Value& bag_grad, const Value& bag, const Value& sizes, int64_t mode,
                      const Optional& weights) {
  Value grad = Widen(bag_grad);
  if (mode == kMeanMode) grad = grad / Unsqueeze(Convert(Maximum(sizes, 1), grad.dtype()), 1);
  grad = RowsOfBags(grad, bag);
  return weights ? grad * Unsqueeze(Widen(*weights), 1) : grad;
}

Value EmbeddingBagBackward(const Value& grad, const Value& index, const Value& bag,
                           const Value& sizes, const Value& sources, int64_t rows,
                           bool scale_by_frequency, int64_t mode, const Optional& weights) {
  if (mode == kMaxMode) {
    Value zeros = Constant(0, WideDType(grad.dtype()), {rows, grad.size(1)});
    Value positions = Convert(sources, IndexDType(rows));
    return Convert(PutAlong(zeros, 0, positions, Widen(grad), std::plus<>()), grad.dtype());
  }
  Value of_rows = BagRowsBackward(grad, bag, sizes, mode, weights);
  return Convert(EmbeddingBackward(of_rows, index, rows, -1, scale_by_frequency), grad.dtype());
}

Value BagWeightsBackward(const Value& grad, const Value& table, const Value& index,
                         Unused /*offsets*/, const Value& bag) {
  return Convert(Sum(RowsOfBags(Widen(grad), bag) * BagRows(table, index), {1}), grad.dtype());
}

const Table kOps = {
    {"embedding", kStorable, Embedding},
    {"embedding_dense_backward", kFloats, EmbeddingBackward},
    {"embedding_renorm_", kFloats, Renormalize},
    {"_embedding_bag _embedding_bag_forward_only", kFloats, EmbeddingBag},
    {"_embedding_bag_dense_backward", kFloats, EmbeddingBagBackward},
    {"bag_rows_backward(Tensor grad, Tensor bag, Tensor sizes, int mode, Tensor? weights) -> "
     "Tensor",
     kFloats, BagRowsBackward},
    {"_embedding_bag_per_sample_weights_backward", kFloats, BagWeightsBackward},
};

}  // namespace
}  // namespace torch_tpu::lower
