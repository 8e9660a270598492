#pragma once

#include <type_traits>
#include <utility>

#include "lower/op.h"

// Calls a typed lowering with a list of arguments.
namespace torch_tpu::lower {
namespace adapter {

template <typename T>
struct Parameter {
  static constexpr Binding kBinding = std::is_same_v<T, Value>           ? Binding::kOperand
                                      : std::is_same_v<T, RuntimeScalar> ? Binding::kScalar
                                      : std::is_same_v<T, Factor>        ? Binding::kFactor
                                                                         : Binding::kConstant;

  static T From(const Argument& argument) {
    if constexpr (std::is_same_v<T, Unused>) {
      return {};
    } else if constexpr (std::is_same_v<T, Factor>) {
      return std::holds_alternative<Value>(argument) ? Factor{std::get<Value>(argument)} : Factor{};
    } else if constexpr (std::is_same_v<T, RuntimeScalar>) {
      return {std::get<Value>(argument)};
    } else if constexpr (std::is_same_v<T, DType>) {
      return static_cast<DType>(std::get<c10::Scalar>(argument).toLong());
    } else if constexpr (std::is_arithmetic_v<T>) {
      return std::get<c10::Scalar>(argument).to<T>();
    } else {
      return std::get<T>(argument);
    }
  }
};

template <typename T>
struct Parameter<std::optional<T>> {
  static constexpr Binding kBinding = Parameter<T>::kBinding;

  static std::optional<T> From(const Argument& argument) {
    if (std::holds_alternative<std::monostate>(argument)) return std::nullopt;
    return Parameter<T>::From(argument);
  }
};

inline Values AsValues(Value value) { return {std::move(value)}; }
inline Values AsValues(Values values) { return values; }

template <typename Result, typename... Parameters>
void Adapt(Lowering& lowering, Result (*function)(Parameters...)) {
  lowering.bindings = {Parameter<std::decay_t<Parameters>>::kBinding...};
  lowering.call = [function](const Arguments& arguments) {
    return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return AsValues(function(Parameter<std::decay_t<Parameters>>::From(arguments.at(kIndex))...));
    }(std::index_sequence_for<Parameters...>());
  };
}

}  // namespace adapter

// The unary plus turns a lambda into a function pointer, so that lowerings with the same signature
// share one instantiation of Adapt.
template <typename Function>
Lowering::Lowering(Function function) {
  adapter::Adapt(*this, +function);
}

}  // namespace torch_tpu::lower
