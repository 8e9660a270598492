#pragma once

#include <set>

#include "trace/capture.h"
#include "trace/trace.h"

// Runs a function of tensors within a region of StableHLO, such as the body of a loop.
namespace torch_tpu::trace {

// Raises unless a function is being captured.
Trace& CurrentTrace();
hlo::Values ReadAll(const TensorList& tensors);
TensorList Placeholders(const hlo::Values& values);
// Drops the checks that `function` makes, for a caller who knows that they hold.
void WithoutChecks(const std::function<void()>& function);

// A region can return only what is declared, so all of its checks become one more result.
class RegionChecks {
 public:
  // Returns the function's results, and then whether its checks and `all_hold` all hold.
  hlo::Values Run(const TensorFunction& function, const hlo::Values& arguments,
                  hlo::Value all_hold);
  // Checks the last of the results, outside the region, and returns the others.
  TensorList Finish(hlo::Values results, const std::string& op_name) const;

 private:
  std::set<std::string> ops_;
};

}  // namespace torch_tpu::trace
