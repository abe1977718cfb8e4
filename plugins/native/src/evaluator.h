// Turns a description into numbers for one call. It needs no driver, and allocates only when made.
#pragma once

#include <algorithm>
#include <climits>
#include <cmath>
#include <cstring>

#include "description.h"
#include "error.h"

namespace trtbuild {

struct MapNumbers {
  uint64_t address, sizes[kMaxMapRank], strides[kMaxMapRank];  // The strides are in bytes.
  uint32_t tile[kMaxMapRank], steps[kMaxMapRank];
  int lower[kMaxMapRank], upper[kMaxMapRank];
};

// A step in numbers. Its arguments last until the next step is evaluated.
struct Work {
  uint64_t address, size;
  uint32_t grid[3], threads, shared, cluster;
  void** arguments;  // For a tensor map, the room in which the driver is to encode it.
  const MapNumbers* maps;

  bool is_empty(const Step& step) const { return step.is_memset ? !size : !(grid[0] && grid[1] && grid[2]); }
};

// Returns the target for a GPU: the nearest cubin of its generation, or else PTX.
inline const Target* target_for(const Description& description, int architecture) {
  const Target *cubin = nullptr, *ptx = nullptr;
  for (const Target& target : description.targets) {
    if (target.architecture > architecture) continue;
    // Jetson's GPUs take no cubins but their own.
    const bool is_tegra = architecture == 87 || architecture == 101 || architecture == 110;
    const bool fits = is_tegra ? target.architecture == architecture : target.architecture / 10 == architecture / 10;
    const Target*& best = target.is_ptx ? ptx : cubin;
    if ((target.is_ptx || fits) && (!best || best->architecture < target.architecture)) best = &target;
  }
  return cubin ? cubin : ptx;
}

class Evaluator {
 public:
  explicit Evaluator(const Description& description) : description_(description), values_(description.sizes.size()) {
    size_t arguments = 0, blocks = 0;
    for (const Target& target : description.targets) {
      for (const Case& each : target.cases) {
        for (const Step& step : each.steps) {
          size_t own = 0;
          for (const Argument& argument : step.arguments) own += blocks_for(argument);
          arguments = std::max(arguments, step.arguments.size()), blocks = std::max(blocks, own);
        }
      }
    }
    pointers_.resize(arguments), maps_.resize(arguments), room_.resize(blocks);
  }

  Error workspace(const int64_t* dims, int64_t& bytes) noexcept {
    evaluate(dims, nullptr, 0);
    const Case* found = first(description_.workspaces);
    if (!found || !found->refusal.empty()) return refuse(found, dims);
    bytes = number(found->workspace, 0, INT64_MAX);
    return is_too_large_ ? too_large(dims) : nullptr;
  }

  // Calls `run(step, work)` for each step that does anything, once all are known to be in range.
  template <class Run>
  Error for_each_step(const Target& target, int processors, const int64_t* dims, const uint64_t* addresses, Run run) {
    evaluate(dims, addresses, processors);
    if (const Case* failed = first(description_.checks)) return refuse(failed, dims);
    const Case* found = first(target.cases);
    if (!found || !found->refusal.empty()) return refuse(found, dims);
    for (size_t n = 0; n <= description_.tensors.size(); ++n) {
      if (addresses[n] % 16) return fail("%s needs its tensors aligned to 16 bytes", description_.name.data());
    }
    for (const Step& step : found->steps) work(step);
    if (is_too_large_) return too_large(dims);
    for (const Step& step : found->steps) {
      const Work numbers = work(step);
      if (const Error error = numbers.is_empty(step) ? nullptr : run(step, numbers)) return error;
    }
    return nullptr;
  }

 private:
  // What overflows has no value. That is an error only where it is used, as each case uses its own few.
  static constexpr int64_t kNone = INT64_MIN;

  struct alignas(128) Block {
    char bytes[kMapBytes];
  };

  static size_t blocks_for(const Argument& argument) { return argument.bytes.size() / sizeof(Block) + 1; }

  static int64_t compute(Op op, int64_t a, int64_t b) {
    int64_t result;
    if (a == kNone || b == kNone) return kNone;
    switch (op) {
      case Op::kAdd:
        return __builtin_add_overflow(a, b, &result) ? kNone : result;
      case Op::kMultiply:
        return __builtin_mul_overflow(a, b, &result) ? kNone : result;
      case Op::kFloorDivide:
        return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0;
      case Op::kMin:
        return std::min(a, b);
      case Op::kMax:
        return std::max(a, b);
      case Op::kLess:
        return a < b;
      case Op::kEqual:
        return a == b;
      default:
        if (a < 0) return kNone;
        result = static_cast<int64_t>(std::sqrt(static_cast<double>(a))) + 1;
        while (result && result > a / result) --result;
        return result;
    }
  }

  void evaluate(const int64_t* dims, const uint64_t* addresses, int processors) noexcept {
    is_too_large_ = false;
    int64_t* value = values_.data();
    for (const auto& [op, a, b] : description_.sizes) {
      if (op == Op::kConstant) *value = a;
      else if (op == Op::kDim) *value = dims[description_.tensors[a].first_dim + b];
      else if (op == Op::kAddress) *value = addresses ? static_cast<int64_t>(addresses[a]) : kNone;
      else if (op == Op::kProcessors) *value = processors;
      else *value = compute(op, values_[a], values_[b]);
      if (op == Op::kDim && *value < 0) *value = kNone;
      ++value;
    }
  }

  const Case* first(const std::vector<Case>& cases) const noexcept {
    const auto passes = [&](const Guard& guard) { return values_[guard.value] == guard.expected; };
    for (const Case& each : cases) {
      if (std::all_of(each.guards.begin(), each.guards.end(), passes)) return &each;
    }
    return nullptr;
  }

  int64_t number(Size size, int64_t low, int64_t high) noexcept {
    const bool fits = low <= values_[size] && values_[size] <= high;
    is_too_large_ |= !fits;
    return fits ? values_[size] : 0;
  }

  uint64_t wide(Size size) noexcept { return number(size, 0, INT64_MAX); }
  uint32_t count(Size size) noexcept { return static_cast<uint32_t>(number(size, 0, INT32_MAX)); }
  int32_t int32(Size size) noexcept { return static_cast<int32_t>(number(size, INT32_MIN, INT32_MAX)); }

  Work work(const Step& step) noexcept {
    Work made{};
    if (step.is_memset) {
      made.address = wide(step.address), made.size = wide(step.size);
      return made;
    }
    for (int axis = 0; axis < 3; ++axis) made.grid[axis] = count(step.grid[axis]);
    if (made.is_empty(step)) return made;
    made.threads = count(step.threads), made.shared = count(step.shared), made.cluster = count(step.cluster);
    made.arguments = pointers_.data(), made.maps = maps_.data();
    Block* place = room_.data();
    for (size_t n = 0; n < step.arguments.size(); ++n) {
      const Argument& argument = step.arguments[n];
      pointers_[n] = place;
      if (argument.is_map) fill(maps_[n], argument.map);
      else fill(reinterpret_cast<char*>(place), argument);
      place += blocks_for(argument);
    }
    return made;
  }

  void fill(char* bytes, const Argument& argument) noexcept {
    std::memcpy(bytes, argument.bytes.data(), argument.bytes.size());
    for (const Field& field : argument.fields) {
      if (field.width == 4) {
        const int32_t value = int32(field.value);
        std::memcpy(bytes + field.offset, &value, sizeof value);
      } else {
        const uint64_t value = wide(field.value);
        std::memcpy(bytes + field.offset, &value, sizeof value);
      }
    }
  }

  void fill(MapNumbers& made, const TensorMap& map) noexcept {
    made.address = wide(map.address);
    for (size_t n = 0; n < map.sizes.size(); ++n) made.sizes[n] = wide(map.sizes[n]);
    for (size_t n = 0; n < map.strides.size(); ++n) made.strides[n] = 2 * wide(map.strides[n]);
    for (size_t n = 0; n < map.tile.size(); ++n) made.tile[n] = count(map.tile[n]);
    for (size_t n = 0; n < map.steps.size(); ++n) made.steps[n] = count(map.steps[n]);
    for (size_t n = 0; n < map.lower.size(); ++n) made.lower[n] = int32(map.lower[n]);
    for (size_t n = 0; n < map.upper.size(); ++n) made.upper[n] = int32(map.upper[n]);
  }

  Error refuse(const Case* found, const int64_t* dims) const noexcept {
    return at(dims, found ? found->refusal.data() : "it was not built for these shapes; widen the engine's profile");
  }

  Error too_large(const int64_t* dims) const noexcept { return at(dims, "a size is too large for its kernel"); }

  Error at(const int64_t* dims, const char* reason) const noexcept {
    char shapes[512] = "";
    const auto end = [&] { return shapes + std::strlen(shapes); };
    const auto room = [&] { return sizeof shapes - std::strlen(shapes); };
    for (size_t n = 0; n < description_.input_count; ++n) {
      std::snprintf(end(), room(), " [");
      for (size_t axis = 0; axis < description_.tensors[n].rank; ++axis) {
        std::snprintf(end(), room(), axis ? ",%lld" : "%lld", static_cast<long long>(*dims++));
      }
      std::snprintf(end(), room(), "]");
    }
    return fail("%s cannot run on%s: %s", description_.name.data(), shapes, reason);
  }

  const Description& description_;
  std::vector<int64_t> values_;
  std::vector<void*> pointers_;
  std::vector<MapNumbers> maps_;
  std::vector<Block> room_;
  bool is_too_large_ = false;
};

}  // namespace trtbuild
