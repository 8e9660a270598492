// Losses.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

enum Reduction : uint8_t { kNone, kMean, kSum };

Value Reduced(const Value& losses, int64_t reduction) {
  if (reduction == kNone) return losses;
  return reduction == kMean ? Mean(losses, AllDims(losses)) : Sum(losses, AllDims(losses));
}

// The gradient of each loss, given that of their reduction.
Value Shares(const Value& grad, const Value& x, int64_t reduction) {
  return reduction == kMean ? grad / x.numel() : grad;
}

// The class of each sample, with a dimension of size 1 where the input has its classes.
struct Labels {
  Labels(const Value& x, const Value& target, const Optional& class_weights, int64_t ignore_index)
      : dim(x.rank() == 1 ? 0 : 1) {
    TPU_REQUIRE(target.dtype() == DType::Long || target.dtype() == DType::Byte);
    TPU_REQUIRE(x.rank() == 1 || target.shape() == Pick(x.shape(), OtherDims({1}, x.rank())));
    Value labels = Reshape(Convert(target, DType::Long), WithSize(x.shape(), dim, 1));
    counts = NotEqual(labels, ignore_index);
    labels = Select(counts, labels, 0);
    CheckRange(labels, 0, x.size(dim) - 1, "Target {} is out of bounds",
               Check::Raises::kIndexError);
    classes = Convert(labels, DType::Int);
    weights = Convert(counts, WideDType(x.dtype()));
    if (class_weights) {
      TPU_REQUIRE(class_weights->type == Type({{x.size(dim)}, x.dtype()}));
      weights = Select(counts, Take(Widen(*class_weights), 0, classes), 0);
    }
  }

  int64_t dim;
  Value counts, classes, weights;
};

Values NllLoss(const Value& x, const Value& target, const Optional& class_weights,
               int64_t reduction, int64_t ignore_index) {
  Labels labels(x, target, class_weights, ignore_index);
  Value picked = Widen(TakeAlong(x, labels.dim, labels.classes));
  Value losses = Squeeze(Select(labels.counts, -picked * labels.weights, 0), labels.dim);
  Value total = Sum(labels.weights, AllDims(labels.weights));
  Value loss = reduction == kNone ? losses : Sum(losses, AllDims(losses));
  if (reduction == kMean) loss = loss / total;
  if (reduction == kNone && x.rank() > 1) total = ZeroOf(total);
  return {Convert(loss, x.dtype()), Convert(total, x.dtype())};
}

Value NllLossBackward(const Value& grad, const Value& x, const Value& target,
                      const Optional& class_weights, int64_t reduction, int64_t ignore_index,
                      const Value& total) {
  Labels labels(x, target, class_weights, ignore_index);
  Value share = reduction == kNone ? Reshape(Widen(grad), labels.classes.shape()) : Widen(grad);
  if (reduction == kMean) share = share / Widen(total);
  Value is_label = Equal(Iota(x.shape(), labels.dim), labels.classes) & labels.counts;
  return Convert(Select(is_label, -share * labels.weights, 0), x.dtype());
}

Value BinaryCrossEntropy(const Value& x, const Value& y, const Optional& weight,
                         int64_t reduction) {
  for (const Value& probability : {x, y}) {
    CheckAll((probability >= 0) & (probability <= 1), "all elements should be between 0 and 1");
  }
  Value losses = (y - 1) * Maximum(Log1p(-x), -100) - y * Maximum(Log(x), -100);
  return Reduced(weight ? losses * *weight : losses, reduction);
}

Value BinaryCrossEntropyBackward(const Value& grad, const Value& x, const Value& y,
                                 const Optional& weight, int64_t reduction) {
  Value slope = (x - y) / Maximum((1 - x) * x, 1e-12);
  return Shares(grad, x, reduction) * (weight ? slope * *weight : slope);
}

Value Huber(const Value& error, double delta) {
  Value size = Abs(error);
  return Select(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta));
}

Value SmoothL1(const Value& x, const Value& y, int64_t reduction, double beta) {
  return Reduced(beta == 0 ? Abs(x - y) : Huber(x - y, beta) / beta, reduction);
}

Value SmoothL1Backward(const Value& grad, const Value& x, const Value& y, int64_t reduction,
                       double beta) {
  return Shares(grad, x, reduction) * (beta == 0 ? Sign(x - y) : Clamp((x - y) / beta, -1, 1));
}

const Table kOps = {
    {"nll_loss_forward nll_loss2d_forward", kFloats, NllLoss},
    {"nll_loss_backward nll_loss2d_backward", kFloats, NllLossBackward},
    Pointwise(
        "mse_loss", kFloats,
        [](Value x, Value y, int64_t reduction) { return Reduced(Square(x - y), reduction); }),
    Pointwise("mse_loss_backward", kFloats,
              [](Value grad, Value x, Value y, int64_t reduction) {
                return 2 * (x - y) * Shares(grad, x, reduction);
              }),
    Pointwise("smooth_l1_loss", kFloats, SmoothL1),
    Pointwise("smooth_l1_loss_backward", kFloats, SmoothL1Backward),
    Pointwise("huber_loss", kFloats,
              [](Value x, Value y, int64_t reduction, double delta) {
                TPU_REQUIRE(delta > 0);
                return Reduced(Huber(x - y, delta), reduction);
              }),
    Pointwise("huber_loss_backward", kFloats,
              [](Value grad, Value x, Value y, int64_t reduction, double delta) {
                return Shares(grad, x, reduction) * Clamp(x - y, -delta, delta);
              }),
    Pointwise("binary_cross_entropy", kFloats, BinaryCrossEntropy),
    Pointwise("binary_cross_entropy_backward", kFloats, BinaryCrossEntropyBackward),
};

}  // namespace
}  // namespace torch_tpu::lower
