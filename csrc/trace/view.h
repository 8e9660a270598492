#pragma once

#include <optional>

#include "base/hash.h"
#include "hlo/function.h"

namespace torch_tpu::trace {

// Where a tensor's elements lie in its storage, counted in elements.
struct Geometry {
  Dims sizes;
  Dims strides;
  int64_t offset;
  DType dtype;
  int64_t storage_bytes;
};

// Throws if a non-empty tensor reaches past its storage, as after `storage.resize_(0)`.
void RequireFit(const Geometry& geometry);

// Solves a geometry into reshapes, transposes, slices and broadcasts of the array that its
// storage holds. Gather and scatter are left for overlapping or interleaved strides.
class View {
 public:
  // `stored` is null if the storage has never been written.
  View(Geometry geometry, const Type* stored);

  // Given a `runtime_offset`, the ops serve every offset with this same solution.
  hlo::Value Read(const hlo::Value& stored, const hlo::Value& runtime_offset) const;
  // Returns the storage's new contents.
  hlo::Value Write(const hlo::Value& stored, const hlo::Value& value,
                   const hlo::Value& runtime_offset) const;

  // Returns a hash that is equal for geometries that differ only in offset and can share their ops.
  Hash Solution() const;
  // Returns the type that the tensor is stored as if it fills its whole storage.
  Type DenseType() const;

 private:
  // The storage reshaped to `grid`, and a strided slice of that.
  struct Box {
    Dims grid, counts, steps;
    Dims Spans() const;
  };

  std::optional<Box> FindSteppedSlice(const Dims& stored_shape) const;
  std::optional<Box> FindBox(const Dims& stored_shape) const;
  hlo::Values Starts(const Box& box, const hlo::Value& runtime_offset) const;
  hlo::Value Addresses(const hlo::Value& runtime_offset) const;
  hlo::Value WritePart(const hlo::Value& all, const hlo::Value& part,
                       const hlo::Value& runtime_offset) const;

  Geometry geometry_;
  int64_t capacity_;
  // The dimensions that move through memory, outermost first.
  Dims order_;
  std::optional<Box> box_;
  // A view such as `x[:, ::2]` is read as a slice of the stored shape, so that all steps have the
  // same ops. A write keeps to `box_`, with which it can touch fewer elements.
  std::optional<Box> stepped_slice_;
};

}  // namespace torch_tpu::trace
