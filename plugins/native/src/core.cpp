// The core's C interface.
#include "trtbuild.h"

#include "dry_run.h"
#include "kernel.h"

#define TRTBUILD_QUOTED(x) #x
#define TRTBUILD_TEXT(x) TRTBUILD_QUOTED(x)

struct trtbuild_kernel : trtbuild::Kernel {
  using Kernel::Kernel;

  trtbuild::Error check_count(size_t count) const noexcept {
    const size_t wanted = description().dim_count;
    return count == wanted ? nullptr : trtbuild::fail("%s takes %zu dims in all", description().name.data(), wanted);
  }
};

// `build` tells this library from others by these words.
const char* trtbuild_version() { return "trtbuild native plugins, format " TRTBUILD_TEXT(TRTBUILD_FORMAT); }

const char* trtbuild_create(const void* description, size_t size, trtbuild_kernel** kernel) {
  return trtbuild::guarded([&] { return *kernel = new trtbuild_kernel(description, size), nullptr; });
}

const char* trtbuild_clone(const trtbuild_kernel* kernel, trtbuild_kernel** clone) {
  return trtbuild::guarded([&] { return *clone = new trtbuild_kernel(*kernel), nullptr; });
}

void trtbuild_destroy(trtbuild_kernel* kernel) { delete kernel; }

const char* trtbuild_workspace(trtbuild_kernel* kernel, const int64_t* dims, size_t count, int64_t* bytes) {
  if (const char* error = kernel->check_count(count)) return error;
  return kernel->evaluator().workspace(dims, *bytes);
}

const char* trtbuild_load(trtbuild_kernel* kernel) {
  return trtbuild::guarded([&] { return kernel->load(), nullptr; });
}

const char* trtbuild_enqueue(trtbuild_kernel* kernel, const int64_t* dims, size_t count, const uint64_t* addresses,
                             void* stream) {
  if (const char* error = kernel->check_count(count)) return error;
  return kernel->enqueue(dims, addresses, stream);
}

const char* trtbuild_dry_run(trtbuild_kernel* kernel, int architecture, int processors, const int64_t* dims,
                             size_t count, const uint64_t* addresses, const char** json) {
  using namespace trtbuild;
  if (const char* error = kernel->check_count(count)) return error;
  const Target* target = target_for(kernel->description(), architecture);
  if (!target) return no_target(kernel->description(), architecture);
  return guarded([&] {
    std::string steps;
    const Error error = kernel->evaluator().for_each_step(
        *target, processors, dims, addresses, [&](const Step& step, const Work& work) {
          if (json) steps.append(steps.empty() ? "" : ",").append(as_json(*target, step, work));
          return nullptr;
        });
    if (json) {
      static thread_local std::string kept;
      *json = kept.assign("[").append(steps).append("]").c_str();
    }
    return error;
  });
}
