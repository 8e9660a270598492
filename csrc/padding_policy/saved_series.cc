#include "padding_policy/saved_series.h"

#include <sstream>

#include "base/interpreter.h"
#include "base/settings.h"
#include "cache/disk.h"

namespace torch_tpu::padding_policy {
namespace {

// An entry has one line for each model that runs the series' ops, with the latest model first.
constexpr int kMostLinesOfEntry = 4;

cache::DiskCache* ShapesOnDisk() {
  // Padding can change the order of a sum, so the last bits would depend on earlier processes.
  if (interpreter().is_deterministic()) return nullptr;
  constexpr int64_t kBytes = int64_t{64} << 20;
  const auto& root = settings().cache_directory;
  static auto* instance =
      root && settings().caches_shapes
          ? new cache::DiskCache(*root / "shapes", kBytes, settings().trusts_cache)
          : nullptr;
  return instance;
}

// An entry in another format has another key, and so is a miss.
Hash EntryKey(const Hash& series) { return Hash(series).Add("saved series 2"); }

std::istringstream LoadEntry(cache::DiskCache& disk, const Hash& series) {
  return std::istringstream(disk.Load(EntryKey(series)).value_or(""));
}

std::string FixedExtentsOf(const SavedSeries& series, const tape::Piece& piece) {
  Hash hash;
  for (size_t i = 0; i < piece.nodes.size(); ++i)
    hash.Add(series.dynamisms[i].HashFixedExtents(piece.nodes[i].kernel->body));
  return hash.Hex();
}

// Returns nothing if the line is that of another model.
std::optional<SavedSeries> ParseLine(const std::string& line, const tape::Piece& piece) {
  std::istringstream words(line);
  std::string fixed_extents;
  words >> fixed_extents;
  SavedSeries series{.dynamisms = std::vector<padding::Dynamism>(piece.nodes.size())};
  for (padding::Dynamism& dynamism : series.dynamisms) words >> dynamism;
  if (!words || fixed_extents != FixedExtentsOf(series, piece)) return std::nullopt;
  for (std::string key; words >> key;) series.early_keys.push_back(key);
  return series;
}

}  // namespace

std::optional<SavedSeries> SavedSeries::Load(const Hash& key, const tape::Piece& piece) {
  cache::DiskCache* disk = ShapesOnDisk();
  if (!disk) return std::nullopt;
  std::istringstream entry = LoadEntry(*disk, key);
  for (std::string line; std::getline(entry, line);) {
    if (std::optional<SavedSeries> series = ParseLine(line, piece)) return series;
  }
  return std::nullopt;
}

// Of two processes that store one entry at once, the later one wins. That can cost compilations,
// but an entry decides only what is padded.
void SavedSeries::Store(const Hash& key, const tape::Piece& piece) const {
  cache::DiskCache* disk = ShapesOnDisk();
  if (!disk) return;
  std::ostringstream text;
  text << FixedExtentsOf(*this, piece);
  for (const padding::Dynamism& dynamism : dynamisms) text << ' ' << dynamism;
  for (const std::string& early : early_keys) text << ' ' << early;
  text << '\n';

  std::istringstream entry = LoadEntry(*disk, key);
  int lines = 1;
  for (std::string line; lines < kMostLinesOfEntry && std::getline(entry, line);) {
    if (ParseLine(line, piece)) continue;
    text << line << '\n';
    ++lines;
  }
  disk->Store(EntryKey(key), text.str());
}

}  // namespace torch_tpu::padding_policy
