#include "base/mesh.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <regex>
#include <sstream>

#include "base/settings.h"

namespace torch_tpu {

Mesh::Mesh(Axes request, int64_t chips) : axes_(std::move(request)) {
  for (int axis = 0; auto& [name, size] : axes_) {
    if (size == 0) size = chips;
    size_ *= size;
    bool splits_rows = name != "model" && name != "tensor";
    for (int64_t rest = size, prime = 2; rest > 1; ++prime) {
      for (; rest % prime == 0; rest /= prime) sub_axes_.push_back({axis, prime, splits_rows});
    }
    ++axis;
  }
  TORCH_CHECK_VALUE(size_ == chips, "the mesh ", Spelling(), " needs ", size_,
                    " chips, but this process has ", chips,
                    ". Change TORCH_TPU_MESH, or without a TPU, TORCH_TPU_CPU_DEVICES");
  TORCH_CHECK_VALUE(size_ <= kMaxDevices, "a mesh can have at most ", kMaxDevices, " chips");
}

std::string Mesh::Spelling() const {
  std::vector<std::string> parts;
  parts.reserve(axes_.size());
  for (const auto& [name, size] : axes_) parts.push_back(c10::str(name, "=", size));
  return c10::Join(",", parts);
}

Mesh::Axes ParseMesh(const std::string& text) {
  auto is_word = [&](const char* word) {
    return std::ranges::equal(text, std::string_view(word), {},
                              [](unsigned char c) { return std::tolower(c); });
  };
  if (text.empty() || is_word("off")) return {};
  if (is_word("all")) return {{"data", 0}};

  const std::regex form(R"(\s*([A-Za-z_]\w*)\s*=\s*([1-9]\d?)\s*)");
  constexpr size_t kMostAxes = 8;
  Mesh::Axes axes;
  std::istringstream parts(text);
  for (std::string part; std::getline(parts, part, ',');) {
    std::smatch match;
    TORCH_CHECK_VALUE(std::regex_match(part, match, form) && axes.size() < kMostAxes,
                      "a mesh (TORCH_TPU_MESH) must be all, off or a shape such as "
                      "data=2,model=4, but is '",
                      text, "'");
    TORCH_CHECK_VALUE(std::ranges::count(axes, match.str(1), &Mesh::Axis::name) == 0, "the mesh '",
                      text, "' (TORCH_TPU_MESH) has two axes called ", match.str(1));
    axes.push_back({match.str(1), std::stoll(match.str(2))});
  }
  return axes;
}

std::optional<Mesh::Axes>& ChosenMesh() {
  static auto& instance = *new std::optional<Mesh::Axes>;
  return instance;
}

Mesh::Axes RequestedMesh() {
  const std::optional<Mesh::Axes>& chosen = ChosenMesh();
  return chosen ? *chosen : ParseMesh(Variable("TORCH_TPU_MESH"));
}

void RequireOneProcess(bool is_alone) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      is_alone,
      "a mesh (TORCH_TPU_MESH) joins the chips of one host in one process, but this job has "
      "several processes or hosts. Run it with plain `python` on one host, or unset the variable "
      "and use torchrun with DDP or FSDP");
}

}  // namespace torch_tpu
