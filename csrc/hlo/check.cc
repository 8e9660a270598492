#include "hlo/check.h"

#include <c10/util/Exception.h>

#include "hlo/elementwise.h"
#include "hlo/reduce.h"

namespace torch_tpu::hlo {

void Check::Throw(int64_t offender, const std::string& advice) const {
  std::string text = message + advice;
  if (size_t at = text.find("{}"); at != std::string::npos) {
    text.replace(at, 2, std::to_string(offender));
  }
  if (raises == Raises::kIndexError) C10_THROW_ERROR(IndexError, text);
  if (raises == Raises::kLinAlgError) C10_THROW_ERROR(LinAlgError, text);
  C10_THROW_ERROR(Error, text);
}

Value Verdict(const Value& x, int64_t low, int64_t high) {
  Value least = Convert(Min(x, AllDims(x)), DType::Long);
  Value greatest = Convert(Max(x, AllDims(x)), DType::Long);
  Value passes = (least >= low) & (greatest <= high);
  return Stack({Convert(passes, DType::Long), Select(least < low, least, greatest)}, 0);
}

Value HasPassed(const Value& verdict) { return Convert(At(verdict, 0, 0), DType::Bool); }

}  // namespace torch_tpu::hlo
