// What the quantised products are told, and what they do to a sum. A linear layer is a 1x1 convolution of one row.
// GIVEN is the kind of the input's levels, ADDED that of the residual's and LEVELS that of the result's.
#pragma once
#include "activation.cuh"
#include "ampere.cuh"
#include "conv/window.cuh"
#include "levels.cuh"

enum { NO_RESIDUAL, BEFORE, AFTER };

struct Problem {
  const char *x, *weights;
  const float *scales, *bias, *factors;
  const char* residual;
  Half* floats;
  char* levels;
  int rows, channels, width;  // A gated pair's weights, scales and bias have `width` gates, and then as many values.
  Axis y_axis, x_axis;
  float alpha, residual_scale, zero_point;
};

template <bool IS_INTEGER> struct SumOf {
  using Type = int;
};
template <> struct SumOf<false> {
  using Type = float;
};
using Sum = SumOf<GIVEN != E4M3>::Type;

__device__ inline float2 from_halves(unsigned both) {
  return {upcast(Half{(unsigned short)both}), upcast(Half{(unsigned short)(both >> 16)})};
}

// GELU's half goes into the factors, and they go before its last step, which saves one instruction in ten.
constexpr bool FOLDS_GELU = ACTIVATION == GELU_TANH && !HAS_FLOATS && !IS_GATED && !HAS_ZERO_POINT && RESIDUAL != AFTER;

__device__ inline float gelu_times(float x, float half_factor) {
  const float scaled = x * half_factor;
  return fmaf(scaled, fast_tanh(x * fmaf(0.035677408f, x * x, 0.79788456f)), scaled);
}

// From scaled sums to results. `added` holds pairs of the residual's halves or levels.
template <int N>
__device__ __forceinline__ void finish(float (&v)[N], const float (&values)[N], const unsigned (&added)[N / 2],
                                       const Problem& p) {
  const auto add = [&] {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const float2 two = ADDED ? from_levels<ADDED>(added[i / 2]) : from_halves(added[i / 2]);
      v[i] = fmaf(two.x, p.residual_scale, v[i]), v[i + 1] = fmaf(two.y, p.residual_scale, v[i + 1]);
    }
  };
  if (RESIDUAL == BEFORE) add();
  if (!FOLDS_GELU) activate(v, ACTIVATION, p.alpha);
#pragma unroll
  for (int i = 0; IS_GATED && i < N; ++i) v[i] *= values[i];
  if (RESIDUAL == AFTER) add();
}

__device__ inline float2 load_factors(const Problem& p, int column) {
  const float2 two = load_constant<float2>(p.factors + column);
  return FOLDS_GELU ? float2{0.5f * two.x, 0.5f * two.y} : two;
}

__device__ inline unsigned short rounded(float low, float high, float2 factors, const Problem& p) {
  if (FOLDS_GELU) return to_levels<LEVELS>(gelu_times(low, factors.x), gelu_times(high, factors.y));
  if (!HAS_ZERO_POINT) return to_levels<LEVELS>(low * factors.x, high * factors.y);
  return to_levels<LEVELS>(fmaf(low, factors.x, p.zero_point), fmaf(high, factors.y, p.zero_point));
}
