#include "lower/context.h"

#include "hlo/random_bits.h"

namespace torch_tpu::lower {

Context*& Context::Current() {
  thread_local Context* current = nullptr;
  return current;
}

const Type& ResultType(size_t index) { return Context::Current()->result_types.at(index); }

Precision MatmulPrecision() { return Context::Current()->precision; }

bool IsFirstContiguous() { return Context::Current()->first_is_contiguous; }

Value DrawBits(const Dims& shape, DType dtype) {
  Context& context = *Context::Current();
  Value bits = RandomBits(context.seed, context.counter + context.draws, {shape, dtype});
  // PyTorch's tools expect a generator's offset to stay a multiple of 4.
  context.draws += (bits.numel() + 3) / 4 * 4;
  return bits;
}

int64_t ReadSize(const Value& size) {
  Context& context = *Context::Current();
  if (context.size) return *context.size;
  context.wanted_size = Convert(size, DType::Long);
  TORCH_CHECK(false, "the shape of ", context.op_name, " depends on values");
}

void CheckRange(const Value& x, int64_t low, int64_t high, const std::string& message,
                Check::Raises raises) {
  if (x.numel() == 0) return;
  Context& context = *Context::Current();
  context.checks.push_back({context.op_name + ": " + message, raises});
  context.verdicts.push_back(Verdict(x, low, high));
}

void CheckAll(const Value& condition, const std::string& message) {
  CheckRange(condition, 1, 1, message);
}

Value CheckedIndex(const Value& index, int64_t size, Negative negative, Check::Raises raises) {
  TPU_REQUIRE(index.dtype() == DType::Long || index.dtype() == DType::Int);
  TPU_REQUIRE(size > 0 || index.numel() == 0);
  bool wraps = negative == Negative::kWraps;
  CheckRange(index, wraps ? -size : 0, size - 1,
             "index {} is out of bounds for a dimension of size " + std::to_string(size), raises);
  Value narrow = Convert(index, IndexDType(size));
  return wraps ? Select(narrow < 0, narrow + size, narrow) : narrow;
}

}  // namespace torch_tpu::lower
