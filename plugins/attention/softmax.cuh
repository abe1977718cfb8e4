// A running softmax over the two rows that a lane holds of a product's accumulators.
#pragma once
#include "ampere.cuh"
#include "problem.cuh"

__device__ inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Scores that may barrier_sync a mask's constant are scaled first. Others are scaled in the exponent.
constexpr bool PRESCALED = MASK != NO_MASK || PADDED;

struct Softmax {
  const Place& at;
  int first_row;  // Of the warp.
  const BIAS* bias[2];
  float peak[2], sum[2], fade[2];

  __device__ Softmax(const Problem& p, const Place& at) : at(at), first_row(at.row + threadIdx.x / 32 * 16) {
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
    if constexpr (PRESCALED) {
#pragma unroll
      for (int i = 0; i < N; ++i) s[i] *= p.scale;
    }
    if constexpr (MASK != NO_MASK) add_bias(s, p, own);
    if (PADDED && at.is_literal) {
      const float* padding = p.padding.of(at.batch, at.head);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const int key = own + i / 4 * 8 + i % 2;
        const float score = masked(p, padding, s[i], row(i / 2 % 2), min(key, p.keys - 1));
        s[i] = key < p.keys ? score : -infinity();
      }
    } else {
      if (end > at.end || (BANDED && end - 1 > first_row + p.high)) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const int seen = BANDED ? min(at.end, row(i / 2 % 2) + p.high + 1) : at.end;
          if (i / 4 * 8 + i % 2 >= seen - own) s[i] = -infinity();
        }
      }
      if ((PADDED && first < at.begin) || (WINDOWED && first < first_row + 15 + p.low)) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const int hidden = WINDOWED ? max(at.begin, row(i / 2 % 2) + p.low) : at.begin;
          if (i / 4 * 8 + i % 2 < hidden - own) s[i] = -infinity();
        }
      }
    }
    const float factor = PRESCALED ? LOG2_E : p.scale * LOG2_E;
    float base[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float even = peak[r], odd = s[2 * r + 1];
#pragma unroll
      for (int i = 2 * r; i < N; i += 4) even = fmaxf(even, s[i]), odd = fmaxf(odd, s[i + 1]);
      float top = fmaxf(even, odd);
      top = fmaxf(top, __shfl_xor_sync(WHOLE_WARP, top, 1));
      top = fmaxf(top, __shfl_xor_sync(WHOLE_WARP, top, 2));
      base[r] = (PRESCALED || BANDED) && top == -infinity() ? 0 : top;
      fade[r] = power_of_two((peak[r] - base[r]) * factor);
      peak[r] = top, sum[r] *= fade[r];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float top = base[i / 2 % 2];
      // A mask's values may be near the largest float, so they are subtracted before scaling.
      s[i] = power_of_two(PRESCALED ? (s[i] - top) * factor : fmaf(s[i], factor, -top * factor));
      sum[i / 2 % 2] += s[i];
    }
  }

  // A lane's keys come in pairs from `own` on, which one load fetches where rows have an even length.
  template <int N>
  __device__ void add_bias(float (&s)[N], const Problem& p, int own) const {
    if (p.bias.column == 1 && p.keys % 2 == 0) {
#pragma unroll
      for (int i = 0; i < N; i += 2) {
        const BIAS* row = bias[BIAS_HAS_ROWS ? i / 2 % 2 : 0];
        const auto two = *reinterpret_cast<const Pack<BIAS, 2>*>(row + min(own + i / 4 * 8, p.keys - 2));
        s[i] = biased(s[i], upcast(two.at[0])), s[i + 1] = biased(s[i + 1], upcast(two.at[1]));
      }
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const int key = min(own + i / 4 * 8 + i % 2, p.keys - 1);
        s[i] = biased(s[i], upcast(bias[BIAS_HAS_ROWS ? i / 2 % 2 : 0][key * p.bias.column]));
      }
    }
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
__device__ void downcast(const float (&wide)[N], unsigned (&pairs)[N / 2]) {
#pragma unroll
  for (int i = 0; i < N / 2; ++i) pairs[i] = pair<T>(wide[2 * i], wide[2 * i + 1]);
}
