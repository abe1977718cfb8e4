// Rounding to levels, of a tensor or of the maxima of its R x S windows. No pipeline.
// Tiling: a thread takes 16 channels of one result. Requires: channels last, in multiples of 16.
#include "conv/window.cuh"
#include "levels.cuh"

// X is a float type, or else holds levels.
template <class T>
__device__ void take_larger(float (&v)[16], const T* x, bool is_first) {
  uint4 bits[sizeof(T)];
#pragma unroll
  for (int i = 0; i < sizeof(T); ++i) bits[i] = reinterpret_cast<const uint4*>(x)[i];
#pragma unroll
  for (int i = 0; i < 16; i += 2) {
    float2 two;
    if constexpr (sizeof(T) == 1) two = from_levels<LEVELS>(reinterpret_cast<unsigned*>(bits)[i / 4] >> i % 4 * 8);
    else two = {upcast(reinterpret_cast<T*>(bits)[i]), upcast(reinterpret_cast<T*>(bits)[i + 1])};
    v[i] = is_first ? two.x : fmaxf(v[i], two.x), v[i + 1] = is_first ? two.y : fmaxf(v[i + 1], two.y);
  }
}

KERNEL(256)
quantise(const X* x, const float4* factors, uint4* out, unsigned count, unsigned packs, float zero_point, Axis down,
         Axis across) {
  const unsigned index = blockIdx.x * 256 + threadIdx.x, pixel = index / packs, pack = index - pixel * packs;
  float v[16];
  pdl_wait();
  if (index >= count) return;
  if constexpr (R == 0) {
    take_larger(v, x + 16ll * index, true);
  } else {
    const unsigned lines = pixel / across.out, image = lines / down.out;
    const int top = lines % down.out * down.stride - down.pad, left = pixel % across.out * across.stride - across.pad;
    for (float& each : v) each = -infinity();
#pragma unroll 3
    for (int r = 0; r < R; ++r)
#pragma unroll 3
      for (int s = 0; s < S; ++s) {
        const unsigned row = top + r * down.dilation, column = left + s * across.dilation;
        const long long place = ((long long)image * down.size + row) * across.size + column;
        if (row < down.size && column < across.size) take_larger(v, x + 16 * (place * packs + pack), false);
      }
  }
  unsigned four[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float4 by = sizeof(X) == 1 ? float4{1, 1, 1, 1} : factors[4 * pack + i];
    const auto step = [&](int n, float factor) { return fmaf(v[4 * i + n], factor, zero_point); };
    four[i] = to_levels<LEVELS>(step(0, by.x), step(1, by.y), step(2, by.z), step(3, by.w));
  }
  out[index] = {four[0], four[1], four[2], four[3]};
}
