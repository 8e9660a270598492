// Finds what repeats in a sequence of ops, such as a model's layers or the rounds of a loop.
//
// The search looks for an anchor: an op that comes once in every round. Dividing the sequence
// before each anchor gives the rounds. They need not all be equal, so layers of several kinds may
// alternate in any pattern.
#pragma once

#include <cstdint>
#include <vector>

namespace torch_tpu::tape {

// What the search knows of one op.
struct Item {
  // The furthest that a result is followed. A value that lasts longer crosses every boundary alike.
  static constexpr int kMostReach = 512;

  // Ops are the same if their keys are. A collision can cost a compilation, and nothing else.
  uint64_t key;
  // The op's share of a compilation, as `hlo::CompileCost` estimates it.
  int cost;
  // How many ops later the last use of its results comes, of those within `kMostReach`.
  int reach;
};

// Consecutive ops. A segment begins where the one before it ends.
struct Segment {
  int end;
  bool repeats;

  bool operator==(const Segment&) const = default;
};

// One kind of round.
struct Round {
  uint64_t hash;
  int length;

  bool operator==(const Round&) const = default;
};

// How much goes into one block. A launch costs the host about as much as recording twenty ops.
enum class BlockSize : uint8_t {
  // About one layer of a transformer, beside whose Python a launch is cheap.
  kQuickCompile,
  // Several layers, for when Python is out of the way and the launches are all that is left.
  kFewLaunches,
};

class BlockFinder {
 public:
  // Ops that cost less than this stay in one program, whatever repeats in them.
  static constexpr int kLeastSaving = 1024;

  explicit BlockFinder(std::vector<Item> items);

  // Divides these ops into rounds and what lies between them. The ops may begin with rounds that
  // are in `known`, however few. The rounds that the search finds are added to `known`.
  std::vector<Segment> FindRounds(int begin, int end, std::vector<Round>& known) const;
  // Joins rounds that are too small to be worth a launch. A block is a full group of rounds. Only
  // blocks still count as repeating, and not the smaller groups that are left at the end of a loop.
  std::vector<Segment> JoinIntoBlocks(int begin, const std::vector<Segment>& rounds,
                                      BlockSize size) const;
  int64_t CostOf(int begin, int end) const { return costs_[end] - costs_[begin]; }

 private:
  struct Anchor;

  Round RoundOf(int begin, int end) const;
  // Returns the length of the longest known round that the ops begin with, or zero.
  int MatchRound(int begin, int end, const std::vector<Round>& known) const;
  std::vector<Anchor> FindAnchors(int begin, int end) const;
  Anchor Evaluate(std::vector<int> places, int end) const;

  // Each has an entry for every place between two ops. `hashes_` and `costs_` cover all the ops
  // before the place, and `crossings_` counts the values that pass it.
  std::vector<uint64_t> hashes_;
  std::vector<int64_t> costs_;
  std::vector<int> crossings_;
  // The powers of the hash's multiplier.
  std::vector<uint64_t> powers_;
};

}  // namespace torch_tpu::tape
