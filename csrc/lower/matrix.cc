#include "lower/matrix.h"

namespace torch_tpu::lower {

Value Adjoint(const Value& a) { return Conj(SwapLastDims(a)); }

Value Identity(const Dims& shape, DType dtype) {
  return Convert(Equal(Iota(shape, -2), Iota(shape, -1)), dtype);
}

Value Diagonal(const Value& a) {
  int64_t count = std::min(a.size(-2), a.size(-1));
  Value diagonal = Select(Identity(a.shape(), DType::Bool), a, 0);
  return SliceDim(Sum(diagonal, {a.rank() - 1}), -1, 0, count);
}

Value LowerTriangle(const Value& a) {
  return Select(Iota(a.shape(), -1) <= Iota(a.shape(), -2), a, 0);
}

Value UpperTriangle(const Value& a) {
  return Select(Iota(a.shape(), -1) >= Iota(a.shape(), -2), a, 0);
}

Value TakeRows(const Value& a, const Value& order) {
  Values indices;
  for (int64_t dim = 0; dim < a.rank() - 2; ++dim) indices.push_back(Iota(order.shape(), dim));
  indices.push_back(order);
  return Gather(a, Range(0, a.rank() - 1), indices);
}

Values BroadcastBatches(const Value& a, const Value& b) {
  Dims batch = BroadcastShapes(Leading(a.shape(), 2), Leading(b.shape(), 2));
  return {BroadcastTo(a, Join(batch, Trailing(a.shape(), 2))),
          BroadcastTo(b, Join(batch, Trailing(b.shape(), 2)))};
}

Value ExactMatmul(const Value& a, const Value& b) {
  Dims batch = Range(0, a.rank() - 2);
  return Dot(a, {batch, {a.rank() - 1}}, b, {batch, {b.rank() - 2}}, a.dtype(),
             Precision::kHighest);
}

Value OrthogonalFactor(const Value& vectors, const Value& scales, int64_t columns) {
  Dims shape = WithSize(vectors.shape(), -1, columns);
  if (scales.numel() == 0) return Identity(shape, vectors.dtype());
  return HouseholderProduct(PadDim(vectors, ZeroOf(vectors), -1, 0, columns - vectors.size(-1)),
                            scales);
}

void CheckInfo(const Value& info, const std::string& message) {
  CheckRange(info, 0, 0, message, Check::Raises::kLinAlgError);
}

}  // namespace torch_tpu::lower
