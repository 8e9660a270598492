#include "graph/executor.h"

#include <algorithm>
#include <map>

#include "cache/executables.h"

namespace torch_tpu::graph {
namespace {

constexpr size_t kProgramsPerPiece = 8;
// A program may return this much that nobody wants, before a leaner one is compiled.
constexpr int64_t kSpareOutputBytes = int64_t{1} << 20;

enum class Compiling : bool { kNo, kYes };

struct Compiled {
  ProgramRef program;
  cache::ExecutableRef executable;
};

}  // namespace

// The run of one recording, whole or in pieces.
class Executor::Flush {
 public:
  Flush(Executor& executor, Recording& recording, Progress& progress)
      : executor_(executor),
        recording_(recording),
        progress_(progress),
        slots_(recording.slots),
        count_(static_cast<int>(recording.nodes.size())) {}

  void Run() {
    try {
      RunRest();
    } catch (const Interruption&) {
      throw;
    } catch (...) {
      for (const DataRef& data : slots_) {
        if (!data->buffer() && !data->error) data->Lose(std::current_exception());
      }
      throw;
    }
    if (!error_) return;
    UndoUpdates();
    std::rethrow_exception(error_);
  }

 private:
  // A plugin would pass their errors on to all that a program writes.
  void FindFailedInputs() {
    if (!executor_.queue_.has_failed()) return;
    for (const DataRef& data : slots_) {
      if (!data->buffer()) continue;
      std::exception_ptr failure = data->buffer()->Failure();
      if (failure && data->number) {
        data->SwapContents(*Upload(data->device(), data->type(), data->number->data()));
      } else if (failure) {
        data->Lose(failure);
      }
    }
  }

  void RunRest() {
    FindFailedInputs();
    FindLastUses();
    if (progress_.is_padded || progress_.nodes_done > 0) {
      RunPiece({recording_, progress_.nodes_done, count_});
    } else {
      RunWhole();
    }
  }

  // Tries the cheap ways first: a known program, a known padded one, and known pieces.
  void RunWhole() {
    Piece exact(recording_, 0, count_);
    if (!Padder::IsNeeded(recording_) && RunPiece(exact, Compiling::kNo)) return;
    std::optional<Hash> buckets = executor_.padder_.Pad(recording_, exact);
    if (buckets) {
      progress_.is_padded = true;
      FindFailedInputs();
      FindLastUses();
      if (RunPiece({recording_, 0, count_}, Compiling::kNo)) return;
    }
    int begin = 0;
    for (int end : executor_.splitter_.Split(recording_, buckets.value_or(Hash()))) {
      RunPiece({recording_, std::exchange(begin, end), end});
    }
  }

  // A slot that a storage holds is in use past the end. Ops that nothing depends on use nothing.
  void FindLastUses() {
    last_use_.clear();
    last_use_.reserve(slots_.size());
    for (const DataRef& data : slots_) last_use_.push_back(data.use_count() > 1 ? count_ : -1);
    for (int i = count_ - 1; i >= 0; --i) {
      const Node& node = recording_.nodes[i];
      auto results = std::span(last_use_).subspan(node.first_result, node.result_count());
      bool needed = std::ranges::any_of(results, [](int use) { return use >= 0; });
      if (!needed && node.kernel->checks.empty()) continue;
      for (int slot : recording_.OperandsOf(node)) last_use_[slot] = std::max(last_use_[slot], i);
    }
  }

  // Returns whether it ran.
  bool RunPiece(const Piece& piece, Compiling compiling = Compiling::kYes) {
    if (std::optional<Demand> demand = DemandOf(piece)) {
      Compiled compiled = Find(piece, *demand);
      if (!compiled.executable && compiling == Compiling::kNo) return false;
      try {
        if (!compiled.executable) compiled = Compile(piece, *demand);
        Launch(piece, compiled);
      } catch (const c10::DistBackendError&) {
        throw;  // The device is stuck, through no fault of this piece.
      } catch (c10::Error& error) {
        Salvage(piece, error);
      }
    }
    for (int slot : piece.inputs) {
      if (last_use_[slot] < piece.end) slots_[slot]->DropBuffer();
    }
    progress_.nodes_done = piece.end;
    return true;
  }

  // Halves a piece that failed, so that only the op at fault and what depends on it are lost.
  void Salvage(const Piece& piece, c10::Error& error) {
    for (int slot : piece.inputs) {
      Data& input = *slots_[slot];
      if (input.buffer() && input.buffer()->IsDonated()) input.Lose(std::current_exception());
    }
    if (piece.nodes.size() == 1) {
      Blame(piece.nodes[0], error);
      return;
    }
    int middle = std::midpoint(piece.begin, piece.end);
    RunPiece({recording_, piece.begin, middle});
    RunPiece({recording_, middle, piece.end});
    if (!error_) {
      TORCH_WARN_ONCE("torch_tpu: a fused program failed and ran in parts, which is slow: ",
                      error.what_without_backtrace());
    }
  }

  void Blame(const Node& node, c10::Error& error) {
    error.add_context(
        c10::str("in the op `", node.kernel->origin->op, "`",
                 node.site ? c10::str(" at ", node.site->file, ":", node.site->line) : ""));
    if (!error_) {
      error_ = std::current_exception();
      can_undo_ = dynamic_cast<c10::OutOfMemoryError*>(&error) != nullptr;
    }
    SetErrors(node, std::current_exception());
  }

  void SetErrors(const Node& node, const std::exception_ptr& error) {
    for (int i = 0; i < node.result_count(); ++i) {
      slots_[node.first_result + i]->error = error;
      int overwrites = node.kernel->results[i].overwrites;
      if (!can_undo_ || error != error_ || overwrites < 0) continue;
      int old = recording_.OperandsOf(node)[overwrites];
      if (auto earlier = old_values_.find(old); earlier != old_values_.end()) old = earlier->second;
      old_values_[node.first_result + i] = old;
      last_use_[old] = count_;
    }
  }

  // As on CUDA, a tensor stays as it was if memory runs out before its update. A caller that goes
  // on with a smaller batch still needs its weights and running statistics.
  void UndoUpdates() {
    for (auto [slot, old] : old_values_) {
      bool is_free = slots_[old]->buffer() && slots_[old].use_count() == 1;
      if (!is_free || slots_[slot].use_count() == 1) continue;
      slots_[slot]->SwapContents(*slots_[old]);
      slots_[slot]->error = nullptr;
    }
  }

  // Passes errors on from operands to results, and asks for what is left. Null if nothing is.
  std::optional<Demand> DemandOf(const Piece& piece) {
    Demand demand;
    demand.results.reserve(piece.results.size());
    demand.checks.reserve(piece.nodes.size());
    bool any = false;
    for (const Node& node : piece.nodes) {
      std::exception_ptr error;
      for (int slot : recording_.OperandsOf(node)) {
        if (slots_[slot]->error) error = slots_[slot]->error;
      }
      if (error) SetErrors(node, error);
      demand.checks.push_back(!error && !node.kernel->checks.empty());
      any |= demand.checks.back();
    }
    for (int slot : piece.results) {
      demand.results.push_back(!slots_[slot]->error && last_use_[slot] >= piece.end);
      any |= demand.results.back();
    }
    return any ? std::optional(std::move(demand)) : std::nullopt;
  }

  bool Satisfies(const Program& program, const Piece& piece, const Demand& demand) const {
    if (program.provides.checks != demand.checks) return false;
    int64_t spare_bytes = 0;
    for (size_t i = 0; i < demand.results.size(); ++i) {
      if (demand.results[i] == program.provides.results[i]) continue;
      if (demand.results[i]) return false;
      spare_bytes += slots_[piece.results[i]]->buffer_type().bytes();
    }
    auto is_at_hand = [&](int input) { return slots_[piece.inputs[input]]->buffer() != nullptr; };
    return spare_bytes <= kSpareOutputBytes && std::ranges::all_of(program.arguments, is_at_hand);
  }

  Compiled Find(const Piece& piece, const Demand& demand) const {
    if (const auto* programs = executor_.programs_.Find(piece.key)) {
      for (const ProgramRef& program : *programs) {
        if (!Satisfies(*program, piece, demand)) continue;
        if (auto executable = cache::Find(program->text_hash)) return {program, executable};
      }
    }
    return {};
  }

  Compiled Compile(const Piece& piece, const Demand& demand) {
    Assembly assembly = Assemble(recording_, piece, demand);
    const Hash& text_hash = assembly.program.text_hash;
    cache::ExecutableRef executable = cache::Find(text_hash);
    if (!executable)
      executable = cache::GetOrCompile(assembly.stablehlo, text_hash, {},
                                       executor_.history_.Add(piece, demand));
    auto program = std::make_shared<const Program>(std::move(assembly.program));
    std::vector<ProgramRef>& programs = executor_.programs_[piece.key];
    if (programs.size() == kProgramsPerPiece) programs.erase(programs.begin());
    programs.push_back(program);
    return {program, executable};
  }

  void Launch(const Piece& piece, const Compiled& compiled) {
    const Program& program = *compiled.program;
    std::vector<PJRT_Buffer*> arguments;
    arguments.reserve(program.arguments.size());
    for (int input : program.arguments) {
      arguments.push_back(slots_[piece.inputs[input]]->buffer()->get());
    }
    int64_t new_bytes = 0;
    for (int output : program.outputs)
      new_bytes += slots_[piece.results[output]]->buffer_type().bytes();
    std::vector<int64_t> kept;
    std::vector<Data*> consumed;
    for (int argument : program.donated) {
      int slot = piece.inputs[program.arguments[argument]];
      if (last_use_[slot] >= piece.end) {
        kept.push_back(argument);
      } else {
        consumed.push_back(slots_[slot].get());
        new_bytes -= slots_[slot]->buffer_type().bytes();
      }
    }

    std::vector<KernelRef> checkers;
    for (size_t i = 0; i < piece.nodes.size(); ++i) {
      if (program.provides.checks[i]) checkers.push_back(piece.nodes[i].kernel);
    }

    std::vector<pjrt::Buffer> buffers = executor_.queue_.Launch(
        *compiled.executable, std::move(checkers), arguments, kept, new_bytes);
    for (Data* data : consumed) data->DropBuffer();
    for (size_t i = 0; i < buffers.size(); ++i) {
      slots_[piece.results[program.outputs[i]]]->SetBuffer(std::move(buffers[i]));
    }
  }

  Executor& executor_;
  Recording& recording_;
  Progress& progress_;
  std::vector<DataRef>& slots_;
  int count_;
  std::vector<int> last_use_;
  // The first, which is the one that is thrown.
  std::exception_ptr error_;
  bool can_undo_ = false;
  // By the slot of an update that did not happen, that of the last value before it.
  std::map<int, int> old_values_;
};

void Executor::Run(Recording& recording) { Run(recording, {}); }

void Executor::Resume() {
  if (auto interrupted = std::exchange(interrupted_, std::nullopt))
    Run(interrupted->first, interrupted->second);
}

void Executor::Run(Recording& recording, Progress progress) {
  try {
    Flush(*this, recording, progress).Run();
  } catch (const Interruption&) {
    interrupted_.emplace(std::move(recording), progress);
    throw;
  }
}

}  // namespace torch_tpu::graph
