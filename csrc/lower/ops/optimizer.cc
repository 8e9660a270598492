// The fused optimizers and gradient scaling. The foreach forms use the pointwise ops.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

// Converts a hyperparameter to a scalar in the dtype of `x`, which is float32 or float64.
Value Like(const Value& x, const Value& number) { return Reshape(Convert(number, x.dtype()), {}); }

// Subtracts in double precision, where 1 - 0.999 keeps its digits.
Value OneMinus(const Value& number) { return 1 - Convert(number, DType::Double); }

// One step of an optimizer, which collects the new values of its lists of tensors. List 0 holds the
// parameters, and list 1 the gradients.
class Step {
 public:
  Step(std::vector<Values> lists, bool maximize, Optional grad_scale, Optional found_inf)
      : lists_(std::move(lists)),
        maximize_(maximize),
        grad_scale_(std::move(grad_scale)),
        found_inf_(std::move(found_inf)) {
    for (const Values& list : lists_) updated_.emplace_back(list.size());
  }

  Value Get(size_t list, size_t i) const { return Widen(lists_[list].at(i)); }

  // Records a tensor's new value, and returns `value`. If the gradients overflowed, the tensor
  // keeps its old value.
  Value Set(size_t list, size_t i, const Value& value) {
    updated_[list].at(i) =
        found_inf_ ? Select(Equal(Reshape(*found_inf_, {}), 1), Get(list, i), value) : value;
    return value;
  }

  Value Gradient(size_t i) {
    Value grad = Get(1, i);
    if (grad_scale_) grad = Set(1, i, grad / Like(grad, *grad_scale_));
    return maximize_ ? -grad : grad;
  }

  Values Results() const {
    Values all;
    for (const Values& list : updated_) all.insert(all.end(), list.begin(), list.end());
    return all;
  }

 private:
  std::vector<Values> lists_;
  std::vector<Values> updated_;
  bool maximize_;
  Optional grad_scale_;
  Optional found_inf_;
};

enum class Decay : bool { kInGradient, kDecoupled };

template <Decay kDecay>
Values Adam(const Values& parameters, const Values& grads, const Values& means,
            const Values& squares, const Values& max_squares, const Values& counts,
            const RuntimeScalar& lr, const RuntimeScalar& beta1, const RuntimeScalar& beta2,
            const RuntimeScalar& decay, const RuntimeScalar& eps, bool amsgrad, bool maximize,
            const Optional& grad_scale, const Optional& found_inf) {
  Step step({parameters, grads, means, squares, max_squares}, maximize, grad_scale, found_inf);
  Value rate1 = OneMinus(beta1);
  Value rate2 = OneMinus(beta2);
  for (size_t i = 0; i < parameters.size(); ++i) {
    Value p = step.Get(0, i);
    Value grad = step.Gradient(i);
    if (kDecay == Decay::kDecoupled) {
      p = p * (1 - Like(p, lr) * Like(p, decay));
    } else {
      grad = grad + Like(p, decay) * p;
    }
    Value mean = step.Set(2, i, step.Get(2, i) + Like(p, rate1) * (grad - step.Get(2, i)));
    Value square = step.Set(3, i, Like(p, beta2) * step.Get(3, i) + Like(p, rate2) * grad * grad);
    if (amsgrad) square = step.Set(4, i, Maximum(step.Get(4, i), square));

    // Adam's bias correction, 1 - beta^count, where `rate` is 1 - beta.
    auto correction = [&](const Value& rate) {
      return -Expm1(Like(p, counts.at(i)) * Log1p(-Like(p, rate)));
    };
    Value spread = Sqrt(square) / Sqrt(correction(rate2)) + Like(p, eps);
    step.Set(0, i, p - Like(p, lr) / correction(rate1) * mean / spread);
  }
  return step.Results();
}

Values Sgd(const Values& parameters, const Values& grads, const Values& velocities,
           const RuntimeScalar& decay, const RuntimeScalar& momentum, const RuntimeScalar& lr,
           const RuntimeScalar& dampening, bool nesterov, bool maximize, bool is_first_step,
           const Optional& grad_scale, const Optional& found_inf) {
  Step step({parameters, grads, velocities}, maximize, grad_scale, found_inf);
  for (size_t i = 0; i < parameters.size(); ++i) {
    Value p = step.Get(0, i);
    Value grad = step.Gradient(i) + Like(p, decay) * p;
    if (!velocities.empty()) {
      Value velocity = step.Set(
          2, i,
          is_first_step ? grad
                        : Like(p, momentum) * step.Get(2, i) + (1 - Like(p, dampening)) * grad);
      grad = nesterov ? grad + Like(p, momentum) * velocity : velocity;
    }
    step.Set(0, i, p - Like(p, lr) * grad);
  }
  return step.Results();
}

enum class Counts : bool { kRead, kDeclaredMutable };

template <Counts kCounts>
Values Adagrad(const Values& parameters, const Values& grads, const Values& sums,
               const Values& counts, const RuntimeScalar& lr, const RuntimeScalar& lr_decay,
               const RuntimeScalar& decay, const RuntimeScalar& eps, bool maximize,
               const Optional& grad_scale, const Optional& found_inf) {
  Step step({parameters, grads, sums, kCounts == Counts::kRead ? Values{} : counts}, maximize,
            grad_scale, found_inf);
  for (size_t i = 0; i < parameters.size(); ++i) {
    Value p = step.Get(0, i);
    Value grad = step.Gradient(i) + Like(p, decay) * p;
    Value sum = step.Set(2, i, step.Get(2, i) + grad * grad);
    Value rate = Like(p, lr) / (1 + (Like(p, counts.at(i)) - 1) * Like(p, lr_decay));
    step.Set(0, i, p - rate * grad / (Sqrt(sum) + Like(p, eps)));
  }
  return step.Results();
}

Values Unscale(const Values& grads, Value found_inf, const Value& inverse_scale) {
  Values results;
  for (const Value& grad : grads) {
    found_inf = Select(Max(IsNan(grad) | IsInf(grad), AllDims(grad)), 1, found_inf);
    results.push_back(Widen(grad) * Like(Widen(grad), inverse_scale));
  }
  results.push_back(found_inf);
  return results;
}

Values UpdateScale(const Value& scale, const Value& streak, const Value& found_inf, double growth,
                   double backoff, int64_t interval) {
  Value overflowed = NotEqual(Reshape(found_inf, {}), 0);
  Value is_due = Equal(Reshape(streak, {}) + 1, interval);
  Value grown = Select(is_due & ~IsInf(scale * growth), scale * growth, scale);
  return {Select(overflowed, scale * backoff, grown), Select(overflowed | is_due, 0, streak + 1)};
}

const Table kOps = {
    {"_fused_adam_ _fused_adam_.tensor_lr", kFloats, Adam<Decay::kInGradient>},
    {"_fused_adamw_ _fused_adamw_.tensor_lr", kFloats, Adam<Decay::kDecoupled>},
    {"_fused_sgd_ _fused_sgd_.tensor_lr", kFloats, Sgd},
    {"_fused_adagrad_", kFloats, Adagrad<Counts::kDeclaredMutable>},
    {"_fused_adagrad_.tensor_lr", kFloats, Adagrad<Counts::kRead>},
    {"_amp_foreach_non_finite_check_and_unscale_", kFloats, Unscale},
    {"_amp_update_scale_", kFloats, UpdateScale},
};

}  // namespace
}  // namespace torch_tpu::lower
