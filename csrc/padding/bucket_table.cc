#include "padding/bucket_table.h"

#include <algorithm>

namespace torch_tpu::padding {
namespace {

// Any TPU does about this much in the time that the host takes to prepare a launch.
constexpr double kFreeFlops = 8e9;
constexpr double kFreeBytes = 512 << 20;
// A product of few rows waits for its weights. Every TPU does more FLOPs than this for each byte
// that it reads, so the rows of padding take no time until then.
constexpr double kFlopsPerWeightByte = 160;
// Padded arrays may also take this share of what the weights take.
constexpr double kShareOfWeights = 1.0 / 8;
// The limit on one array keeps a small batch of large images from taking many times its memory.
constexpr double kFreeBytesOfOneArray = 16 << 20;

}  // namespace

BucketTable::BucketTable(std::span<const ExtentsRef> functions) {
  for (auto* bucket : {WideBucket, MediumBucket, FineBucket}) {
    bucket_ = bucket;
    Share(functions);
    if (bucket == FineBucket || IsAffordable(functions)) break;
  }
}

int64_t BucketTable::BucketOf(const Extents& function, int64_t size) const {
  return function.own_bucket ? function.own_bucket(size) : BoundOf(size);
}

int64_t BucketTable::BoundOf(int64_t size) const {
  auto found = shared_.find(size);
  return found == shared_.end() ? bucket_(size) : found->second;
}

void BucketTable::Share(std::span<const ExtentsRef> functions) {
  shared_.clear();
  // The smallest bucket is for batches. Few sequences are that short, and none stays so.
  auto bucket_of_length = [&](int64_t size) {
    return bucket_(bucket_ == FineBucket ? size : std::max(size, kTileHeight + 1));
  };
  for (const ExtentsRef& function : functions) {
    if (function->own_bucket) continue;
    for (int64_t size : function->lengths)
      shared_[size] = std::max(BoundOf(size), bucket_of_length(size));
    // A cache enters a bucket before it grows into it. Otherwise that one step would be a program.
    for (auto [from, to] : function->growths) {
      for (int64_t size : {from, to}) shared_[size] = std::max(BoundOf(size), bucket_of_length(to));
    }
    for (auto [size, count, step] : function->stretches) {
      int64_t bound = bucket_(count) * step;
      if (bound <= kLongestPadded) shared_[size] = std::max(BoundOf(size), bound);
    }
  }
  AddMerges(functions, /*only_of_indices=*/true);
}

void BucketTable::AddMerges(std::span<const ExtentsRef> functions, bool only_of_indices) {
  std::multimap<int64_t, const Dims*> by_size;
  for (const ExtentsRef& function : functions) {
    for (const auto& [size, factors, is_of_indices] : function->merges) {
      if (is_of_indices || !only_of_indices) by_size.emplace(size, &factors);
    }
  }
  // A factor may itself be merged from smaller ones, so the smaller sizes go first.
  for (const auto& [size, factors] : by_size) {
    int64_t bound = size / Product(*factors);
    for (int64_t factor : *factors) bound *= BoundOf(factor);
    if (bound <= kLongestPadded) shared_[size] = std::max(BoundOf(size), bound);
  }
}

// The costs are those of the padded arrays, so the answer is the same throughout a bucket.
bool BucketTable::IsAffordable(std::span<const ExtentsRef> functions) const {
  // Any merged dimension keeps the padding of its factors.
  BucketTable actual = *this;
  actual.AddMerges(functions, /*only_of_indices=*/false);

  double flops = 0, bytes = 0, largest_bytes = 0, weight_bytes = 0, largest_weight_bytes = 0;
  for (const ExtentsRef& function : functions) {
    if (function->own_bucket) continue;
    double most_growth = 1, most_bytes = 0;
    for (const Extents::Array& array : function->arrays) {
      double growth = 1;
      for (int64_t size : array.sizes)
        growth *= static_cast<double>(actual.BoundOf(size)) / static_cast<double>(size);
      most_growth = std::max(most_growth, growth);
      most_bytes = std::max(most_bytes, array.bytes * growth);
    }
    flops += function->flops * most_growth;
    bytes += most_bytes;
    largest_bytes = std::max(largest_bytes, most_bytes);
    weight_bytes += function->weight_bytes;
    largest_weight_bytes = std::max(largest_weight_bytes, function->weight_bytes);
  }
  return flops <= kFreeFlops + kFlopsPerWeightByte * weight_bytes &&
         bytes <= kFreeBytes + kShareOfWeights * weight_bytes &&
         largest_bytes <= kFreeBytesOfOneArray + kShareOfWeights * largest_weight_bytes;
}

}  // namespace torch_tpu::padding
