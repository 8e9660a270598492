#pragma once

#include <memory>
#include <vector>

#include "hlo/shape.h"

// An array of integers on the host. Its methods have the semantics of StableHLO's ops.
namespace torch_tpu::hlo {

class IntArray {
 public:
  using Elements = std::vector<int64_t>;
  using Operator = int64_t (*)(int64_t, int64_t);

  IntArray() = default;
  // `elements` are in row-major order. A single element fills the whole array (a splat).
  IntArray(Dims shape, Elements elements);
  // Copies an array of this type from host memory. Its dtype must be supported.
  static IntArray Read(const Type& type, const void* host);
  // Copies the array to host memory, as elements of this type.
  void Write(const Type& type, void* host) const;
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
  // Returns the array with `part` written into it. Elements that would fall outside are dropped.
  IntArray Overlay(const IntArray& part, const Placement& placement) &&;

  IntArray Combine(const IntArray& other, Operator combine) const;
  IntArray Select(const IntArray& if_true, const IntArray& if_false) const;
  IntArray Reduce(const Dims& dims, int64_t initial, Operator combine) const;
  IntArray Scan(int64_t dim, Operator combine) const;
  // In Gather and Scatter, the last dimension of `points` holds one index for each of `dims`.
  IntArray Gather(const Dims& dims, const IntArray& points, const Dims& shape) const;
  IntArray Scatter(const Dims& dims, const IntArray& points, const IntArray& updates,
                   Operator combine) const;

 private:
  Elements Expanded() const;
  IntArray Strided(const Dims& shape, const Dims& strides, int64_t offset) const;

  Dims shape_;
  // Copies of an array share their elements, so only a sole owner may change them.
  std::shared_ptr<Elements> elements_;
};

}  // namespace torch_tpu::hlo
