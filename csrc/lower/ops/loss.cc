// Losses.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

enum Reduction : uint8_t { kNone, kMean, kSum };

Value Reduced(const Value& losses, int64_t reduction) {
  if (reduction == kNone) return losses;
  return reduction == kMean ? Mean(losses, AllDims(losses)) : Sum(losses, AllDims(losses));
}

// Returns the gradient of each element's loss, given the gradient of the reduced loss.
Value Shares(const Value& grad, const Value& x, int64_t reduction) {
  return reduction == kMean ? grad / x.numel() : grad;
}

// The class and the weight of each sample. The arrays have size 1 in the input's class dimension,
// and `counts` is false where the target is `ignore_index`.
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

// Returns max(x, 0), except that NaN, as from subtracting two infinite scores, gives 0.
Value Hinge(const Value& x) { return Select(x > 0, x, 0); }

// For each sample, how far the score of each wrong class reaches into the margin below the score of
// the right class.
struct MarginViolations {
  MarginViolations(const Value& self, const Value& target, double margin,
                   const Optional& class_weights) {
    TPU_REQUIRE(self.rank() <= 2 && AtLeast1D(self).size(-1) > 0 && target.rank() <= 1 &&
                target.dtype() == DType::Long);
    Value x = Reshape(self, {target.numel(), AtLeast1D(self).size(-1)});
    Value classes = Unsqueeze(
        CheckedIndex(Flatten(target), x.size(1), Negative::kRejected, Check::Raises::kRuntimeError),
        1);
    is_label = Equal(Iota(x.shape(), 1), classes);
    excess = Select(is_label, 0, Hinge(margin - TakeAlong(x, 1, classes) + x));
    TPU_REQUIRE(!class_weights ||
                (class_weights->rank() <= 1 && class_weights->numel() == x.size(1)));
    weights = (class_weights ? Take(Flatten(*class_weights), 0, classes) : Constant(1, x.dtype())) /
              x.size(1);
  }

  Value is_label, excess, weights;
};

Value MultiMargin(const Value& x, const Value& target, double power, double margin,
                  const Optional& class_weights, int64_t reduction) {
  TPU_REQUIRE(power == 1 || power == 2);
  MarginViolations margins(x, target, margin, class_weights);
  Value losses = Sum((power == 1 ? margins.excess : Square(margins.excess)) * margins.weights, {1});
  return Reduced(Reshape(losses, target.shape()), reduction);
}

Value MultiMarginBackward(const Value& grad, const Value& x, const Value& target, double power,
                          double margin, const Optional& class_weights, int64_t reduction) {
  MarginViolations margins(x, target, margin, class_weights);
  Value slopes = (power == 1 ? Sign(margins.excess) : 2 * margins.excess) * margins.weights;
  slopes = Select(margins.is_label, -Sum(slopes, {1}, kKeepDims), slopes);
  return Reshape(slopes * Unsqueeze(Shares(grad, target, reduction), -1), x.shape());
}

// Returns how often each class is listed in `target`, whose rows end at their first negative entry.
Value TimesListed(const Value& x, const Value& target) {
  Value classes = Convert(target, DType::Int);
  Value ended = Scan(classes < 0, Constant(false, DType::Bool), -1, Maximum);
  return PutAlong(FullLike(x, 0), -1, Select(ended, -1, classes), FullLike(x, 1), std::plus<>());
}

// Returns the hinge loss of every pair of a listed and an unlisted class, as [..., listed,
// unlisted].
Value HingeOfPairs(const Value& x, const Value& listed) {
  Value is_pair = (Unsqueeze(listed, -1) > 0) & Equal(Unsqueeze(listed, -2), 0);
  return Select(is_pair, Hinge(1 - Unsqueeze(x, -1) + Unsqueeze(x, -2)), 0);
}

Values MultilabelMargin(const Value& self, const Value& target, int64_t reduction) {
  Value x = AtLeast1D(self);
  TPU_REQUIRE(x.rank() <= 2 && x.size(-1) > 0 &&
              AtLeast1D(target).type == Type({x.shape(), DType::Long}));
  CheckRange(target, -1, x.size(-1) - 1, "target {} is out of range");
  Value listed = TimesListed(x, AtLeast1D(target));
  Value losses = Sum(HingeOfPairs(x, listed) * Unsqueeze(listed, -1), {x.rank() - 1, x.rank()});
  return {Reduced(losses / x.size(-1), reduction), Reshape(Sign(listed), target.shape())};
}

Value MultilabelMarginBackward(const Value& grad, const Value& self, const Value& target,
                               int64_t reduction) {
  Value x = AtLeast1D(self);
  Value listed = TimesListed(x, AtLeast1D(target));
  Value pulls = Sign(HingeOfPairs(x, listed)) * Unsqueeze(listed, -1);
  Value slopes = (Sum(pulls, {x.rank() - 1}) - Sum(pulls, {x.rank()})) /
                 (reduction == kMean ? x.numel() : x.size(-1));
  return Reshape(slopes * Unsqueeze(grad, -1), self.shape());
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
    {"multi_margin_loss", kWideFloats, MultiMargin},
    {"multi_margin_loss_backward", kWideFloats, MultiMarginBackward},
    {"multilabel_margin_loss_forward", kWideFloats, MultilabelMargin},
    {"multilabel_margin_loss_backward", kWideFloats, MultilabelMarginBackward},
};

}  // namespace
}  // namespace torch_tpu::lower
