#pragma once

#include "execute/shared.h"

namespace torch_tpu::execute {

// A flush's request to run its collectives within its own programs. It holds for all ranks or for
// none. Only the pieces with collectives have to be the same on the other ranks.
class Proposal {
 public:
  // Returns why the recording's collectives have to run on their own, or null. Call it at the cut.
  static const char* FindObjection(const Recording& recording);

  // The pieces must be final: padded, if they are to be.
  Proposal(Shared& shared, const FlushValues& values, const std::vector<Piece>& pieces);

  // Returns no obstacle once the pieces may be launched, and `kDisagreement` if they never may.
  Obstacle Advance();
  const CompilationRef& compilation() const { return compilation_; }

  // Throws unless the piece is about to run as it was proposed.
  void Require(const Piece& piece, const Demand& demand) const;
  const vote::BallotRef& ballot() const { return ballot_; }
  // Call it when a piece with collectives has been launched.
  void NoteLaunch();
  int NextLaunchId() const { return ballot_->LaunchId(static_cast<int64_t>(launched_)); }
  // Call it when the flush is done. The other ranks hear of any piece that has not been launched.
  void End();

 private:
  struct Agreed {
    Piece piece;
    Demand demand;
  };

  std::vector<vote::Calls> CallsByGroup() const;
  Obstacle Compile();

  Shared& shared_;
  const Recording& recording_;
  std::vector<Agreed> agreed_;
  size_t compiled_ = 0;
  size_t launched_ = 0;
  CompilationRef compilation_;
  vote::BallotRef ballot_;
};

// Tells `torch.tpu.explain` why a recording's collectives run on their own.
void ReportUnfused(const Recording& recording, const std::string& reason);

}  // namespace torch_tpu::execute
