#include "distributed/slice.h"

#include <bit>
#include <sstream>

#include "base/settings.h"

namespace torch_tpu::distributed {
namespace {

// Reads "2x4" or "2,4,1" as three numbers, or as more if there are more.
Dims ShapeIn(const char* variable) {
  Dims shape;
  std::istringstream text(Variable(variable));
  for (int extent = 0; text >> extent; text.ignore()) shape.push_back(extent);
  shape.resize(std::max<size_t>(shape.size(), 3), 1);
  return shape;
}

// A platform describes the slice as a grid of hosts, each with a grid of chips.
Dims ShapeOfAllHosts() {
  Dims shape = ShapeIn("TPU_HOST_BOUNDS");
  Dims host = ShapeIn("TPU_CHIPS_PER_HOST_BOUNDS");
  shape.resize(host.size(), 1);
  for (size_t i = 0; i < shape.size(); ++i) shape[i] *= host[i];
  return shape;
}

// The usual slice is as close as possible to a square, or for some kinds of chip to a cube.
Dims UsualShape(int chips) {
  TORCH_CHECK_VALUE(std::has_single_bit<unsigned>(chips), "cannot tell the shape of a slice of ",
                    chips, " chips. Set TPU_TOPOLOGY, such as to 4x4x12");
  const std::string& kind = installation().tpu_kind;
  bool is_flat = chips <= 4 || kind == "v5e" || kind == "v6e";
  Dims shape(is_flat ? 2 : 3, 1);
  while (Product(shape) < chips) *std::min_element(shape.rbegin(), shape.rend()) *= 2;
  shape.resize(3, 1);
  return shape;
}

}  // namespace

std::vector<std::string> ListIn(const char* variable) {
  std::vector<std::string> items;
  std::istringstream text(Variable(variable));
  for (std::string item; std::getline(text >> std::ws, item, ',');) items.push_back(item);
  return items;
}

Dims SliceBounds(const Job& job) {
  // A tpu7x chip is two devices, which add a fourth dimension to the bounds.
  int devices_per_chip = installation().tpu_kind == "tpu7x" ? 2 : 1;
  auto with_devices = [&](Dims shape) {
    if (devices_per_chip > 1 && shape.size() == 3) shape.push_back(devices_per_chip);
    return shape;
  };
  // A variable counts only if it has a device for each rank. Others were set for one process.
  for (const Dims& shape : {ShapeIn("TPU_PROCESS_BOUNDS"), ShapeIn("TORCH_TPU_TOPOLOGY"),
                            ShapeIn("TPU_TOPOLOGY"), ShapeOfAllHosts()}) {
    if (Product(shape) > 1 && Product(with_devices(shape)) == job.ranks) return with_devices(shape);
  }

  int devices = installation().tpu_devices;
  bool is_one_host = job.local_ranks == job.ranks;
  TORCH_CHECK_VALUE(is_one_host ? job.local_ranks <= devices : job.local_ranks == devices,
                    "this host has ", devices, " TPU devices but ", job.local_ranks,
                    " processes. Use torchrun --nproc-per-node ", devices);
  return with_devices(UsualShape(job.ranks / devices_per_chip));
}

}  // namespace torch_tpu::distributed
