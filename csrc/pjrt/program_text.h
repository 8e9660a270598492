#pragma once

#include <algorithm>
#include <string_view>

// Each function returns the first line, value name or tensor type in a program's `text`, and
// advances `text` past it.
namespace torch_tpu::pjrt {

constexpr size_t kNowhere = std::string_view::npos;

inline std::string_view TakeLine(std::string_view& text) {
  size_t newline = text.find('\n');
  std::string_view line = text.substr(0, newline == kNowhere ? kNowhere : newline + 1);
  text.remove_prefix(line.size());
  return line;
}

inline std::string_view TakeName(std::string_view& text) {
  text.remove_prefix(std::min(text.find('%'), text.size()));
  std::string_view name = text.substr(0, text.find_first_of(",) "));
  text.remove_prefix(name.size());
  return name;
}

inline std::string_view TakeType(std::string_view& text) {
  text.remove_prefix(std::min(text.find("tensor<"), text.size()));
  std::string_view type = text.substr(0, text.find('>') + 1);
  text.remove_prefix(type.size());
  return type;
}

}  // namespace torch_tpu::pjrt
