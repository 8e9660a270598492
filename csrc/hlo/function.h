#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/type.h"

namespace torch_tpu::hlo {

// An array in the function being built. A default Value stands for an absent one.
struct Value {
  int id = -1;
  Type type;
  // A Python number, which yields to tensors when dtypes are promoted.
  bool weak = false;

  bool defined() const { return id >= 0; }
  const Dims& shape() const { return type.shape; }
  DType dtype() const { return type.dtype; }
  int64_t rank() const { return std::ssize(type.shape); }
  int64_t numel() const { return Product(type.shape); }
  // A negative `dim` counts from the end.
  int64_t size(int64_t dim) const { return type.shape.at(dim < 0 ? dim + rank() : dim); }
};
using Values = std::vector<Value>;

struct Parameter {
  Type type;
  // The caller's own number for whatever it passes here.
  int source = 0;
  // Set for a number that the host supplies. Converting one asks the host for it again in the
  // new dtype, which keeps Python's doubles off the device.
  std::optional<Overflow> host_number;
  // A parameter with a name is part of an interface, and stays even if it is not used.
  std::string name;
};

// The body of a reduction, a sort or a loop.
struct Region {
  std::string text;
  std::vector<int> uses;
};
using RegionBody = std::function<Values(const Values&)>;

// A StableHLO function under construction. Ops go to the newest one on their thread.
class Function {
 public:
  struct Definition {
    // Everything that follows "func.func @name".
    std::string text;
    std::vector<Parameter> parameters;
  };

  Function();
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;
  ~Function();

  static Function& Current();

  Value AddParameter(Parameter parameter);
  const Parameter* FindParameter(const Value& value) const;
  // Lets result number `result` reuse the memory of `parameter`.
  void Alias(const Value& parameter, size_t result);

  Values Emit(std::string_view op, const Values& operands, const std::vector<Type>& results,
              std::string_view attributes = "", const std::vector<Region>& regions = {});
  Region BuildRegion(const std::vector<Type>& arguments, const RegionBody& body);

  // Leaves out the ops and parameters that `results` do not depend on.
  Definition Finish(const Values& results) const;

 private:
  struct Instruction {
    std::string text;
    std::vector<int> uses;
    std::vector<int> results;
  };
  struct Declared {
    Parameter parameter;
    int id;
    std::optional<size_t> aliased_result;
  };

  Value NewValue(Type type);

  Function* enclosing_;
  int value_count_ = 0;
  std::vector<Declared> parameters_;
  std::vector<Instruction> instructions_;
};

// Emits an op with one result into the current function.
Value Emit(std::string_view op, const Values& operands, const Type& result,
           std::string_view attributes = "", const std::vector<Region>& regions = {});

std::vector<Type> TypesOf(const Values& values);

}  // namespace torch_tpu::hlo
