// A running softmax over the two rows that a lane holds of a product's accumulators.
#pragma once
#include "ampere.cuh"
#include "problem.cuh"

__device__ inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

struct Softmax {
  float peak[2] = {-infinity(), -infinity()}, sum[2] = {}, fade[2];

  // Turns scores into weights that are not yet normalised. Unless they are scaled, that is done in the exponent.
  template <int N>
  __device__ void exponentiate(float (&s)[N], const Problem& p, bool is_scaled) {
    const float factor = is_scaled ? LOG2_E : p.scale * LOG2_E;
    float base[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float even = peak[r], odd = s[2 * r + 1];
#pragma unroll
      for (int i = 2 * r; i < N; i += 4) even = fmaxf(even, s[i]), odd = fmaxf(odd, s[i + 1]);
      float top = fmaxf(even, odd);
      top = fmaxf(top, __shfl_xor_sync(WHOLE_WARP, top, 1));
      top = fmaxf(top, __shfl_xor_sync(WHOLE_WARP, top, 2));
      base[r] = top == -infinity() ? 0 : top;
      fade[r] = power_of_two((peak[r] - base[r]) * factor);
      peak[r] = top, sum[r] *= fade[r];
    }
    // A mask's values may be near the largest float, so they are subtracted before any product.
    if (is_scaled && fabsf(base[0]) + fabsf(base[1]) > 256) {
#pragma unroll
      for (int i = 0; i < N; ++i) s[i] -= base[i / 2 % 2];
      base[0] = base[1] = 0;
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      s[i] = power_of_two(fmaf(s[i], factor, -base[i / 2 % 2] * factor));
      sum[i / 2 % 2] += s[i];
    }
  }

  // Brings the earlier keys' weighted values to the scale of the latest weights.
  template <int N>
  __device__ void rescale(float (&out)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) out[i] *= fade[i / 2 % 2];
  }

  __device__ float total(int r) const {
    const float half = sum[r] + __shfl_xor_sync(WHOLE_WARP, sum[r], 1);
    return half + __shfl_xor_sync(WHOLE_WARP, half, 2);
  }

  template <int N>
  __device__ void finish(float (&out)[N]) const {
    const float factor[] = {normaliser(total(0)), normaliser(total(1))};
#pragma unroll
    for (int i = 0; i < N; ++i) out[i] *= factor[i / 2 % 2];
  }
};

template <int N>
__device__ void downcast(const float (&wide)[N], unsigned (&pairs)[N / 2]) {
#pragma unroll
  for (int i = 0; i < N / 2; ++i) pairs[i] = pair<T>(wide[2 * i], wide[2 * i + 1]);
}
