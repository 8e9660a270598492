#include "lower/max_pool.h"

namespace torch_tpu::lower {

Value PlanePositions(const Value& x, int64_t count) {
  Dims plane = Trailing(x.shape(), count);
  return BroadcastTo(Reshape(Iota({Product(plane)}, 0), plane), x.shape());
}

Value StaysMaximum(const Value& a, const Value& b) { return ~((b > a) | IsNan(b)); }

Values KeepMaximum(const Values& pairs) {
  const Value &a = pairs[0], &a_position = pairs[1], &b = pairs[2], &b_position = pairs[3];
  Value keeps_a = Select(a_position < b_position, StaysMaximum(a, b), ~StaysMaximum(b, a));
  return {Select(keeps_a, a, b), Select(keeps_a, a_position, b_position)};
}

Value SpreadToPositions(const Value& grad, const Value& positions, const Dims& shape, int64_t count,
                        const Combine& combine) {
  auto flat = [&](const Dims& dims) {
    return Join(Leading(dims, count), {Product(Trailing(dims, count))});
  };
  Value updates = Reshape(Widen(grad), flat(grad.shape()));
  Value sums = PutAlong(Constant(0, updates.dtype(), flat(shape)), -1,
                        Reshape(Convert(positions, DType::Int), updates.shape()), updates, combine);
  return Reshape(Convert(sums, grad.dtype()), shape);
}

}  // namespace torch_tpu::lower
