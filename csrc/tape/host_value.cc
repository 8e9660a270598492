#include "tape/host_value.h"

#include <atomic>
#include <utility>

#include "tape/kernel.h"

namespace torch_tpu::tape {
namespace {

// An int64 array may be a whole data set of tokens. Large narrower ones are images or weights.
constexpr int64_t kMostInt64Elements = int64_t{1} << 25;
constexpr int64_t kMostNarrowElements = int64_t{1} << 20;
// A counter that no check ever asks for must not keep its whole history.
constexpr int kMostDepth = 64;

}  // namespace

HostValueRef HostValue::OfUpload(const Type& type, const void* host) {
  int64_t most = type.dtype == DType::Long ? kMostInt64Elements : kMostNarrowElements;
  int64_t count = Product(type.shape);
  if (!hlo::IntArray::Supports(type.dtype) || count == 0 || count > most) return nullptr;
  static std::atomic<uint64_t> uploads = 0;
  auto value = std::make_shared<HostValue>();
  value->type_ = type;
  const auto* bytes = static_cast<const char*>(host);
  // Equal numbers have equal ids, so that what follows from them is computed only once.
  if (count == 1) {
    value->id_.Add(Spelling(type)).Add(std::string_view(bytes, type.bytes()));
  } else {
    value->id_.Add(++uploads);
  }
  value->bytes_.assign(bytes, bytes + type.bytes());
  return value;
}

HostValueRef HostValue::OfResult(const KernelRef& kernel, size_t result,
                                 std::span<const HostValueRef> operands) {
  const std::optional<hlo::Derivation>& derivation = kernel->derivations[result];
  if (!derivation) return nullptr;
  for (size_t argument : derivation->arguments) {
    if (!operands[argument] || operands[argument]->depth_ == kMostDepth) return nullptr;
  }
  auto value = std::make_shared<HostValue>();
  value->kernel_ = kernel;
  value->derivation_ = &*derivation;
  value->id_ = derivation->id;
  for (size_t argument : derivation->arguments) {
    value->arguments_.push_back(operands[argument]);
    value->id_.Add(operands[argument]->id_);
    value->depth_ = std::max(value->depth_, operands[argument]->depth_ + 1);
  }
  return value;
}

HostValueRef HostValue::Snapshot() {
  Get();
  return std::make_shared<HostValue>(*this);
}

const hlo::IntArray& HostValue::Get() {
  if (!bytes_.empty()) array_ = hlo::IntArray::Read(type_, std::exchange(bytes_, {}).data());
  if (!kernel_) return array_;
  std::vector<hlo::IntArray> arguments;
  arguments.reserve(arguments_.size());
  for (const HostValueRef& argument : arguments_) arguments.push_back(argument->Get());
  array_ = hlo::Evaluate(kernel_->body, *derivation_, arguments);
  kernel_ = nullptr;
  arguments_.clear();
  depth_ = 0;
  return array_;
}

}  // namespace torch_tpu::tape
