// N floats of type E, held in whole registers. A `Pack` of 16-bit ones is taken apart and put together at each branch.
#pragma once
#include "ampere.cuh"

template <class E, int N>
struct alignas(sizeof(E) * N) Words {
  unsigned at[sizeof(E) * N / 4];

  __device__ float operator[](int i) const {
    if constexpr (sizeof(E) == 4) return __uint_as_float(at[i]);
    else return upcast(E{(unsigned short)(at[i / 2] >> i % 2 * 16)});
  }

  // Loads element `i`, which must be zero.
  __device__ void fill(int i, const E* source) {
    if constexpr (sizeof(E) == 4) at[i] = __float_as_uint(*source);
    else at[i / 2] |= unsigned(source->bits) << i % 2 * 16;
  }
};
