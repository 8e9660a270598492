#include "padding_policy/series_keys.h"

namespace torch_tpu::padding_policy {
namespace {

// The pieces have one structure. Different parts of a model may share a few arrays too, such as a
// mask or an encoder's output, so most of the float arrays have to be the same.
bool HaveSameWeights(const Recording& recording, const Piece& a, const Piece& b) {
  int arrays = 0;
  int shared = 0;
  for (size_t i = 0; i < a.inputs.size(); ++i) {
    const Type& type = recording.slots[a.inputs[i]]->type();
    if (type.shape.empty() || !c10::isFloatingType(type.dtype)) continue;
    ++arrays;
    shared += a.inputs[i] == b.inputs.at(i);
  }
  return 2 * shared > arrays;
}

}  // namespace

Hash SeriesKeys::Of(const Piece& piece) {
  auto found = names_.find(piece.key);
  if (found == names_.end()) {
    Hash structure = Series::KeyOf(piece);
    found = names_.emplace(piece.key, Name{structure, PartOf(piece, structure)}).first;
  }
  return Hash(found->second.structure).Add(found->second.part);
}

int SeriesKeys::PartOf(const Piece& piece, const Hash& structure) {
  if (IsSizedByValues(recording_, piece)) return 0;
  int& count = part_counts_[structure];
  if (count == 0) return count++;
  for (const Piece& earlier : pieces_) {
    if (&earlier == &piece) break;
    auto found = names_.find(earlier.key);
    bool is_alike = found != names_.end() && found->second.structure == structure;
    if (is_alike && (HaveSameWeights(recording_, earlier, piece) || FollowSamePart(earlier, piece)))
      return found->second.part;
  }
  return count++;
}

bool SeriesKeys::FollowSamePart(const Piece& a, const Piece& b) const {
  if (&a == pieces_.data()) return false;
  auto before_a = names_.find(std::prev(&a)->key);
  auto before_b = names_.find(std::prev(&b)->key);
  return before_a != names_.end() && before_b != names_.end() &&
         before_a->second == before_b->second;
}

}  // namespace torch_tpu::padding_policy
