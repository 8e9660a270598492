#include "pjrt/cpu_updates.h"

#include <c10/util/StringUtil.h>
#include <c10/util/accumulate.h>

#include <charconv>
#include <functional>
#include <vector>

#include "pjrt/program_text.h"

namespace torch_tpu::pjrt {
namespace {

using Extents = std::vector<int64_t>;

// Returns the numbers at the start of `text`, as in "2x3xbf16>" or "2, 3]".
Extents LeadingNumbers(std::string_view text) {
  Extents numbers;
  int64_t number = 0;
  while (std::from_chars(text.data(), text.data() + text.size(), number).ec == std::errc()) {
    numbers.push_back(number);
    text.remove_prefix(text.find_first_not_of("0123456789"));
    text.remove_prefix(text.find_first_not_of("x, "));
  }
  return numbers;
}

std::string TensorOf(const Extents& shape, std::string_view element) {
  return c10::str("tensor<", c10::Join("x", shape), shape.empty() ? "" : "x", element, ">");
}

struct TypedName {
  Extents shape() const {
    return LeadingNumbers(std::string_view(type).substr(type.find('<') + 1));
  }
  int64_t numel() const { return c10::multiply_integers(shape()); }

  std::string name, type;
};

// Each round of a loop over a scatter's points passes over the first dimension, and copies one
// entry of it a few times. Costs are in copied elements.
bool LoopBeatsCopy(const TypedName& array, int64_t points) {
  constexpr int64_t kCostOfRound = 32768, kCopiesOfEntry = 2;
  int64_t entries = array.shape()[0];
  int64_t cost = kCostOfRound + entries + kCopiesOfEntry * array.numel() / entries;
  // The alternative copies the array twice.
  return points <= 2 * array.numel() / cost;
}

// An op that only overwrites part of an array, in the form that hlo/ prints.
struct Overwriting {
  std::string_view text;
  bool is_scatter = false;
};

Overwriting OverwritingAt(std::string_view text) {
  std::string_view rest = text;
  std::string_view line = TakeLine(rest);
  size_t equals = line.find(" = ");
  if (equals == kNowhere || line.substr(0, equals).find_first_of(":{") != kNowhere) return {};
  std::string_view op = line.substr(equals + 3);
  if (op.starts_with("\"stablehlo.dynamic_update_slice\"")) return {line};
  if (!op.starts_with("\"stablehlo.scatter\"")) return {};

  // The body of such a scatter just returns its second argument.
  std::string_view arguments = TakeLine(rest);
  if (arguments.find("^body(") == kNowhere) return {};
  TakeName(arguments);
  std::string_view update = TakeName(arguments);
  update.remove_suffix(1);
  if (TakeLine(rest).find(c10::str("\"stablehlo.return\"(", update, ")")) == kNowhere) return {};
  TakeLine(rest);
  return {text.substr(0, text.size() - rest.size()), true};
}

class UpdateRewriter {
 public:
  explicit UpdateRewriter(bool is_on_mesh) : is_on_mesh_(is_on_mesh) {}

  std::string Run(std::string_view stablehlo) {
    while (!stablehlo.empty()) {
      Overwriting op = OverwritingAt(stablehlo);
      if (op.text.empty() || !op.text.ends_with("bf16>)\n")) {
        text_ += TakeLine(stablehlo);
      } else {
        Rewrite(op);
        stablehlo.remove_prefix(op.text.size());
      }
    }
    return std::move(text_);
  }

 private:
  void Rewrite(const Overwriting& op) {
    std::string_view names = op.text.substr(0, op.text.find(')'));
    std::string_view types = op.text.substr(op.text.rfind(" : ("));
    std::string_view result = TakeName(names);
    std::vector<TypedName> operands;
    while (!names.empty())
      operands.push_back({std::string(TakeName(names)), std::string(TakeType(types))});

    TypedName updated = op.is_scatter ? Scatter(op.text, operands)
                                      : UpdateSlice(operands[0], operands[1],
                                                    {operands.begin() + 2, operands.end()});
    // The rest of the program knows the result by its old name.
    text_ += c10::str(result, " = stablehlo.reshape ", updated.name, " : (", updated.type, ") -> ",
                      updated.type, "\n");
  }

  // The plugin fuses these ops into one pass in place, which skips the rows that do not change.
  TypedName UpdateSlice(const TypedName& x, const TypedName& update,
                        std::vector<TypedName> starts) {
    TypedName bits = Bitcast(x, "ui16");
    starts.insert(starts.begin(), {bits, Bitcast(update, "ui16")});
    return Bitcast(Emit("dynamic_update_slice", starts, bits.type), "bf16");
  }

  TypedName Scatter(std::string_view op, const std::vector<TypedName>& operands) {
    const TypedName &array = operands[0], &points = operands[1], &updates = operands[2];
    constexpr std::string_view kField = "scatter_dims_to_operand_dims = [";
    Extents dims = LeadingNumbers(op.substr(op.find(kField) + kField.size()));
    // On a mesh, each round of a loop might gather the array.
    if (!is_on_mesh_ && dims.at(0) == 0 && LoopBeatsCopy(array, points.numel() / std::ssize(dims)))
      return PointByPoint(array, points, updates, dims);

    // The plugin fuses nothing with a scatter, so the bitcasts are copies, if quick ones.
    size_t attributes = op.rfind("})", op.find(kField));
    std::string old = NewName(), update = NewName();
    std::string rest =
        c10::str("({ ^body(", old, ": tensor<ui16>, ", update, ": tensor<ui16>): stablehlo.return ",
                 update, " : tensor<ui16> ", op.substr(attributes, op.rfind(" : (") - attributes));
    TypedName bits = Bitcast(array, "ui16");
    return Bitcast(Emit("scatter", {bits, points, Bitcast(updates, "ui16")}, bits.type, rest),
                   "bf16");
  }

  TypedName PointByPoint(const TypedName& array, TypedName points, TypedName updates,
                         const Extents& dims) {
    int64_t count = points.numel() / std::ssize(dims);
    points = Emit("convert", {points}, TensorOf(points.shape(), "i64"));
    points = Emit("reshape", {points}, TensorOf({count, std::ssize(dims)}, "i64"));
    updates = Emit("reshape", {updates}, TensorOf({count, updates.numel() / count}, "bf16"));
    updates = Bitcast(updates, "ui16");
    return Loop(Number(count), array, [&](const TypedName& number, const TypedName& state) {
      return WritePoint(state, points, updates, dims, number);
    });
  }

  TypedName WritePoint(const TypedName& array, const TypedName& points, const TypedName& updates,
                       const Extents& dims, const TypedName& number) {
    Extents window = array.shape();
    TypedName zero = Number(0);
    TypedName is_inside = Compare(zero, "EQ", zero);
    std::vector<TypedName> starts(window.size(), zero);
    for (int64_t i = 0; i < std::ssize(dims); ++i) {
      TypedName start = Slice(points, {number, Number(i)}, {1, 1}, "i64");
      start = starts[dims[i]] = Emit("reshape", {start}, zero.type);
      TypedName clamped = Emit("clamp", {zero, start, Number(window[dims[i]] - 1)}, zero.type);
      is_inside = Emit("and", {is_inside, Compare(start, "EQ", clamped)}, is_inside.type);
      window[dims[i]] = 1;
    }
    TypedName update = Slice(updates, {number, zero}, {1, c10::multiply_integers(window)}, "ui16");
    update = Bitcast(Emit("reshape", {update}, TensorOf(window, "ui16")), "bf16");

    // We write a whole entry of the first dimension, such as a page, so that all others are
    // skipped.
    std::vector<TypedName> of_entry(starts.size(), zero);
    std::swap(of_entry[0], starts[0]);
    Extents entry_shape = array.shape();
    entry_shape[0] = 1;
    TypedName entry = UpdateSlice(Slice(array, of_entry, entry_shape, "bf16"), update, starts);
    // A scatter drops a point outside the array. This loop also keeps XLA from fusing the read of
    // the entry with its write, for which it would copy the array.
    TypedName writes = Emit("convert", {is_inside}, zero.type);
    return Loop(writes, array, [&](const TypedName& /*number*/, const TypedName& state) {
      return UpdateSlice(state, entry, of_entry);
    });
  }

  TypedName Loop(const TypedName& count, const TypedName& initial,
                 const std::function<TypedName(const TypedName&, const TypedName&)>& body) {
    TypedName zero = Number(0);
    TypedName number{NewName(), zero.type}, state{NewName(), initial.type};
    std::string loop = NewName();
    text_ +=
        c10::str(loop, ":2 = stablehlo.while(", number.name, " = ", zero.name, ", ", state.name,
                 " = ", initial.name, ") : ", number.type, ", ", state.type, " cond {\n");
    TypedName goes_on = Compare(number, "LT", count);
    text_ += c10::str("stablehlo.return ", goes_on.name, " : ", goes_on.type, "\n} do {\n");
    TypedName next_state = body(number, state);
    TypedName next = Emit("add", {number, Number(1)}, number.type);
    text_ += c10::str("stablehlo.return ", next.name, ", ", next_state.name, " : ", next.type, ", ",
                      state.type, "\n}\n");
    return {loop + "#1", state.type};
  }

  TypedName Slice(const TypedName& x, std::vector<TypedName> starts, const Extents& sizes,
                  std::string_view element) {
    starts.insert(starts.begin(), x);
    return Emit("dynamic_slice", starts, TensorOf(sizes, element),
                c10::str("{slice_sizes = array<i64: ", c10::Join(", ", sizes), ">}"));
  }

  TypedName Compare(const TypedName& left, const char* direction, const TypedName& right) {
    return Emit("compare", {left, right}, "tensor<i1>",
                c10::str("{comparison_direction = #stablehlo<comparison_direction ", direction,
                         ">, compare_type = #stablehlo<comparison_type SIGNED>}"));
  }

  TypedName Number(int64_t number) {
    return Emit("constant", {}, "tensor<i64>",
                c10::str("{value = dense<", number, "> : tensor<i64>}"));
  }

  TypedName Bitcast(const TypedName& x, std::string_view element) {
    return Emit("bitcast_convert", {x}, TensorOf(x.shape(), element));
  }

  TypedName Emit(std::string_view op, const std::vector<TypedName>& operands, std::string type,
                 std::string_view attributes = "") {
    std::vector<std::string> names, types;
    for (const TypedName& operand : operands) {
      names.push_back(operand.name);
      types.push_back(operand.type);
    }
    TypedName result{NewName(), std::move(type)};
    text_ += c10::str(result.name, " = \"stablehlo.", op, "\"(", c10::Join(", ", names), ") ",
                      attributes, " : (", c10::Join(", ", types), ") -> ", result.type, "\n");
    return result;
  }

  std::string NewName() { return c10::str("%of_update_", names_++); }

  bool is_on_mesh_;
  std::string text_;
  int names_ = 0;
};

}  // namespace

std::string WithUpdatesOfBits(std::string_view stablehlo) {
  return UpdateRewriter(stablehlo.find("sdy.mesh") != kNowhere).Run(stablehlo);
}

}  // namespace torch_tpu::pjrt
