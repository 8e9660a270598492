#pragma once

#include <optional>
#include <string>

#include "padding/dynamism.h"
#include "tape/piece.h"

namespace torch_tpu::padding_policy {

// What a process has learned about a series that it padded. The disk cache keeps it, so that a
// later process can pad from its first shape on.
struct SavedSeries {
  // Returns nothing unless the disk has a series of this key whose fixed extents are the piece's.
  static std::optional<SavedSeries> Load(const Hash& key, const tape::Piece& piece);
  void Store(const Hash& key, const tape::Piece& piece) const;

  // One for each node.
  std::vector<padding::Dynamism> dynamisms;
  // The distinct keys, in hexadecimal and in order, of the pieces that ran before all of that was
  // known. The disk has the programs that they had then, so a job that meets them in the same order
  // learns from them once more.
  std::vector<std::string> early_keys;
};

}  // namespace torch_tpu::padding_policy
