#pragma once

#include "buffers.h"

// What the first line of a program declares.
namespace strict {

// Returns what lies between the first `open` and the next `close`, or nothing without an `open`.
inline std::string Between(const std::string& text, const std::string& open,
                           const std::string& close) {
  size_t at = text.find(open);
  if (at == std::string::npos) return "";
  at += open.size();
  return text.substr(at, text.find(close, at) - at);
}

// Returns what lies between each `open` and the next `close`.
inline std::vector<std::string> AllBetween(const std::string& text, char open, char close) {
  std::vector<std::string> found;
  for (size_t at = text.find(open); at != std::string::npos;) {
    size_t end = text.find(close, at + 1);
    found.push_back(text.substr(at + 1, end - at - 1));
    at = end == std::string::npos ? end : text.find(open, end + 1);
  }
  return found;
}

class Mesh {
 public:
  // A program without a mesh gets a mesh of one device.
  explicit Mesh(const std::string& line) {
    std::string axes = Between(Between(line, "sdy.mesh @", ">"), "<[", "]");
    for (const std::string& axis : AllBetween(axes, '"', '"')) {
      extents_[axis] = std::stoll(Between(axes, '"' + axis + "\"=", ","));
      size_ *= extents_[axis];
    }
    std::string partitions = Between(line, "mhlo.num_partitions = ", " ");
    Require(size_ == (partitions.empty() ? 1 : std::stoll(partitions)),
            "a program's mesh does not have one device for each partition");
  }

  size_t size() const { return size_; }

  // Returns what each device holds of an argument or a result with these attributes.
  Type Shard(Type type, const std::string& attributes) const {
    if (size_ == 1) return type;
    std::string sharding = Between(attributes, "#sdy.sharding<", ">");
    Require(!sharding.empty(), "an argument or a result has no sharding");
    std::vector<std::string> dims = AllBetween(Between(sharding, "[", "]"), '{', '}');
    Require(dims.size() == type.shape.size(), "a sharding has the wrong rank");
    for (size_t dim = 0; dim < dims.size(); ++dim) {
      Require(dims[dim].find_first_of("?:") == std::string::npos,
              "this plugin takes only closed shardings over whole axes");
      for (const std::string& axis : AllBetween(dims[dim], '"', '"')) {
        Require(extents_.contains(axis), "a sharding names an axis that the mesh lacks");
        Require(type.shape[dim] % extents_.at(axis) == 0, "a sharding does not divide evenly");
        type.shape[dim] /= extents_.at(axis);
      }
    }
    return type;
  }

 private:
  std::map<std::string, int64_t> extents_;
  int64_t size_ = 1;
};

struct Signature {
  explicit Signature(const std::string& line) : line(line), mesh(line) {
    size_t arrow = line.find(") -> ");
    for (size_t at = line.find("tensor<"); at != std::string::npos;) {
      size_t next = line.find("tensor<", at + 1);
      std::string text = line.substr(at, next - at);
      if (std::string alias = Between(text, "aliasing_output = ", " "); !alias.empty())
        aliases[arguments.size()] = std::stoul(alias);
      Type whole = Parse(text.substr(text.find('<') + 1));
      (at < arrow ? arguments : results).push_back(mesh.Shard(whole, text));
      at = next;
    }
    for (auto [argument, result] : aliases) {
      Require(result < results.size() && arguments[argument].Bytes() == results[result].Bytes(),
              "a donated argument does not have the size of its result");
    }
  }

  static Type Parse(std::string text) {
    Type type{};
    for (; std::isdigit(text[0]); text.erase(0, text.find('x') + 1))
      type.shape.push_back(std::stoll(text));
    for (const auto& [element, spelling] : Elements()) {
      if (text.starts_with(std::string(spelling.name) + ">")) type.element = element;
    }
    return type;
  }

  std::string line;
  Mesh mesh;
  // The types on each device.
  std::vector<Type> arguments;
  std::vector<Type> results;
  // Maps a donated argument to the result that takes its memory.
  std::map<size_t, size_t> aliases;
};

}  // namespace strict
