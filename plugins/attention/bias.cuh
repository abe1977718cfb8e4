// A lane's part of a tile of the bias, in the order of its N scores.
#pragma once
#include "problem.cuh"
#include "words.cuh"

// The column of accumulator `i`, from the lane's first.
__device__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

template <int N>
struct Bias {
  Words<BIAS, 2> pairs[N / 2] = {};

  // Where rows are aligned, a lane loads 8 neighbouring columns at once, and `share_out` must follow.
  __device__ static bool is_aligned(const Problem& p) {
    return BIAS_HAS_COLUMNS && sizeof(BIAS) == 2 && p.keys % 8 == 0;
  }

  // Starts to load the keys from `first` on, which is a multiple of 8. Those past the end repeat earlier ones.
  __device__ void fetch(const Problem& p, const BIAS* const (&rows)[2], int first) {
    const auto address = [&](int i, int key, int count) {
      return rows[BIAS_HAS_ROWS * (i / 2 % 2)] + BIAS_HAS_COLUMNS * min(first + key, p.keys - count);
    };
    if constexpr (MASK == NO_MASK) return;
    if (is_aligned(p)) {
#pragma unroll
      for (int i = 0; i < N; i += 2) {
        if (i % 16 > 2) continue;
        const auto eight = *reinterpret_cast<const Pack<unsigned, 4>*>(address(i, column_of(i) + lane() % 4 * 8, 8));
#pragma unroll
        for (int n = 0; n < 4; ++n) pairs[i / 2 + 2 * n].at[0] = eight.at[n];
      }
    } else if (BIAS_HAS_COLUMNS && p.keys % 2 == 0) {
#pragma unroll
      for (int i = 0; i < N; i += 2)
        pairs[i / 2] = *reinterpret_cast<const Words<BIAS, 2>*>(address(i, column_of(i) + lane() % 4 * 2, 2));
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) pairs[i / 2].fill(i % 2, address(i, column_of(i) + lane() % 4 * 2, 1));
    }
  }

  // Transposes each 4 pairs of a row among its 4 lanes.
  __device__ void share_out(const Problem& p) {
    if (!is_aligned(p)) return;
#pragma unroll
    for (int bit = 1; bit <= 2; ++bit)
#pragma unroll
      for (int n = 0; n < N / 2; ++n) {
        if (n & 2 * bit) continue;
        unsigned &low = pairs[n].at[0], &high = pairs[n + 2 * bit].at[0];
        const bool is_high = lane() & bit;
        const unsigned given = __shfl_xor_sync(WHOLE_WARP, is_high ? low : high, bit);
        low = is_high ? given : low, high = is_high ? high : given;
      }
  }

  // Scales the scores, and adds it to them or puts it in their place.
  __device__ void apply(float (&s)[N], const Problem& p) const {
    if (may_be_large()) {
#pragma unroll
      for (int i = 0; i < N; ++i) s[i] = biased(s[i] * p.scale, pairs[i / 2][i % 2]);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) s[i] = fmaf(s[i], p.scale, pairs[i / 2][i % 2]);
    }
  }

 private:
  // Whether the warp may hold a mask's constant, and not only terms to add.
  __device__ bool may_be_large() const {
    if constexpr (MASK == REPLACE || sizeof(BIAS) == 4) return true;
    constexpr unsigned SHORT_OF = 0x8000 - (SAME<BIAS, Half> ? 0x6400 : 0x4480);  // From 1,024 to the sign bit.
    unsigned signs = 0;
#pragma unroll
    for (const auto& two : pairs) signs |= (two.at[0] & 0x7fff7fff) + SHORT_OF * 0x10001;
    return __any_sync(WHOLE_WARP, signs & 0x80008000);
  }
};
