#include "graph/variant.h"

#include <algorithm>

#include "bucket/rewrite.h"

namespace torch_tpu::graph {
namespace {

using bucket::Padded;

// The parameter whose buffer a result could take over, or -1.
int Overwritten(const Kernel::Result& exact, const Padded& result,
                const std::vector<hlo::Parameter>& parameters) {
  bool grows = exact.overwrites < 0 && bucket::Moves(result.layout);
  int operand = grows ? result.extends : exact.overwrites;
  auto found = std::ranges::find_if(parameters, [&](const hlo::Parameter& parameter) {
    return !parameter.given && parameter.source == operand && parameter.type == result.value.type;
  });
  return found == parameters.end() ? -1 : static_cast<int>(found - parameters.begin());
}

}  // namespace

Variant BuildVariant(const Kernel& exact, const bucket::Motion& motion,
                     const std::vector<PaddingRef>& paddings, Numbers& numbers) {
  hlo::Function function;
  std::vector<Padded> arguments;
  for (int i = 0; i < std::ssize(paddings); ++i) {
    const Type& type = exact.body.arguments[i].type;
    bucket::Layout layout = paddings[i] ? paddings[i]->layout : bucket::Exact(type.shape);
    arguments.push_back(
        {function.AddParameter({{bucket::Bounds(layout), type.dtype}, i}), layout, i});
  }
  std::vector<Padded> results = bucket::Rewrite(exact.body, motion, arguments);
  hlo::Values returned;
  for (size_t i = 0; i < results.size(); ++i) {
    bool is_check = i >= exact.results.size();
    returned.push_back((is_check ? bucket::Cropped(results[i], 0) : results[i]).value);
  }
  auto [text, parameters, body] = function.Finish(returned);

  Variant variant;
  for (const hlo::Parameter& parameter : parameters) {
    DataRef number =
        parameter.given ? numbers.Get(*parameter.given, parameter.type.dtype) : DataRef();
    variant.sources.push_back({parameter.source, number});
  }
  // The bounds of its checks are the host's business, and so they stay out of its id.
  Kernel kernel{.definition = text,
                .checks = exact.checks,
                .libraries = exact.libraries,
                .id = Hash().Add(text).Add(exact.checks.size()),
                .op = exact.op,
                .origin = exact.origin};
  for (size_t i = 0; i < exact.results.size(); ++i) {
    const Type& type = results[i].value.type;
    int overwrites = Overwritten(exact.results[i], results[i], parameters);
    kernel.results.push_back({std::make_shared<Type>(type), overwrites});
    kernel.id.Add(overwrites);
    variant.result_paddings.push_back(PaddingOf(results[i].layout, type.dtype));
  }
  variant.kernel = std::make_shared<Kernel>(std::move(kernel));
  return variant;
}

}  // namespace torch_tpu::graph
