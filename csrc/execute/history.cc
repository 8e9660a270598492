#include "execute/history.h"

#include <c10/util/Exception.h>

#include "base/settings.h"

namespace torch_tpu::execute {
namespace {

constexpr size_t kOpsOfFamily = 8;
// A family of more pieces than this earns a warning. One dynamic length has fewer buckets.
constexpr int kMostInFamily = 40;
// After so many recordings and transfers the count starts anew, as for each model of a sweep.
constexpr Ticket kQuietTickets = 1000;

std::optional<std::string> Change(const std::vector<Type>& from, const std::vector<Type>& to,
                                  const std::string& what) {
  if (from.size() != to.size()) return std::nullopt;
  auto [then, now] = std::ranges::mismatch(from, to);
  if (then == from.end()) return std::nullopt;
  if (then->dtype != now->dtype || then->shape.size() != now->shape.size())
    return c10::str(what, " went from ", Spelling(*then), " to ", Spelling(*now));
  auto [old_extent, extent] = std::ranges::mismatch(then->shape, now->shape);
  return c10::str("dimension ", extent - now->shape.begin(), " of ", what, " went from ",
                  *old_extent, " to ", *extent);
}

const char* ShapeAdvice(const Kernel& kernel) {
  if (kernel.is_padded)
    return "it is padded, so nearby sizes should share this program. If they do not, pad the data "
           "to a few sizes";
  if (settings().buckets == Buckets::kOff)
    return "unset TORCH_TPU_BUCKETS, so that changing shapes share their programs";
  return "keep shapes and dtypes fixed: pad the data to a few sizes, or drop a smaller last batch";
}

std::optional<Note> Change(const Origin& then, const Kernel& kernel) {
  const Origin& now = *kernel.origin;
  std::string op = "`" + now.op + "`";
  if (then.inputs.size() != now.inputs.size()) {
    return Note{c10::str("the inputs to ", op, " went from ", then.inputs.size(), " to ",
                         now.inputs.size(), " tensors"),
                "write into a tensor of a fixed size, instead of growing a list"};
  }
  std::optional<std::string> shape = Change(then.inputs, now.inputs, "the input to " + op);
  if (!shape) shape = Change(then.results, now.results, "the result of " + op);
  if (shape) return Note{*shape, ShapeAdvice(kernel)};
  auto [old_constant, constant] = std::ranges::mismatch(then.constants, now.constants);
  if (old_constant == then.constants.end() || constant == now.constants.end()) return std::nullopt;
  return Note{
      c10::str("the argument `", constant->first, "` of ", op, " went from ", old_constant->second,
               " to ", constant->second),
      "this argument is part of the program: keep it fixed, or pass a tensor if the op takes one"};
}

}  // namespace

Note History::Add(const Piece& piece, const Demand& demand, Ticket ticket) {
  auto entry = std::make_shared<Entry>(
      Entry{.key = piece.key, .partition = demand.partition_key(), .results = demand.results});
  Hash ops, first_ops;
  for (const Node& node : piece.nodes) {
    entry->kernels.push_back(node.kernel);
    ops.Add(node.kernel->op);
    if (entry->kernels.size() <= kOpsOfFamily) first_ops = ops;
  }
  Family& family = families_[first_ops];
  std::shared_ptr<const Entry> earlier = std::exchange(entries_[ops], entry);
  if (!earlier) earlier = family.latest;
  family.latest = entry;
  if (ticket > std::exchange(family.latest_ticket, ticket) + kQuietTickets) family.size = 0;
  if (!earlier)
    return {c10::str("a new program of ", piece.nodes.size(), " op",
                     piece.nodes.size() > 1 ? "s" : "")};

  Note note = Compare(*earlier, piece, demand);
  if (++family.size == kMostInFamily) {
    TORCH_WARN_ONCE("torch_tpu: this job keeps compiling. The latest cause: ", note.detail,
                    ". `python -m torch_tpu explain script.py` lists every cause by its line.");
  }
  return note;
}

Note History::Compare(const Entry& earlier, const Piece& piece, const Demand& demand) {
  auto [kernel, node] = std::ranges::mismatch(earlier.kernels, piece.nodes, {}, &Kernel::op,
                                              [](const Node& n) { return n.kernel->op; });
  if (kernel != earlier.kernels.end() || node != piece.nodes.end()) {
    std::string then =
        kernel == earlier.kernels.end() ? "the end" : "`" + (*kernel)->origin->op + "`";
    std::string now = node == piece.nodes.end() ? "the end" : "`" + node->kernel->origin->op + "`";
    return {c10::str("after ", node - piece.nodes.begin(), " ops came ", now, ", where ", then,
                     " came before"),
            "if this goes on, make every step run the same ops and read values in the same places",
            node == piece.nodes.end() ? nullptr : node->site};
  }
  for (size_t i = 0; i < piece.nodes.size(); ++i) {
    if (std::optional<Note> note = Change(*earlier.kernels[i]->origin, *piece.nodes[i].kernel))
      return {note->detail, note->advice, piece.nodes[i].site};
  }
  for (size_t i = 0; i < piece.nodes.size(); ++i) {
    const Kernel& now = *piece.nodes[i].kernel;
    if (now.id == earlier.kernels[i]->id) continue;
    return {
        "the inputs to `" + now.origin->op +
            "` lie differently in memory, or the precision changed",
        "this is usual in a loop's first steps. If it goes on, call .contiguous() on the inputs",
        piece.nodes[i].site};
  }
  if (earlier.key != piece.key)
    return {"the same ops took their inputs from other places",
            "if this goes on, look for a tensor that is passed twice in only some steps"};
  if (earlier.partition != demand.partition_key())
    return {
        "the same ops took inputs with other shardings",
        "this is usual in a loop's first steps. If it goes on, use torch.tpu.shard on the inputs"};
  if (earlier.results != demand.results)
    return {"other results of the same ops were kept",
            "if this goes on, keep the same tensors alive in every step"};
  return {"the program had left the cache", "use fewer distinct shapes"};
}

}  // namespace torch_tpu::execute
