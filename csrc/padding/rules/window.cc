// Ops that slide a window. Once a bucket's padding is masked, it acts like the window's own
// padding.

#include "hlo/linear.h"
#include "hlo/reduce.h"
#include "padding/rule.h"

namespace torch_tpu::padding {
namespace {

// Returns the dimensions in which the window has a size, stride or padding that matters.
Dims SlidingDims(const Window& window) {
  Dims dims;
  for (int64_t i = 0; i < std::ssize(window.sizes); ++i) {
    bool is_still =
        window.sizes[i] == 1 && window.strides[i] == 1 && window.low[i] == 0 && window.high[i] == 0;
    if (!is_still) dims.push_back(i);
  }
  return dims;
}

// Returns the high padding with which the window takes `positions` positions along an input of
// `extent` elements.
int64_t HighPadding(const Window& window, size_t i, int64_t extent, int64_t positions) {
  int64_t reach = (window.sizes[i] - 1) * window.dilations[i] + 1;
  return (positions - 1) * window.strides[i] + reach - window.low[i] - extent;
}

// A scan's window is as long as its dimension. Growing it to the bound gives the same result, and
// keeps the exact size out of the program's text.
bool IsScan(const Window& window, int64_t dim, const Axis& axis) {
  return window.sizes[dim] == axis.size() && window.low[dim] == axis.size() - 1 &&
         window.high[dim] == 0 && window.dilations[dim] == 1;
}

// The functions below reduce along one dimension, with a window that is made of runtime scalars.
// `inputs` are compact in that dimension, and have `initial` in their padding.

// For a window that has a single position, as in a pooling over the whole length.
Values ReduceOnePosition(const Rewriting& op, Values inputs, const Values& initial, int64_t dim) {
  const auto& window = op.Details<Window>();
  Value distance = Iota(inputs[0].shape(), dim) + RuntimeInt(window.low[dim]);
  Value dilation = RuntimeInt(window.dilations[dim]);
  Value is_inside =
      Equal(distance % dilation, 0) & (distance / dilation < RuntimeInt(window.sizes[dim]));
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = Select(is_inside, inputs[i], initial[i]);
  return Reduce(inputs, initial, {dim}, op.bodies[0], KeepDims::kYes);
}

// Each round of a loop adds one element of the window to all positions.
Values ReduceTapByTap(const Rewriting& op, const Values& inputs, const Values& initial,
                      int64_t dim) {
  const auto& window = op.Details<Window>();
  int64_t positions = op.wanted[dim].bound();
  Dims shape = WithSize(inputs[0].shape(), dim, positions);
  Value starts =
      Iota({positions}, 0) * RuntimeInt(window.strides[dim]) - RuntimeInt(window.low[dim]);
  Value size = RuntimeInt(window.sizes[dim]), dilation = RuntimeInt(window.dilations[dim]);
  auto add_tap = [&](const Values& state) {
    const Value& tap = state.back();
    Value sources = starts + tap * dilation;
    Value exists = BroadcastInDim((sources >= 0) & (sources < inputs[0].size(dim)), shape, {dim});
    Values pairs;
    for (size_t i = 0; i < inputs.size(); ++i) {
      Value taken = MoveDim(Gather(inputs[i], {dim}, {sources}), 0, dim);
      pairs.push_back(Stack({state[i], Select(exists, taken, initial[i])}, 0));
    }
    Values next = Reduce(pairs, initial, {0}, op.bodies[0]);
    next.push_back(tap + 1);
    return next;
  };
  Values state;
  for (const Value& element : initial) state.push_back(BroadcastTo(element, shape));
  state.push_back(Constant(0, DType::Int));
  state = While(state, [&](const Values& now) { return now.back() < size; }, add_tap);
  state.pop_back();
  return state;
}

Paddeds PadReduceWindow(Rewriting& op) {
  Window window = op.Details<Window>();
  Dims dims = SlidingDims(window);
  auto middle = op.operands.begin() + std::ssize(op.operands) / 2;
  Paddeds inputs(op.operands.begin(), middle);
  Values initial = ValuesOf({middle, op.operands.end()});
  for (Padded& x : inputs) {
    for (int64_t dim : dims) x = Compacted(x, dim);
  }
  AlignAll(inputs);

  Layout layout = inputs[0].layout;
  Values operands;
  for (size_t i = 0; i < inputs.size(); ++i)
    operands.push_back(Masked(inputs[i], dims, initial[i]));

  auto is_scan = [&](int64_t dim) { return IsScan(window, dim, layout[dim]); };
  if (op.varies && !std::ranges::all_of(dims, is_scan)) {
    // XLA's windows are constants.
    for (int64_t dim : dims) {
      operands = op.wanted[dim].size() == 1 ? ReduceOnePosition(op, operands, initial, dim)
                                            : ReduceTapByTap(op, operands, initial, dim);
      layout[dim] = op.wanted[dim].Compacted();
    }
    return InLayout(operands, layout);
  }

  for (int64_t dim : dims) {
    if (is_scan(dim)) {
      window.sizes[dim] = layout[dim].bound();
      window.low[dim] = layout[dim].bound() - 1;
    }
    int64_t high = HighPadding(window, dim, layout[dim].bound(), op.wanted[dim].bound());
    window.high[dim] = std::max<int64_t>(high, 0);
    layout[dim] = op.wanted[dim].Compacted();
  }
  Values results = ReduceWindow(operands, initial, window, op.bodies[0]);
  for (Value& result : results) {
    for (int64_t dim : dims) result = Resized(result, dim, layout[dim].bound());
  }
  return InLayout(results, layout);
}

Paddeds PadSelectAndScatter(Rewriting& op) {
  Padded &x = op.operands[0], &updates = op.operands[1];
  const auto& window = op.Details<Window>();
  Dims dims = SlidingDims(window);
  for (int64_t dim : OtherDims(dims, x.value.rank())) Align(x, dim, updates, dim);
  for (int64_t dim : dims) {
    x = Compacted(x, dim);
    int64_t size = updates.layout[dim].size();
    int64_t positions = window.Positions(dim, x.layout[dim].bound());
    bool is_dynamic = x.layout[dim].is_dynamic() && positions > 1;
    updates =
        Arranged(updates, dim, is_dynamic ? Axis::Dynamic(size, positions) : Axis::Fixed(size));
  }
  const Value& zero = op.operands[2].value;
  return op.Repeat({Masked(x, dims, Lowest(zero.dtype())), Masked(updates, dims, zero), zero},
                   x.layout);
}

Paddeds PadConvolution(Rewriting& op) {
  Padded &x = op.operands[0], &kernel = op.operands[1];
  auto [convolution, precision] = op.Details<std::pair<Convolution, Precision>>();
  auto& [input, weights, output, window, input_dilations, feature_groups, batch_groups] =
      convolution;
  // Grouped convolutions divide a dimension by its exact size, so that dimension cannot be padded.
  if (feature_groups > 1) {
    x = Cropped(x, input.feature);
    kernel = Cropped(kernel, weights.feature);
  } else {
    Align(x, input.feature, kernel, weights.feature);
  }
  if (batch_groups > 1) x = Cropped(x, input.batch);
  if (feature_groups * batch_groups > 1) kernel = Cropped(kernel, weights.batch);

  int64_t rank = x.value.rank();
  Layout layout(rank);
  layout[output.batch] =
      batch_groups > 1 ? Axis::Fixed(op.wanted[output.batch].size()) : x.layout[input.batch];
  layout[output.feature] = kernel.layout[weights.batch];
  for (int64_t i = 0; i < rank - 2; ++i) {
    int64_t in = input.Spatial(rank)[i], across = weights.Spatial(rank)[i],
            out = output.Spatial(rank)[i];
    x = Compacted(x, in);
    kernel = Compacted(kernel, across);
    // Treat the elements past the last window as padding, so that they are masked. They would
    // otherwise be multiplied by the kernel's padding, and infinity times 0 is NaN.
    if (x.layout[in].is_dynamic() && window.high[i] < 0 && input_dilations[i] == 1) {
      x.layout[in] = Axis::Dynamic(x.layout[in].size() + window.high[i], x.layout[in].bound());
    }
    layout[out] = op.wanted[out].Compacted();
    window.sizes[i] = kernel.value.size(across);
    int64_t dilated = (x.value.size(in) - 1) * input_dilations[i] + 1;
    window.high[i] = HighPadding(window, i, dilated, layout[out].bound());
  }
  Value zero = Constant(0, x.value.dtype());
  return {{Convolve(Masked(x, OtherDims({input.batch}, rank), zero),
                    Masked(kernel, OtherDims({weights.batch}, rank), zero), convolution, op.dtype(),
                    precision),
           layout}};
}

const Rules kRules = {
    {"stablehlo.reduce_window", PadReduceWindow},
    {"stablehlo.select_and_scatter", PadSelectAndScatter},
    {"stablehlo.convolution", PadConvolution},
};

}  // namespace
}  // namespace torch_tpu::padding
