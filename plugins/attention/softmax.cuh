// A running softmax over the two rows that a lane holds of a product's accumulators.
#pragma once
#include "ampere.cuh"
#include "problem.cuh"

__device__ inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A row's peak stays until a weight would exceed 2 to this power, so that the sums are seldom rescaled.
constexpr float SLACK = LAZY ? 6 : 0;

struct Softmax {
  const Place& at;
  int first_row;  // Of the warp.
  const BIAS* bias[2];
  float peak[2], sum[2], fade[2];

  __device__ Softmax(const Problem& p, const Place& at) : at(at), first_row(at.row + threadIdx.x % 128 / 32 * 16) {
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
    // Scores that may meet a mask's constant are scaled first. Others are scaled in the exponent.
    const bool is_prescaled = MASK != NO_MASK || (PADDED && at.is_literal);
    if (is_prescaled) {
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
    const float factor = is_prescaled ? LOG2_E : p.scale * LOG2_E;
    float base[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float even = peak[r], odd = s[2 * r + 1];
#pragma unroll
      for (int i = 2 * r; i < N; i += 4) even = fmaxf(even, s[i]), odd = fmaxf(odd, s[i + 1]);
      float top = fmaxf(even, odd);
      top = fmaxf(top, __shfl_xor_sync(WHOLE_WARP, top, 1));
      top = fmaxf(top, __shfl_xor_sync(WHOLE_WARP, top, 2));
      if (LAZY) top = (top - peak[r]) * factor > SLACK ? top : peak[r];
      base[r] = (MASK != NO_MASK || PADDED || BANDED) && top == -infinity() ? 0 : top;
      fade[r] = power_of_two((peak[r] - base[r]) * factor);
      peak[r] = top, sum[r] *= fade[r];
    }
    if (is_prescaled) {  // A mask's values may be near the largest float, so they are subtracted before scaling.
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

  // Brings the bias of COUNT keys into L1, while their scores are being made.
  template <int COUNT>
  __device__ void prefetch_bias(const Problem& p, int first) const {
    if constexpr (MASK != NO_MASK && PREFETCH) {
      constexpr int SECTOR = 32 / sizeof(BIAS);
#pragma unroll
      for (int r = 0; r <= BIAS_HAS_ROWS; ++r)
#pragma unroll
        for (int n = 0; n < COUNT; n += 4 * SECTOR) {
          const int key = min(first + n + lane() % 4 * SECTOR, p.keys - 1);
          asm volatile("prefetch.global.L1 [%0];" ::"l"(bias[r] + key * p.bias.column));
        }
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
    if (LAZY && __all_sync(WHOLE_WARP, fade[0] == 1 && fade[1] == 1)) return;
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
#pragma unroll
    for (int i = 0; i < N; ++i) out[i] *= fade[i / 2 % 2];
  }
};

template <int N>
__device__ void downcast(const float (&wide)[N], unsigned (&pairs)[N / 2]) {
#pragma unroll
  for (int i = 0; i < N / 2; ++i) pairs[i] = pair<T>(wide[2 * i], wide[2 * i + 1]);
}
