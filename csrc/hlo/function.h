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
  // The caller's own number for whatever it passes here.
  int source = 0;
  // Set for a number that the host supplies. Converting one asks the host for it again in the
  // new dtype, which keeps Python's doubles off the device.
  std::optional<Overflow> runtime_scalar;
  // A parameter with a name is part of an interface, and stays even if it is not used.
  std::string name;
  // Set for a number that is known already, but should stay out of the function's text.
  std::optional<ElementBytes> known_value;
};

using RegionBody = std::function<Values(const Values&)>;

// A StableHLO function under construction. Ops go to the newest one on their thread.
class Function {
 public:
  struct Definition {
    // Everything that follows "func.func @name". It has the guards of guard.h, and `body` has none.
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
  // Lets result number `result` reuse the memory of `parameter`.
  void Alias(const Value& parameter, size_t result);

  Values Emit(std::string_view op, const Values& operands, const std::vector<Type>& results,
              Attributes attributes = {}, std::vector<Region> regions = {});
  Region BuildRegion(const std::vector<Type>& arguments, const RegionBody& body);

  // Leaves out the ops and parameters that `results` do not depend on. Call it once, and last.
  Definition Finish(const Values& results);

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
