#pragma once

#include "base/lru.h"
#include "cache/executables.h"
#include "execute/history.h"
#include "execute/memory.h"

namespace torch_tpu::execute {

struct Compiled {
  ProgramRef program;
  cache::ExecutableRef executable;
};

// A program's text on its way through the compiler.
struct Compilation {
  struct Outcome {
    cache::ExecutableRef executable;
    std::exception_ptr error;
  };

  // Takes long, so call it without the device's lock. Several threads may call it at once.
  Outcome Run() const;
  bool is_done() const { return outcome.executable || outcome.error; }

  Assembly assembly;
  Dims device_ids;
  // Why the program is needed, for `torch.tpu.explain`.
  Note why;
  // The line of the last op, for when the compiling thread runs none of the user's code.
  const Site* last_site;
  // Valid if the compiler was started before the program was needed.
  cache::Pending ahead;
  Outcome outcome;
};
using CompilationRef = std::shared_ptr<Compilation>;

// The programs of one device, by the pieces that they were assembled from.
class ProgramCache {
 public:
  explicit ProgramCache(const DeviceMemory& device) : device_(device) {}

  // Returns a program that meets the demand and is ready to run, or else nulls.
  Compiled Find(const Recording& recording, const Piece& piece, const Demand& demand);
  // Whether the piece has had a program, for any demand.
  bool Knows(const Piece& piece) { return programs_.Find(piece.key) != nullptr; }
  // Returns what `text_hash` the program for exactly this demand has.
  Hash TextHashOf(const Recording& recording, const Piece& piece, const Demand& demand);
  // Assembles a program. Throws at once if an earlier try has shown that it does not compile.
  CompilationRef Prepare(const Recording& recording, const Piece& piece, const Demand& demand);
  // Starts the compiler for a piece whose turn has yet to come. Returns null if there is no need.
  // While the caller keeps the result, `Prepare` returns it too.
  CompilationRef CompileAhead(const Recording& recording, const Piece& piece, const Demand& demand);
  // Takes a compilation that is done, and throws if it has failed.
  Compiled Add(const Piece& piece, const Demand& demand, const Compilation& compilation);

  void ForgetFailures() { failures_.Trim(0); }
  // The executables stay, so this only has each piece decided and assembled anew.
  void ForgetPrograms() { programs_.Trim(0); }

 private:
  struct Failure {
    std::exception_ptr error;
    // How many times to throw `error` before the compiler gets another try, and how many are left.
    int pause = 0;
    int left = 0;
  };

  std::span<const int64_t> DeviceIdsOf(const Piece& piece) const;
  CompilationRef FindUnfinished(const Recording& recording, const Piece& piece,
                                const Demand& demand);
  CompilationRef Begin(const Recording& recording, const Piece& piece, const Demand& demand);
  void NoteFailure(const Piece& piece, const Demand& demand, std::exception_ptr error);

  const DeviceMemory& device_;
  History history_;
  // A few programs for each piece, which differ in their outputs.
  Lru<std::vector<ProgramRef>> programs_{2048};
  // The compilations that `Add` has yet to take, by their pieces.
  Lru<std::vector<std::weak_ptr<Compilation>>> unfinished_{2048};
  Lru<Failure> failures_{256};
  Lru<Hash> text_hashes_{2048};
};

}  // namespace torch_tpu::execute
