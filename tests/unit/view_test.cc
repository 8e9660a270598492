// The host's evaluator runs the ops that a view emits, and plain stride arithmetic is the oracle.

#include "trace/view.h"

#include <gtest/gtest.h>

#include <random>

#include "hlo/elementwise.h"
#include "hlo/evaluate.h"

namespace torch_tpu::unit {
namespace {

using trace::Geometry;
using trace::View;

const Type kStored{{4, 6, 5}, DType::Int};
constexpr int64_t kElements = 120;

Geometry Viewing(Dims sizes, Dims strides, int64_t offset) {
  return {std::move(sizes), std::move(strides), offset, DType::Int, kStored.bytes()};
}

Dims AddressesOf(const Geometry& geometry) {
  Dims addresses{geometry.offset};
  for (size_t dim = 0; dim < geometry.sizes.size(); ++dim) {
    Dims next;
    for (int64_t start : addresses) {
      for (int64_t i = 0; i < geometry.sizes[dim]; ++i) {
        next.push_back(start + i * geometry.strides[dim]);
      }
    }
    addresses = std::move(next);
  }
  return addresses;
}

// A function of a storage whose elements are their own addresses.
class OfStorage {
 public:
  hlo::Value stored() const { return stored_; }

  hlo::Region Finish(const hlo::Value& result) { return function_.Finish({result}).body; }

  Dims Evaluate(const hlo::Value& result) {
    hlo::Region body = Finish(result);
    std::optional<hlo::Derivation> derivation = hlo::Derive(body, 0);
    if (!derivation) throw std::runtime_error("the host cannot run the view's ops");
    hlo::IntArray array = hlo::Evaluate(body, *derivation, {{kStored.shape, Range(0, kElements)}});
    Dims elements(result.numel());
    for (int64_t i = 0; i < result.numel(); ++i) elements[i] = array[i];
    return elements;
  }

 private:
  hlo::Function function_;
  hlo::Value stored_ = function_.AddParameter({kStored});
};

// Among these are slices, transposes, broadcasts, and overlapping and interleaved strides.
std::vector<Geometry> RandomGeometries() {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the cases must repeat.
  auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  const Dims strides{0, 1, 2, 3, 5, 7, 10, 30, 60};
  std::vector<Geometry> geometries;
  while (geometries.size() < 1000) {
    Geometry geometry = Viewing({}, {}, below(kElements));
    for (int64_t dim = below(4); dim > 0; --dim) {
      geometry.sizes.push_back(1 + below(5));
      geometry.strides.push_back(strides[below(std::ssize(strides))]);
    }
    if (AddressesOf(geometry).back() < kElements) geometries.push_back(geometry);
  }
  return geometries;
}

TEST(View, ReadsTheElementsThatItsStridesName) {
  for (const Geometry& geometry : RandomGeometries()) {
    for (bool has_runtime_offset : {false, true}) {
      OfStorage function;
      hlo::Value offset =
          has_runtime_offset ? hlo::Constant(geometry.offset, DType::Int) : hlo::Value();
      hlo::Value read = View(geometry, &kStored).Read(function.stored(), offset);
      ASSERT_EQ(function.Evaluate(read), AddressesOf(geometry));
    }
  }
}

TEST(View, WritesThoseElementsAndNoOthers) {
  for (const Geometry& geometry : RandomGeometries()) {
    Dims expected = Range(0, kElements);
    for (int64_t address : AddressesOf(geometry)) expected[address] = address + 1000;

    OfStorage function;
    View view(geometry, &kStored);
    hlo::Value changed = view.Read(function.stored(), {}) + 1000;
    ASSERT_EQ(function.Evaluate(view.Write(function.stored(), changed, {})), expected);
  }
}

bool Gathers(const Geometry& geometry) {
  OfStorage function;
  hlo::Region body = function.Finish(View(geometry, &kStored).Read(function.stored(), {}));
  return std::ranges::count(body.instructions, "stablehlo.gather", &hlo::Instruction::op) > 0;
}

TEST(View, GathersOnlyForStridesThatOverlap) {
  EXPECT_FALSE(Gathers(Viewing({5, 3, 2}, {1, 10, 60}, 30)));
  EXPECT_FALSE(Gathers(Viewing({7, 6}, {0, 5}, 2)));
  EXPECT_TRUE(Gathers(Viewing({10, 3}, {1, 1}, 0)));
}

TEST(View, HasOneSolutionForEveryRowOfASlice) {
  auto solution_at = [](int64_t row) {
    return View(Viewing({2, 6, 5}, {30, 5, 1}, 30 * row), &kStored).Solution();
  };
  EXPECT_EQ(solution_at(0), solution_at(2));
}

TEST(View, RefusesToReachPastItsStorage) {
  EXPECT_THROW(View(Viewing({2}, {1}, kElements - 1), &kStored), c10::Error);
}

}  // namespace
}  // namespace torch_tpu::unit
