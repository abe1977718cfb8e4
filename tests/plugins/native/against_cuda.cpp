// Compiles only if driver.h agrees with CUDA's own header.
#include <cuda.h>

#include <type_traits>

#include "driver.h"

using namespace trtbuild::cu;

// Whether a call passes one as it would the other.
template <class A, class B>
constexpr bool alike = sizeof(A) == sizeof(B) && std::is_pointer_v<A> == std::is_pointer_v<B>;

template <class A, class B>
constexpr bool alike<A*, B*> = [] {
  if constexpr (std::is_void_v<std::remove_cv_t<A>>) return true;
  else return alike<std::remove_cv_t<A>, std::remove_cv_t<B>>;
}();

template <class... Ours, class... Theirs>
constexpr bool same_call(int (*)(Ours...), CUresult (*)(Theirs...)) {
  return (alike<Ours, Theirs> && ...);
}

#define SAME_CALL(name, symbol, parameters) \
  static_assert(same_call(decltype(Driver::name){}, decltype(&symbol){}), #symbol);
TRTBUILD_DRIVER(SAME_CALL)

static_assert(!same_call(decltype(Driver::fill){}, decltype(&cuMemsetD32Async){}), "it tells calls apart");

#define SAME(ours, theirs) static_assert(size_t{ours} == size_t{theirs}, #ours)
SAME(kProcessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
SAME(kMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
SAME(kMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
SAME(kMostShared, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
SAME(kStaticShared, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
SAME(kMostDynamicShared, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
SAME(kLargeClusters, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED);
SAME(kClusterDimension, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
SAME(kCooperative, CU_LAUNCH_ATTRIBUTE_COOPERATIVE);
SAME(kProgrammaticSerialization, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
SAME(kCaptureRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED);
SAME(kUint16, CU_TENSOR_MAP_DATA_TYPE_UINT16);
SAME(kSwizzle32, CU_TENSOR_MAP_SWIZZLE_32B);
SAME(kSwizzle64, CU_TENSOR_MAP_SWIZZLE_64B);
SAME(kSwizzle128, CU_TENSOR_MAP_SWIZZLE_128B);
SAME(kPromote128, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
SAME(0, CU_TENSOR_MAP_INTERLEAVE_NONE);
SAME(0, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
SAME(128, sizeof(CUtensorMap));
SAME(sizeof(LaunchAttribute), sizeof(CUlaunchAttribute));
SAME(offsetof(LaunchAttribute, value), offsetof(CUlaunchAttribute, value));
SAME(offsetof(LaunchConfig, block), offsetof(CUlaunchConfig, blockDimX));
SAME(offsetof(LaunchConfig, shared), offsetof(CUlaunchConfig, sharedMemBytes));
SAME(offsetof(LaunchConfig, stream), offsetof(CUlaunchConfig, hStream));
SAME(offsetof(LaunchConfig, attributes), offsetof(CUlaunchConfig, attrs));
SAME(offsetof(LaunchConfig, attribute_count), offsetof(CUlaunchConfig, numAttrs));
