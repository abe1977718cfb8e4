// The activations that an epilogue can apply, numbered as in activations.py.
#pragma once
#include "common.cuh"

enum Activation {
  IDENTITY,
  RELU,
  SILU,
  LEAKY_RELU,
  SIGMOID,
  GELU,
  GELU_TANH,
  QUICK_GELU,
  HARD_SWISH,
  HARD_SIGMOID,
  RELU6,
  TANH,
  SQUARED_RELU
};

__device__ inline float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// x * sigmoid(2 * t), with one special-function instruction.
__device__ inline float gated_by_tanh(float x, float t) { return fmaf(0.5f * x, fast_tanh(t), 0.5f * x); }

// Within 3e-5 of the GELU that erf defines. The polynomial is a minimax fit.
__device__ inline float gelu(float x) {
  const float u = fminf(x * x, 36.f);
  return gated_by_tanh(x, x * fmaf(fmaf(-3.515168e-4f, u, 3.7005646e-2f), u, 0.7975079f));
}

// Unlike fmaxf and fminf, it keeps a NaN.
__device__ inline float rectified(float x) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
#else
  return x < 0 ? 0 : x;
#endif
}
__device__ inline float capped(float x, float most) { return x > most ? most : rectified(x); }

// The choice is made once for all N, and costs nothing where `kind` is a constant.
template <int N>
__device__ __forceinline__ void activate(float (&v)[N], int kind, float alpha = 0) {
#define EACH(name, result) if (kind == name) { _Pragma("unroll") for (float& x : v) x = result; return; }
  if (kind == IDENTITY) return;
  EACH(RELU, rectified(x))
  EACH(SILU, __fdividef(x, 1 + __expf(-x)))
  EACH(GELU, gelu(x))
  EACH(HARD_SWISH, x * __saturatef(fmaf(x, 1.f / 6, 0.5f)))
  EACH(LEAKY_RELU, x < 0 ? x * alpha : x)
  EACH(SIGMOID, __fdividef(1, 1 + __expf(-x)))
  EACH(GELU_TANH, gated_by_tanh(x, x * fmaf(0.035677408f, x * x, 0.79788456f)))
  EACH(QUICK_GELU, gated_by_tanh(x, 0.851f * x))
  EACH(HARD_SIGMOID, capped(fmaf(x, 1.f / 6, 0.5f), 1))
  EACH(RELU6, capped(x, 6))
  EACH(TANH, fast_tanh(x))
  EACH(SQUARED_RELU, rectified(x) * rectified(x))
#undef EACH
}
