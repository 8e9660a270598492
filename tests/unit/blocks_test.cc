#include "tape/blocks.h"

#include <set>

#include "fakes.h"

namespace torch_tpu::unit {
namespace {

// Each letter is an op that feeds the next one. A capital is a costly op.
std::vector<std::string> BlocksOf(const std::string& ops, std::vector<Round>& known) {
  std::vector<Item> items;
  for (char op : ops) items.push_back({static_cast<uint64_t>(op), std::isupper(op) ? 64 : 1, 1});
  items.back().reach = 0;
  BlockFinder finder(items);
  std::vector<Segment> rounds = finder.FindRounds(0, static_cast<int>(ops.size()), known);
  std::vector<std::string> blocks;
  for (int begin = 0; auto block : finder.JoinIntoBlocks(0, rounds, BlockSize::kQuickCompile)) {
    blocks.push_back(ops.substr(begin, block.end - begin));
    begin = block.end;
  }
  return blocks;
}

std::set<std::string> ProgramsOf(const std::string& ops) {
  std::vector<Round> known;
  std::vector<std::string> blocks = BlocksOf(ops, known);
  EXPECT_EQ(c10::Join("", blocks), ops);
  return {blocks.begin(), blocks.end()};
}

std::string Times(int count, const std::string& ops) {
  return c10::Join("", std::vector(count, ops));
}

using Programs = std::set<std::string>;

TEST(Blocks, AreTheLayersOfAForwardAndABackwardPass) {
  std::string step = "e" + Times(20, "AbCD") + "l" + Times(20, "WXyZ") + "g";
  EXPECT_EQ(ProgramsOf(step), (Programs{"e", "AbCD", "l", "WXyZ", "g"}));
}

TEST(Blocks, MayAlternateInAnyPattern) {
  std::string group = Times(5, "ABsCD") + "ABfCD";
  auto compiled_ops = [&](int groups) {
    return c10::Join("", ProgramsOf("e" + Times(groups, group) + "h")).size();
  };
  EXPECT_LT(compiled_ops(4), group.size());
  EXPECT_EQ(compiled_ops(12), compiled_ops(4));
}

TEST(Blocks, LeaveAFewLayersInOneProgram) {
  EXPECT_EQ(ProgramsOf("e" + Times(4, "ABCDEFG") + "h").size(), 1);
}

TEST(Blocks, GiveALoopThreeProgramsWhateverItsCount) {
  Programs all;
  for (int count = 600; count < 800; ++count) all.merge(ProgramsOf(Times(count, "ab")));
  EXPECT_EQ(all, (Programs{Times(96, "ab"), Times(12, "ab"), "ab"}));
}

TEST(Blocks, GoOnAfterACutHoweverFewAreLeft) {
  std::vector<Round> known;
  BlocksOf("e" + Times(20, "AbCD"), known);
  EXPECT_EQ(BlocksOf("AbCDAbCDh", known), (std::vector<std::string>{"AbCD", "AbCD", "h"}));
}

}  // namespace
}  // namespace torch_tpu::unit
