// Copies into shared memory, which are asynchronous from sm_80 on, and other helpers of the mma.sync kernels.
#pragma once
#include "../ampere.cuh"

// Sixteen bytes, or zeros where `real` is false. `source` is then not read.
__device__ inline void stage(void* target, const void* source, bool real = true) {
#if __CUDA_ARCH__ >= 800
  cp_async(shared_address(target), source, real);
#else
  *static_cast<uint4*>(target) = real ? *static_cast<const uint4*>(source) : uint4{};
#endif
}

// The same by way of L1, for weights. If every block asked L2 for the same few lines, they would queue there.
__device__ inline void stage_weights(void* target, const void* source) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(shared_address(target)), "l"(source));
#else
  stage(target, source);
#endif
}

// Ends a batch of copies, and waits until no more than PENDING of this thread's batches are under way.
template <int PENDING = 0>
__device__ void await_staged() {
#if __CUDA_ARCH__ >= 800
  cp_async_commit(), cp_async_wait<PENDING>();
#endif
}

// Divides numbers below 2^20 in three instructions.
struct Divisor {
  float inverse;
  __device__ explicit Divisor(int by) : inverse(1.f / by) {}
  __device__ friend int operator/(int x, Divisor by) { return int(fmaf(x, by.inverse, 0.5f * by.inverse)); }
};

// Two neighbouring floats, rounded to T.
__device__ inline unsigned packed(const float* two) {
#if __CUDA_ARCH__ >= 800
  return pair<T>(two[0], two[1]);
#else
  T low, high;
  store(low, two[0]), store(high, two[1]);
  return low.bits | unsigned(high.bits) << 16;
#endif
}
