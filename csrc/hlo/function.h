#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "hlo/instruction.h"

namespace torch_tpu::hlo {

struct Parameter {
  Type type;
  // An index of the caller's choosing, by which it later finds the argument to pass here.
  int source = 0;
  // Set if the parameter is a runtime scalar. Converting one adds a parameter of the new dtype, so
  // the host does the conversion and Python's doubles never reach the device.
  std::optional<Overflow> runtime_scalar;
  // A named parameter is part of an interface, so it is kept even if the function does not use it.
  std::string name;
  // Set for a runtime scalar whose value is already known, but must stay out of the function's text
  // so that other values can share the program.
  std::optional<ElementBytes> known_value;
  // An attribute to declare the parameter with, as "name = value".
  std::string attribute;
};

using RegionBody = std::function<Values(const Values&)>;

// A StableHLO function under construction. Ops are emitted into the innermost Function that is
// alive on the calling thread.
class Function {
 public:
  struct Definition {
    // The text that follows "func.func @name". It includes the guards of guard.h, but `body` does
    // not.
    std::string text;
    std::vector<Parameter> parameters;
    Region body;
  };

  Function();
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;
  ~Function();

  static Function& Current();

  Value AddParameter(Parameter parameter);
  const Parameter* FindParameter(const Value& value) const;
  // Returns the op that has computed `value`, or null. The next Emit invalidates the pointer.
  const Instruction* FindInstruction(const Value& value) const;
  // Lets the result at index `result` reuse the memory of `parameter`.
  void Alias(const Value& parameter, size_t result);

  Values Emit(std::string_view op, const Values& operands, const std::vector<Type>& results,
              Attributes attributes = {}, std::vector<Region> regions = {});
  Region BuildRegion(const std::vector<Type>& arguments, const RegionBody& body);

  // Ends the function, and drops the ops and parameters that `results` do not depend on. Nothing
  // may be called after it. `attributes` is empty, or has one for each result.
  Definition Finish(const Values& results, const std::vector<std::string>& attributes = {});

 private:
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
           Attributes attributes = {}, std::vector<Region> regions = {});

}  // namespace torch_tpu::hlo
