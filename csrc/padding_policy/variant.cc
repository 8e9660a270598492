#include "padding_policy/variant.h"

#include <algorithm>

#include "padding/rewrite.h"

namespace torch_tpu::padding_policy {
namespace {

using padding::Padded;
using Paddeds = std::vector<Padded>;

// The parameter that stands for this operand of the exact kernel, or -1.
int ParameterOf(int operand, const std::vector<hlo::Parameter>& parameters) {
  auto found = std::ranges::find_if(parameters, [&](const hlo::Parameter& parameter) {
    return !parameter.known_value && parameter.source == operand;
  });
  return found == parameters.end() ? -1 : static_cast<int>(found - parameters.begin());
}

// The parameter whose buffer a result could take over, or -1.
int Reused(const Kernel::Result& exact, const Padded& result,
           const std::vector<hlo::Parameter>& parameters) {
  bool grows = exact.reuses < 0 && padding::IsDynamic(result.layout);
  int parameter = ParameterOf(grows ? result.extends : exact.reuses, parameters);
  return parameter >= 0 && parameters[parameter].type == result.value.type ? parameter : -1;
}

padding::Layout LayoutOf(const PaddingRef& padding, const Type& type) {
  return padding ? padding->layout : padding::Exact(type.shape);
}

// `compute` emits what the kernel does with its padded arguments. It may add to `tables`, whose
// parameters are numbered after the arguments.
Variant Build(const Kernel& exact, const std::vector<PaddingRef>& paddings, RuntimeScalars& scalars,
              c10::function_ref<Paddeds(Paddeds)> compute,
              const std::vector<DataRef>& tables = {}) {
  hlo::Function function;
  Paddeds arguments;
  for (int i = 0; i < std::ssize(paddings); ++i) {
    const Type& type = exact.body.arguments[i].type;
    padding::Layout layout = LayoutOf(paddings[i], type);
    arguments.push_back(
        {function.AddParameter({{padding::Bounds(layout), type.dtype}, i}), layout, i});
  }
  Paddeds results = compute(arguments);
  hlo::Values returned;
  for (size_t i = 0; i < results.size(); ++i) {
    bool is_verdict = i >= exact.results.size();
    returned.push_back((is_verdict ? padding::Cropped(results[i], 0) : results[i]).value);
  }
  auto [text, parameters, body] = function.Finish(returned);

  Variant variant;
  for (const hlo::Parameter& parameter : parameters) {
    DataRef constant;
    if (parameter.known_value) {
      constant = scalars.Get(*parameter.known_value, parameter.type.dtype);
    } else if (parameter.source >= std::ssize(paddings)) {
      constant = tables[parameter.source - paddings.size()];
    }
    variant.sources.push_back({parameter.source, constant});
  }
  // The checks' messages name exact sizes, and so they stay out of the kernel's id.
  Kernel kernel{.definition = text,
                .checks = exact.checks,
                .gate = ParameterOf(exact.gate, parameters),
                .libraries = exact.libraries,
                .id = Hash().Add(text).Add(exact.checks.size()),
                .op = exact.op,
                .origin = exact.origin,
                .exposure = hlo::ExposureOf(body)};
  kernel.id.Add(kernel.gate);
  kernel.is_padded = true;
  if (IsOnMesh()) kernel.body = std::move(body);
  for (size_t i = 0; i < exact.results.size(); ++i) {
    const Type& type = results[i].value.type;
    int reuses = Reused(exact.results[i], results[i], parameters);
    kernel.results.push_back({std::make_shared<Type>(type), reuses});
    kernel.id.Add(reuses);
    variant.result_paddings.push_back(padding::PaddingOf(results[i].layout, type.dtype));
  }
  variant.kernel = std::make_shared<Kernel>(std::move(kernel));
  return variant;
}

// A kernel that returns its one operand.
Kernel Identity(const Type& type) {
  hlo::Function function;
  hlo::Value array = function.AddParameter({type});
  return {.results = {{std::make_shared<Type>(type)}},
          .op = Hash().Add("padding"),
          .origin = std::make_shared<Origin>(Origin{"padding", {type}, {type}}),
          .body = function.Finish({array}).body};
}

}  // namespace

Variant BuildVariant(const Kernel& exact, const padding::Dynamism& dynamism,
                     const padding::BucketOf& bucket_of, const std::vector<PaddingRef>& paddings,
                     RuntimeScalars& scalars, const Uploader& upload) {
  std::vector<DataRef> tables;
  auto add_table = [&](const Type& type, const void* bytes) {
    int source = static_cast<int>(paddings.size() + tables.size());
    tables.push_back(upload(type, bytes, nullptr));
    return hlo::Function::Current().AddParameter({type, source});
  };
  auto rewrite = [&](const Paddeds& arguments) {
    try {
      return padding::Rewrite(exact.body, dynamism, bucket_of, add_table, arguments);
    } catch (const c10::Error& error) {
      throw RewriteError(error.msg());
    } catch (const std::exception& error) {
      throw RewriteError(error.what());
    }
  };
  return Build(exact, paddings, scalars, rewrite, tables);
}

Variant BuildCroppingVariant(const Kernel& exact, const std::vector<PaddingRef>& paddings,
                             const std::vector<PaddingRef>& result_paddings,
                             RuntimeScalars& scalars) {
  return Build(exact, paddings, scalars, [&](Paddeds arguments) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      arguments[i] = Arranged(arguments[i], padding::Exact(exact.body.arguments[i].shape()));
    }
    Paddeds results = padding::Rewrite(exact.body, padding::Dynamism(), padding::FineBucket,
                                       /*add_table=*/{}, arguments);
    for (size_t i = 0; i < result_paddings.size(); ++i) {
      results[i] = Arranged(results[i], LayoutOf(result_paddings[i], *exact.results[i].type));
    }
    return results;
  });
}

Variant BuildRepaddingVariant(const Type& type, const PaddingRef& from, const PaddingRef& to,
                              RuntimeScalars& scalars) {
  return Build(Identity(type), {from}, scalars, [&](const Paddeds& arguments) {
    return Paddeds{Arranged(arguments[0], LayoutOf(to, type))};
  });
}

}  // namespace torch_tpu::padding_policy
