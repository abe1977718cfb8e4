// The part of the CUDA driver's interface that the core uses, opened at run time. The tests hold each
// declaration here to cuda.h.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>

#include "error.h"

namespace trtbuild::cu {

enum : int {
  kProcessors = 16,
  kMajor = 75,
  kMinor = 76,
  kMostShared = 97,
  kStaticShared = 1,
  kMostDynamicShared = 8,
  kLargeClusters = 14,
  kClusterDimension = 4,
  kCooperative = 2,
  kProgrammaticSerialization = 6,
  kCaptureRelaxed = 2,
  kUint16 = 1,
  kSwizzle32 = 1,
  kSwizzle64 = 2,
  kSwizzle128 = 3,
  kPromote128 = 2,
};

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

// Each function's name here, its symbol, and its parameters.
// clang-format off
#define TRTBUILD_DRIVER(F) \
  F(error_name, cuGetErrorName, (int, const char**)) \
  F(current_context, cuCtxGetCurrent, (void**)) \
  F(context_id, cuCtxGetId, (void*, unsigned long long*)) \
  F(push_context, cuCtxPushCurrent_v2, (void*)) \
  F(pop_context, cuCtxPopCurrent_v2, (void**)) \
  F(current_device, cuCtxGetDevice, (int*)) \
  F(device_attribute, cuDeviceGetAttribute, (int*, int, int)) \
  F(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, (int*)) \
  F(load_module, cuModuleLoadData, (void**, const void*)) \
  F(unload_module, cuModuleUnload, (void*)) \
  F(find_function, cuModuleGetFunction, (void**, void*, const char*)) \
  F(function_attribute, cuFuncGetAttribute, (int*, int, void*)) \
  F(set_function_attribute, cuFuncSetAttribute, (void*, int, int)) \
  F(fill, cuMemsetD8Async, (uint64_t, unsigned char, size_t, void*)) \
  F(launch, cuLaunchKernelEx, (const LaunchConfig*, void*, void**, void**)) \
  F(encode_tiled, cuTensorMapEncodeTiled, \
    (void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*, const uint32_t*, int, int, int, \
     int)) \
  F(encode_im2col, cuTensorMapEncodeIm2col, \
    (void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const int*, const int*, uint32_t, uint32_t, \
     const uint32_t*, int, int, int, int))
// clang-format on

struct Driver {
#define TRTBUILD_DECLARE(name, symbol, parameters) int(*name) parameters;
  TRTBUILD_DRIVER(TRTBUILD_DECLARE)

  Driver() {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) throw std::runtime_error(fail("the NVIDIA driver does not load: %s", dlerror()));
    const auto find = [&](const char* symbol) {
      if (void* found = dlsym(library, symbol)) return found;
      throw std::runtime_error(fail("the NVIDIA driver has no %s; update it to 525 or later", symbol));
    };
#define TRTBUILD_FIND(name, symbol, parameters) name = reinterpret_cast<decltype(name)>(find(#symbol));
    TRTBUILD_DRIVER(TRTBUILD_FIND)
  }

  Error status(int result, const char* action) const noexcept {
    const char* name = nullptr;
    if (!result) return nullptr;
    error_name(result, &name);
    return fail("CUDA cannot %s: %s", action, name ? name : "an unknown error");
  }

  void check(int result, const char* action) const {
    if (const Error error = status(result, action)) throw std::runtime_error(error);
  }
};

// Throws where there is no driver.
inline const Driver& driver() {
  static const Driver opened;
  return opened;
}

}  // namespace trtbuild::cu
