#pragma once

#include "tape/recording.h"

namespace torch_tpu::tape {

// A run of consecutive nodes, renumbered so that equal runs have equal keys wherever they lie. The
// key covers the kernels and their wiring. It covers neither values nor which results are live.
struct Piece {
  Piece(const Recording& recording, int begin, int end);

  bool Writes(int slot) const;

  int begin;
  int end;
  std::span<const Node> nodes;
  // The slots that the piece reads from outside, in order of first use, and those that it writes.
  std::vector<int> inputs;
  std::vector<int> results;
  // For all operands in turn: an index into `results`, or the complement of one into `inputs`.
  std::vector<int> wiring;
  Hash key;
  // One of the piece's collectives, or null.
  const CollectiveCall* collective = nullptr;

 private:
  // The results in ascending order. It is empty if `results` itself is in that order.
  std::vector<int> sorted_results_;
};

// Returns the pieces that end at these nodes. With no ends, the recording is one piece.
std::vector<Piece> PiecesOf(const Recording& recording, const std::vector<int>& ends);

}  // namespace torch_tpu::tape
