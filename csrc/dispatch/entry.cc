#include "dispatch/entry.h"

#include "dispatch/long_cat.h"
#include "dispatch/record.h"

namespace torch_tpu::dispatch {
namespace {

class BoxedEntry final : public c10::OperatorKernel {
 public:
  explicit BoxedEntry(const trace::Overload& overload) : overload_(&overload) {}

  void operator()(const c10::OperatorHandle& /*op*/, c10::DispatchKeySet /*keys*/,
                  trace::Stack* stack) {
    if (overload_->implementation->traits().joins_list) ShortenList(*overload_, *stack);
    Record(*overload_, *stack);
  }

 private:
  const trace::Overload* overload_;
};

c10::IValue Borrow(const at::Tensor& tensor) {
  return c10::MaybeOwnedTraits<at::Tensor>::createBorrow(tensor);
}

c10::IValue Borrow(const c10::Scalar& number) { return number; }

template <size_t kCount>
struct Borrowed {
  ~Borrowed() {
    for (c10::IValue& value : values) {
      if (value.isTensor()) value.toTensor().unsafeReleaseTensorImpl();
    }
  }

  std::array<c10::IValue, kCount> values;
};

// Boxing makes a second reference to each tensor. For one that Python owns, both making that and
// dropping it take the GIL, which costs more than all the rest of recording.
template <typename Self, typename... Others>
std::optional<torch::CppFunction> UnboxedIfFits(const trace::Overload& overload) {
  constexpr bool kInPlace = std::is_same_v<Self, at::Tensor&>;
  using Result = std::conditional_t<kInPlace, at::Tensor&, at::Tensor>;
  static const c10::FunctionSchema schema =
      c10::inferFunctionSchemaSingleReturn<Result(Self, Others...)>("", "");
  if (c10::findSchemaDifferences(schema, overload.schema)) return std::nullopt;
  if (kInPlace && overload.returned[0] != 0) return std::nullopt;

  return torch::CppFunction([&overload](Self self, Others... others) -> Result {
    Borrowed<1 + sizeof...(Others)> arguments{{Borrow(self), Borrow(others)...}};
    Tensors fresh = RecordCall(overload, arguments.values);
    if constexpr (kInPlace) {
      return self;
    } else {
      return std::move(fresh[0]);
    }
  });
}

// Returns an unboxed entry if the op takes a tensor and then these other arguments.
template <typename... Others>
std::optional<torch::CppFunction> Unboxed(const trace::Overload& overload) {
  return overload.written.empty() ? UnboxedIfFits<const at::Tensor&, const Others&...>(overload)
                                  : UnboxedIfFits<at::Tensor&, const Others&...>(overload);
}

}  // namespace

torch::CppFunction EntryFor(const trace::Overload& overload) {
  using at::Scalar;
  using at::Tensor;
  for (auto* common : {Unboxed<>, Unboxed<Tensor>, Unboxed<Scalar>, Unboxed<Tensor, Scalar>,
                       Unboxed<Tensor, Tensor, Scalar>}) {
    if (std::optional<torch::CppFunction> kernel = common(overload)) return std::move(*kernel);
  }
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoxedEntry>(overload));
}

}  // namespace torch_tpu::dispatch
