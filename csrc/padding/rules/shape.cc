// Ops that make arrays, or change only their shapes.

#include "padding/padding.h"
#include "padding/rule.h"

namespace torch_tpu::padding {
namespace {

// A table that varies, such as the weights of an interpolation, is padded on the host.
Padded PaddedTable(const Rewriting& op) {
  Padding padding{op.wanted, {Bounds(op.wanted), op.dtype()}};
  std::vector<char> bytes(padding.buffer_type.bytes());
  PadOnHost(padding, op.Details<std::string>().data(), bytes.data());
  return {op.add_table(padding.buffer_type, bytes.data()), op.wanted};
}

Paddeds PadConstant(Rewriting& op) {
  if (!op.varies) {
    const Type& type = op.instruction.results[0].type;
    return op.Repeat({}, Exact(type.shape));
  }
  if (!op.wanted.empty()) return {PaddedTable(op)};
  Parameter parameter{.type = {{}, op.dtype()}, .known_value = op.Details<ElementBytes>()};
  return {{Function::Current().AddParameter(parameter)}};
}

Paddeds PadIota(Rewriting& op) {
  auto dim = op.Details<int64_t>();
  if (op.wanted[dim].is_compact()) return op.Repeat({}, op.wanted);
  Value positions = Convert(Positions(op.wanted[dim]), op.dtype());
  return {{BroadcastInDim(positions, Bounds(op.wanted), {dim}), op.wanted}};
}

Paddeds PadBroadcast(Rewriting& op) {
  const Padded& x = op.operands[0];
  const auto& dims = op.Details<Dims>();
  Layout layout = op.wanted;
  for (size_t i = 0; i < dims.size(); ++i) {
    if (x.layout[i].size() > 1) layout[dims[i]] = x.layout[i];
  }
  return op.Repeat({x.value}, layout);
}

Paddeds PadTranspose(Rewriting& op) {
  const Padded& x = op.operands[0];
  return op.Repeat({x.value}, PickAxes(x.layout, op.Details<Dims>()));
}

// Between dtypes of different widths, the last dimension holds the parts of an element.
Paddeds PadBitcast(Rewriting& op) {
  Padded x = op.operands[0];
  const Value& result = op.instruction.results[0];
  if (x.value.rank() > result.rank()) x = Cropped(x, result.rank());
  Layout layout = x.layout;
  if (x.value.rank() < result.rank()) layout.push_back(Axis::Fixed(result.size(-1)));
  layout.resize(result.rank());
  return op.Repeat({x.value}, layout);
}

// Reshapes `x` to `layout`. A group is a run of dimensions flattened into one axis. `old_groups`
// says where each group has its padding in `x`, and `groups` where `layout` needs it. Elements move
// only if the two differ.
Padded Regrouped(const Padded& x, const Layout& old_groups, const Layout& groups,
                 const Layout& layout) {
  Value value = x.value;
  if (old_groups != groups)
    value = Arranged({Reshape(value, Bounds(old_groups)), old_groups}, groups).value;
  return {Reshape(value, Bounds(layout)), layout, x.extends};
}

Paddeds PadReshape(Rewriting& op) {
  const Padded& x = op.operands[0];
  const Dims& from = op.instruction.operands[0].shape();
  const Dims& to = op.instruction.results[0].shape();
  Layout old_groups, groups, layout;
  for (const auto& [inputs, outputs] : ReshapeGroups(from, to)) {
    old_groups.push_back(Merged(PickAxes(x.layout, inputs)));
    Layout axes =
        Split(old_groups.back(), Pick(to, outputs)).value_or(PickAxes(op.wanted, outputs));
    groups.push_back(Merged(axes));
    layout = JoinAxes(layout, axes);
  }
  return {Regrouped(x, old_groups, groups, layout)};
}

// XLA draws bits in row-major order, so a larger draw begins with the bits of the exact one. Draw
// with all padding at the end, and then rearrange.
Paddeds PadRandomBits(Rewriting& op) {
  Padded state = Cropped(op.operands[0], 0);
  Dims leading = Range(0, std::ssize(op.wanted));
  while (!leading.empty() && !op.wanted[leading.back()].is_dynamic()) leading.pop_back();
  Axis rows = Merged(PickAxes(op.wanted, leading));
  Layout rest = PickAxes(op.wanted, OtherDims(leading, std::ssize(op.wanted)));
  Layout drawn = JoinAxes({rows.Compacted()}, rest);
  Values results = op.Repeat({state.value}, {state.value.type, {Bounds(drawn), op.dtype()}});
  return {{results[0], state.layout},
          Regrouped({results[1]}, drawn, JoinAxes({rows}, rest), op.wanted)};
}

const Rules kRules = {
    {"stablehlo.constant", PadConstant},
    {"stablehlo.iota", PadIota},
    {"stablehlo.broadcast_in_dim", PadBroadcast},
    {"stablehlo.transpose", PadTranspose},
    {"stablehlo.bitcast_convert", PadBitcast},
    {"stablehlo.reshape", PadReshape},
    {"stablehlo.rng_bit_generator", PadRandomBits},
};

}  // namespace
}  // namespace torch_tpu::padding
