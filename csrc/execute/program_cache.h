#pragma once

#include "base/lru.h"
#include "cache/executables.h"
#include "execute/history.h"

namespace torch_tpu::graph {

struct Compiled {
  ProgramRef program;
  cache::ExecutableRef executable;
};

// The programs of one device, by the pieces that they were assembled from.
class ProgramCache {
 public:
  // Returns a program that meets the demand and is ready to run, or else nulls.
  Compiled Find(const Recording& recording, const Piece& piece, const Demand& demand);
  // Throws if the piece does not compile, and at once if that is known from an earlier try.
  Compiled Compile(const Recording& recording, const Piece& piece, const Demand& demand);

  void ForgetFailures() { failures_.Trim(0); }

 private:
  struct Failure {
    std::exception_ptr error;
    // How many times to throw `error` before the compiler gets another try, and how many are left.
    int pause = 0;
    int left = 0;
  };

  Compiled AssembleAndCompile(const Recording& recording, const Piece& piece, const Demand& demand);

  History history_;
  // A few programs for each piece, which differ in their outputs.
  Lru<std::vector<ProgramRef>> programs_{2048};
  Lru<Failure> failures_{256};
};

}  // namespace torch_tpu::graph
