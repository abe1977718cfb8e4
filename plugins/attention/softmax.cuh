// A running softmax over the two rows that a lane holds of a product's accumulators.
#pragma once
#include "ampere.cuh"
#include "problem.cuh"

__device__ inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

struct Softmax {
  int first_row;  // Of the warp.
  const BIAS* bias[2];
  float peak[2], sum[2], fade[2];

  __device__ Softmax(const Problem& p, const Place& at) : first_row(at.row + threadIdx.x / 32 * 16) {
    for (int r = 0; r < 2; ++r) {
      const long long within = BIAS_HAS_ROWS ? min(row(r), p.queries - 1) : 0;
      bias[r] = p.bias.of(at.batch, at.head) + within * p.bias.row;
      peak[r] = -infinity(), sum[r] = 0;
    }
  }

  __device__ int row(int r) const { return first_row + lane() / 4 + 8 * r; }

  // Turns the scores of the keys from `first` on into weights that are not yet normalised.
  template <int N>
  __device__ void weigh(float (&s)[N], const Problem& p, int first) {
    const int own = first + lane() % 4 * 2, end = first + 2 * N;
    if constexpr (MASK != NO_MASK) {
      const bool is_inside = end <= p.keys && p.bias.column == 1;
#pragma unroll
      for (int i = 0; i < N; ++i) s[i] *= p.scale;
      if (is_inside) add_bias(s, [&](int key) { return own + key; });
      else add_bias(s, [&](int key) { return min(own + key, p.keys - 1) * p.bias.column; });
    }
    if (end > p.keys || (CAUSAL && end - 1 > first_row)) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const int seen = CAUSAL ? min(p.keys, row(i / 2 % 2) + 1) : p.keys;
        if (i / 4 * 8 + i % 2 >= seen - own) s[i] = -infinity();
      }
    }
    const float factor = MASK == NO_MASK ? p.scale * LOG2_E : LOG2_E;
    float base[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float even = peak[r], odd = s[2 * r + 1];
#pragma unroll
      for (int i = 2 * r; i < N; i += 4) even = fmaxf(even, s[i]), odd = fmaxf(odd, s[i + 1]);
      float top = fmaxf(even, odd);
      top = fmaxf(top, __shfl_xor_sync(WHOLE_WARP, top, 1));
      top = fmaxf(top, __shfl_xor_sync(WHOLE_WARP, top, 2));
      base[r] = MASK != NO_MASK && top == -infinity() ? 0 : top;
      fade[r] = power_of_two((peak[r] - base[r]) * factor);
      peak[r] = top, sum[r] *= fade[r];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float top = base[i / 2 % 2];
      // A mask's values may be near the largest float, so they are subtracted before scaling.
      s[i] = power_of_two(MASK == NO_MASK ? fmaf(s[i], factor, -top * factor) : (s[i] - top) * factor);
      sum[i / 2 % 2] += s[i];
    }
  }

  template <int N, class Index>
  __device__ void add_bias(float (&s)[N], Index index) const {
#pragma unroll
    for (int i = 0; i < N; ++i)
      s[i] = biased(s[i], widen(bias[BIAS_HAS_ROWS ? i / 2 % 2 : 0][index(i / 4 * 8 + i % 2)]));
  }

  // Brings the earlier keys' weighted values to the scale of the latest weights.
  template <int N>
  __device__ void rescale(float (&out)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) out[i] *= fade[i / 2 % 2];
  }

  template <int N>
  __device__ void finish(float (&out)[N]) {
    for (int r = 0; r < 2; ++r) {
      sum[r] += __shfl_xor_sync(WHOLE_WARP, sum[r], 1);
      sum[r] += __shfl_xor_sync(WHOLE_WARP, sum[r], 2);
      fade[r] = normaliser(sum[r]);
    }
    rescale(out);
  }
};

template <int N>
__device__ void narrow(const float (&wide)[N], unsigned (&pairs)[N / 2]) {
#pragma unroll
  for (int i = 0; i < N / 2; ++i) pairs[i] = pair<T>(wide[2 * i], wide[2 * i + 1]);
}
