// A step as JSON, for `trtbuild_dry_run`.
#pragma once

#include <string>

#include "evaluator.h"

namespace trtbuild {

template <class Number>
std::string as_json(const Number* numbers, size_t count) {
  std::string text = "[";
  for (size_t n = 0; n < count; ++n) text.append(n ? "," : "").append(std::to_string(numbers[n]));
  return text += ']';
}

inline std::string as_hex(const void* data, size_t size) {
  std::string text = "\"";
  for (const unsigned char byte : std::string_view(static_cast<const char*>(data), size)) {
    text += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
  }
  return text += '"';
}

inline std::string as_json(const TensorMap& map, const MapNumbers& x) {
  std::string text = "[" + std::to_string(x.address);
  for (const std::string& part :
       {as_json(x.sizes, map.sizes.size()), as_json(x.strides, map.strides.size()), as_json(x.tile, map.tile.size()),
        as_json(x.steps, map.steps.size()), as_json(x.lower, map.lower.size()), as_json(x.upper, map.upper.size())}) {
    text.append(",").append(part);
  }
  return text += ']';
}

// A memset is [address, size]. A launch is [name, [code, grid x, y and z, threads, shared bytes, cluster, start],
// arguments...], with the name and plain arguments in hex.
inline std::string as_json(const Target& target, const Step& step, const Work& work) {
  const uint64_t cleared[] = {work.address, work.size};
  if (step.is_memset) return as_json(cleared, 2);
  const auto& [code, name] = target.functions[step.function];
  const uint64_t sizes[] = {code,         work.grid[0], work.grid[1], work.grid[2],
                            work.threads, work.shared,  work.cluster, step.start};
  std::string text = "[";
  text.append(as_hex(name.data(), name.size())).append(",").append(as_json(sizes, 8));
  for (size_t n = 0; n < step.arguments.size(); ++n) {
    const Argument& argument = step.arguments[n];
    text.append(",").append(argument.is_map ? as_json(argument.map, work.maps[n])
                                            : as_hex(work.arguments[n], argument.bytes.size()));
  }
  return text += ']';
}

}  // namespace trtbuild
