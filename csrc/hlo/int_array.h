#pragma once

#include <memory>
#include <vector>

#include "hlo/shape.h"

// Arrays of integers on the host, with the semantics of StableHLO's ops.
namespace torch_tpu::hlo {

class IntArray {
 public:
  using Elements = std::vector<int64_t>;
  using Operator = int64_t (*)(int64_t, int64_t);

  IntArray() = default;
  // `elements` are in row-major order. A single one stands for all.
  IntArray(Dims shape, Elements elements);
  // `host` holds an array of this type, whose dtype must be supported.
  static IntArray Read(const Type& type, const void* host);
  static bool Supports(DType dtype);

  const Dims& shape() const { return shape_; }
  bool is_splat() const { return elements_->size() == 1; }
  int64_t operator[](int64_t index) const { return (*elements_)[is_splat() ? 0 : index]; }

  // Wraps each element around, as if it were stored in `dtype`.
  IntArray Wrapped(DType dtype) const;
  IntArray Reshape(Dims shape) const;
  IntArray Broadcast(const Dims& shape, const Dims& dims) const;
  IntArray Transpose(const Dims& permutation) const;
  IntArray Reverse(const Dims& dims) const;
  IntArray Slice(const Placement& placement, const Dims& shape) const;
  // The array with `part` written into it. What would lie outside is left out.
  IntArray Overlay(const IntArray& part, const Placement& placement) &&;

  IntArray Combine(const IntArray& other, Operator combine) const;
  IntArray Select(const IntArray& if_true, const IntArray& if_false) const;
  IntArray Reduce(const Dims& dims, int64_t initial, Operator combine) const;
  IntArray Scan(int64_t dim, Operator combine) const;
  // The last dimension of `points` has an index for each of `dims`.
  IntArray Gather(const Dims& dims, const IntArray& points, const Dims& shape) const;
  IntArray Scatter(const Dims& dims, const IntArray& points, const IntArray& updates,
                   Operator combine) const;

 private:
  Elements Expanded() const;
  IntArray Strided(const Dims& shape, const Dims& strides, int64_t offset) const;

  Dims shape_;
  // Shared between copies, and so changed only by a sole owner.
  std::shared_ptr<Elements> elements_;
};

}  // namespace torch_tpu::hlo
