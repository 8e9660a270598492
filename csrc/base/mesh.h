#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/type.h"

namespace torch_tpu {

// The chips of one host, arranged along named axes, which together make one device.
class Mesh {
 public:
  struct Axis {
    std::string name;
    // In a request, zero stands for all chips.
    int64_t size;

    bool operator==(const Axis&) const = default;
  };
  using Axes = std::vector<Axis>;

  // A prime factor of an axis. With these, a batch of four can use half of an axis of eight, and
  // leave the other half to another dimension.
  struct SubAxis {
    int axis;
    int64_t size;
    // Whether batches are split along it. They are not along an axis called "model" or "tensor".
    bool splits_rows;
  };

  // No mesh: each chip is a device of its own.
  Mesh() = default;
  // Raises unless the request has room for exactly that many chips.
  Mesh(Axes request, int64_t chips);

  const Axes& axes() const { return axes_; }
  // The chips are numbered in row-major order of these.
  const std::vector<SubAxis>& sub_axes() const { return sub_axes_; }
  int sub_axis_count() const { return static_cast<int>(sub_axes_.size()); }
  // How many chips make one device.
  int64_t size() const { return size_; }
  // Returns the form that TORCH_TPU_MESH takes, such as "data=2,model=4".
  std::string Spelling() const;

 private:
  Axes axes_;
  std::vector<SubAxis> sub_axes_;
  int64_t size_ = 1;
};

// The process's mesh. It is set when the plugin starts, and never changes afterwards.
inline Mesh& mesh() {
  static auto& instance = *new Mesh;
  return instance;
}

// Whether programs are partitioned. They are not on a mesh of one chip.
inline bool IsOnMesh() { return mesh().size() > 1; }

// Reads "all", "off" or a shape such as "data=2,model=4". No axes stand for no mesh.
Mesh::Axes ParseMesh(const std::string& text);
// What `torch.tpu.set_mesh` has asked for. It overrides TORCH_TPU_MESH.
std::optional<Mesh::Axes>& ChosenMesh();
Mesh::Axes RequestedMesh();
// Refuses a mesh unless the job has just this process.
void RequireOneProcess(bool is_alone);

}  // namespace torch_tpu
