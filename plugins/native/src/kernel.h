// One node on one GPU. A copy shares the description and the loaded code, and may run on another thread.
#pragma once

#include <memory>

#include "evaluator.h"
#include "module.h"

namespace trtbuild {

inline Error no_target(const Description& description, int architecture) noexcept {
  return fail("%s has no code for sm%d; build the engine for this GPU", description.name.data(), architecture);
}

class Kernel {
 public:
  Kernel(const void* data, size_t size)
      : description_(std::make_shared<Description>(data, size)), evaluator_(*description_) {}

  const Description& description() const { return *description_; }
  Evaluator& evaluator() { return evaluator_; }

  // Loads its code into the current context, unless that is done. It may allocate, wait and throw.
  void load() {
    const Context context = Context::current();
    if (loaded_ && (!context.handle || context.id == loaded_->context.id)) return;
    if (!context.handle) throw std::runtime_error("no CUDA context is current; call cudaSetDevice first");
    const Relaxed relaxed;
    loaded_ = loaded_into(context);
  }

  Error enqueue(const int64_t* dims, const uint64_t* addresses, void* stream) noexcept {
    if (!loaded_) return fail("%s is not loaded", description_->name.data());
    const cu::Driver& driver = cu::driver();
    // CUDA's runtime binds a context to a new thread only when it is first called there.
    void* current = nullptr;
    const bool is_pushed =
        !driver.current_context(&current) && !current && !driver.push_context(loaded_->context.handle);
    const Error error = evaluator_.for_each_step(
        *loaded_->target, loaded_->processors, dims, addresses, [&](const Step& step, const Work& work) {
          if (!step.is_memset) return launch(driver, step, work, stream);
          return driver.status(driver.fill(work.address, 0, work.size, stream), "clear a plugin's tensor");
        });
    if (is_pushed) driver.pop_context(&current);
    return error;
  }

 private:
  struct Loaded {
    Context context;
    const Target* target;
    int processors;
    std::vector<std::shared_ptr<Module>> modules;
    std::vector<void*> functions;
  };

  // Keeps loading from spoiling a graph that this thread or another is capturing.
  struct Relaxed {
    int mode = cu::kCaptureRelaxed;
    Relaxed() { cu::driver().exchange_capture_mode(&mode); }
    ~Relaxed() { cu::driver().exchange_capture_mode(&mode); }
  };

  std::shared_ptr<const Loaded> loaded_into(Context context) const {
    const cu::Driver& driver = cu::driver();
    int device;
    driver.check(driver.current_device(&device), "tell which GPU is current");
    const auto attribute = [&](int kind) {
      int value;
      driver.check(driver.device_attribute(&value, kind, device), "describe the GPU");
      return value;
    };
    const int architecture = 10 * attribute(cu::kMajor) + attribute(cu::kMinor);
    const Target* target = target_for(*description_, architecture);
    if (!target) throw std::runtime_error(no_target(*description_, architecture));
    Loaded made{context, target, attribute(cu::kProcessors), {}, {}};
    for (const std::string_view code : target->codes) made.modules.push_back(Module::of(context, code));
    for (const auto& [code, name] : target->functions) {
      made.functions.push_back(made.modules[code]->function(name.data(), attribute(cu::kMostShared)));
      if (architecture != 90) continue;
      driver.check(driver.set_function_attribute(made.functions.back(), cu::kLargeClusters, 1),
                   "allow a plugin's kernel large clusters");
    }
    return std::make_shared<Loaded>(std::move(made));
  }

  static int encode(const cu::Driver& driver, const TensorMap& map, const MapNumbers& x, void* place) noexcept {
    const auto rank = static_cast<uint32_t>(map.sizes.size());
    void* address = reinterpret_cast<void*>(x.address);
    const int swizzle = x.tile[0] == 16 ? cu::kSwizzle32 : x.tile[0] == 32 ? cu::kSwizzle64 : cu::kSwizzle128;
    if (map.lower.empty()) {
      return driver.encode_tiled(place, cu::kUint16, rank, address, x.sizes, x.strides, x.tile, x.steps, 0, swizzle,
                                 cu::kPromote128, 0);
    }
    return driver.encode_im2col(place, cu::kUint16, rank, address, x.sizes, x.strides, x.lower, x.upper, x.tile[0],
                                x.tile[1], x.steps, 0, swizzle, cu::kPromote128, 0);
  }

  Error launch(const cu::Driver& driver, const Step& step, const Work& work, void* stream) const noexcept {
    for (size_t n = 0; n < step.arguments.size(); ++n) {
      if (!step.arguments[n].is_map) continue;
      const int result = encode(driver, step.arguments[n].map, work.maps[n], work.arguments[n]);
      if (result) return driver.status(result, "encode a plugin's tensor map");
    }
    cu::LaunchAttribute attributes[2];
    cu::LaunchConfig config{
        {work.grid[0], work.grid[1], work.grid[2]}, {work.threads, 1, 1}, work.shared, stream, attributes, 0};
    if (step.start == Step::kPdl) attributes[config.attribute_count++] = {cu::kProgrammaticSerialization, {1}};
    if (step.start == Step::kCooperative) attributes[config.attribute_count++] = {cu::kCooperative, {1}};
    if (work.cluster > 1) attributes[config.attribute_count++] = {cu::kClusterDimension, {work.cluster, 1, 1}};
    const int result = driver.launch(&config, loaded_->functions[step.function], work.arguments, nullptr);
    return result ? fail("%s: %s", description_->name.data(), driver.status(result, "launch its kernel")) : nullptr;
  }

  std::shared_ptr<const Description> description_;
  Evaluator evaluator_;
  std::shared_ptr<const Loaded> loaded_;
};

}  // namespace trtbuild
