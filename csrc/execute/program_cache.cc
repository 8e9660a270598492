#include "execute/program_cache.h"

#include <algorithm>

namespace torch_tpu::graph {
namespace {

constexpr size_t kProgramsPerPiece = 8;
// A program may return this much that nobody wants, before a leaner one is compiled.
constexpr int64_t kSpareOutputBytes = int64_t{1} << 20;
// A compilation can take minutes to fail, so one that has failed is tried again only rarely.
constexpr int kMostRepeats = 10000;

bool Satisfies(const Program& program, const Recording& recording, const Piece& piece,
               const Demand& demand) {
  if (program.provides.checks != demand.checks) return false;
  int64_t spare_bytes = 0;
  for (size_t i = 0; i < demand.results.size(); ++i) {
    if (demand.results[i] == program.provides.results[i]) continue;
    const Data& result = *recording.slots[piece.results[i]];
    if (demand.results[i] || result.is_lost()) return false;
    spare_bytes += result.buffer_type().bytes();
  }
  auto is_at_hand = [&](int input) { return recording.slots[piece.inputs[input]]->buffer(); };
  return spare_bytes <= kSpareOutputBytes && std::ranges::all_of(program.arguments, is_at_hand);
}

Hash KeyOf(const Piece& piece, const Demand& demand) {
  std::hash<std::vector<bool>> hash;
  return Hash(piece.key).Add(hash(demand.results)).Add(hash(demand.checks));
}

}  // namespace

Compiled ProgramCache::Find(const Recording& recording, const Piece& piece, const Demand& demand) {
  if (const auto* programs = programs_.Find(piece.key)) {
    for (const ProgramRef& program : *programs) {
      if (!Satisfies(*program, recording, piece, demand)) continue;
      if (auto executable = cache::Find(program->text_hash)) return {program, executable};
    }
  }
  return {};
}

Compiled ProgramCache::Compile(const Recording& recording, const Piece& piece,
                               const Demand& demand) {
  Hash key = KeyOf(piece, demand);
  if (Failure* known = failures_.Find(key); known && known->left-- > 0) {
    std::rethrow_exception(known->error);
  }
  try {
    return AssembleAndCompile(recording, piece, demand);
  } catch (const c10::Error&) {
    // Several ops can still run in parts. One op has no such way out, and its failure may pass, so
    // it is tried again at once, and then at ever longer intervals.
    Failure& failure = failures_[key];
    int pause = failure.error ? std::min(8 * failure.pause + 8, kMostRepeats) : 0;
    if (piece.nodes.size() > 1) pause = kMostRepeats;
    failure = {std::current_exception(), pause, pause};
    throw;
  }
}

Compiled ProgramCache::AssembleAndCompile(const Recording& recording, const Piece& piece,
                                          const Demand& demand) {
  Assembly assembly = Assemble(recording, piece, demand);
  const Hash& text_hash = assembly.program.text_hash;
  cache::ExecutableRef executable = cache::Find(text_hash);
  if (!executable) {
    executable =
        cache::GetOrCompile(assembly.stablehlo, text_hash, {}, history_.Add(piece, demand));
  }
  auto program = std::make_shared<const Program>(std::move(assembly.program));
  std::vector<ProgramRef>& programs = programs_[piece.key];
  if (programs.size() == kProgramsPerPiece) programs.erase(programs.begin());
  programs.push_back(program);
  return {program, executable};
}

}  // namespace torch_tpu::graph
