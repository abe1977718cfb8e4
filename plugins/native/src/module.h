// Code that is loaded into a CUDA context. Nodes and execution contexts with the same code share it.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "driver.h"

namespace trtbuild {

// A later context may have an earlier one's handle, but never its id.
struct Context {
  void* handle = nullptr;
  unsigned long long id = 0;

  static Context current() {
    Context found;
    const cu::Driver& driver = cu::driver();
    if (!driver.current_context(&found.handle) && found.handle) {
      driver.check(driver.context_id(found.handle, &found.id), "identify its context");
    }
    return found;
  }
};

class Module {
 public:
  // `context` must be the current one.
  static std::shared_ptr<Module> of(Context context, std::string_view code) {
    static std::mutex lock;
    static std::vector<std::weak_ptr<Module>> all;
    const std::lock_guard<std::mutex> held(lock);
    for (size_t n = all.size(); n--;) {
      const std::shared_ptr<Module> other = all[n].lock();
      if (!other) all.erase(all.begin() + n);
      else if (other->context_.id == context.id && other->code_ == code) return other;
    }
    const auto made = std::make_shared<Module>(context, code);
    all.push_back(made);
    return made;
  }

  Module(Context context, std::string_view code) : context_(context), code_(code) {
    driver_.check(driver_.load_module(&handle_, code_.c_str()),
                  "load a plugin's kernels, which may be from a later CUDA than the driver's");
  }

  Module(const Module&) = delete;

  ~Module() {
    unsigned long long id;
    void* popped;
    // A context that is gone has taken its modules with it.
    if (driver_.context_id(context_.handle, &id) || id != context_.id || driver_.push_context(context_.handle)) return;
    driver_.unload_module(handle_);
    driver_.pop_context(&popped);
  }

  // Returns a function that is ready to launch, with up to `most_shared` bytes of shared memory.
  void* function(const char* name, int most_shared) const {
    void* found;
    int fixed;
    driver_.check(driver_.find_function(&found, handle_, name), "find a plugin's kernel");
    driver_.check(driver_.function_attribute(&fixed, cu::kStaticShared, found), "inspect a plugin's kernel");
    driver_.check(driver_.set_function_attribute(found, cu::kMostDynamicShared, most_shared - fixed),
                  "give a plugin's kernel its shared memory");
    return found;
  }

 private:
  const cu::Driver& driver_ = cu::driver();
  Context context_;
  std::string code_;
  void* handle_ = nullptr;
};

}  // namespace trtbuild
