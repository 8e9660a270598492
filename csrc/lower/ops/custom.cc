// Calls to StableHLO that the user has written.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

// Calls the function `symbol`, which the StableHLO text `library` defines. `results` are the
// tensors to be written, and give the call its result types.
Values CallFunction(const Values& operands, const Values& results, const std::string& symbol,
                    const std::string& library) {
  Context::Current()->libraries.insert(library);
  return Function::Current().Emit("func.call", operands, TypesOf(results), {"callee = @" + symbol});
}

const Table kOps = {
    {"call(Tensor[] operands, Tensor(a!)[] results, str symbol, str library) -> ()", kStorable,
     CallFunction},
};

}  // namespace
}  // namespace torch_tpu::lower
