#include "execute/program_cache.h"

#include <algorithm>

namespace torch_tpu::execute {
namespace {

constexpr size_t kProgramsPerPiece = 8;
// A known program is reused even if it returns up to this many bytes that nobody wants.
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
      if (auto executable = cache::Find(program->text_hash, std::array{device_.id()}))
        return {program, executable};
    }
  }
  return {};
}

std::shared_ptr<Compilation> ProgramCache::Prepare(const Recording& recording, const Piece& piece,
                                                   const Demand& demand) {
  if (Failure* known = failures_.Find(KeyOf(piece, demand)); known && known->left-- > 0) {
    std::rethrow_exception(known->error);
  }
  auto compilation =
      std::make_shared<Compilation>(Assemble(recording, piece, demand), Dims{device_.id()});
  compilation->last_site = piece.nodes.back().site;
  compilation->outcome.executable =
      cache::Find(compilation->assembly.program.text_hash, compilation->device_ids);
  if (!compilation->is_done()) compilation->why = history_.Add(piece, demand);
  return compilation;
}

Compiled ProgramCache::Add(const Piece& piece, const Demand& demand,
                           const Compilation& compilation) {
  const auto& [executable, error] = compilation.outcome;
  if (error) {
    NoteFailure(piece, demand, error);
    std::rethrow_exception(error);
  }
  auto program = std::make_shared<const Program>(compilation.assembly.program);
  std::vector<ProgramRef>& programs = programs_[piece.key];
  if (programs.size() == kProgramsPerPiece) programs.erase(programs.begin());
  programs.push_back(program);
  return {program, executable};
}

// Several ops can still run in parts. One op has no such way out, and its failure may pass, so it
// is tried again at once, and then at ever longer intervals.
void ProgramCache::NoteFailure(const Piece& piece, const Demand& demand, std::exception_ptr error) {
  Failure& failure = failures_[KeyOf(piece, demand)];
  int pause = failure.error ? std::min(8 * failure.pause + 8, kMostRepeats) : 0;
  if (piece.nodes.size() > 1) pause = kMostRepeats;
  failure = {std::move(error), pause, pause};
}

Compilation::Outcome Compilation::Run() const {
  Note note = why;
  if (!note.site && !CurrentSite()) note.site = last_site;
  try {
    return {cache::GetOrCompile(assembly.stablehlo, assembly.program.text_hash, device_ids, note)};
  } catch (const Interruption&) {
    throw;
  } catch (const std::exception&) {
    return {.error = std::current_exception()};
  }
}

}  // namespace torch_tpu::execute
