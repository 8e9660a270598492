#pragma once

#include <iterator>
#include <sstream>
#include <string>
#include <vector>

namespace torch_tpu::dispatch {

// Splits a list such as "add.Tensor neg" at its spaces.
inline std::vector<std::string> SplitNames(const std::string& names) {
  std::istringstream words(names);
  return {std::istream_iterator<std::string>(words), {}};
}

// Turns "abs neg" into "abs abs_ neg neg_ ".
inline std::string WithInPlaceForms(const std::string& names) {
  std::string all;
  for (const std::string& name : SplitNames(names))
    all.append(name).append(" ").append(name).append("_ ");
  return all;
}

}  // namespace torch_tpu::dispatch
