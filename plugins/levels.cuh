// Rounding to 8-bit levels and back, numbered as in levels.py. E4M3 needs sm_89 for its instructions, and is
// emulated before that.
#pragma once
#include "common.cuh"

enum Levels { NO_LEVELS, INT8, E4M3, UINT8 };

// The nearest levels, with ties to even and saturating, in the two low bytes. The rest is zero.
template <int KIND>
__device__ unsigned to_levels(float low, float high) {
  unsigned both = 0;
  if constexpr (KIND == E4M3) {
#if __CUDA_ARCH__ >= 890
    unsigned short bits;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
    both = bits;
#else
    const auto one = [](float x) {
      const float size = fminf(fabsf(x), 448);
      const unsigned bits = __float_as_uint(size), normal = (bits + 0x7ffff + (bits >> 20 & 1) >> 20) - 960;
      return x != x ? 0x7f : __float_as_uint(x) >> 31 << 7 | (size < 1.f / 64 ? __float2int_rn(size * 512) : normal);
    };
    both = one(low) | one(high) << 8;
#endif
  } else {
    const int a = __float2int_rn(high), b = __float2int_rn(low);
    if constexpr (KIND == INT8) asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(both) : "r"(a), "r"(b));
    else asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, 0;" : "=r"(both) : "r"(a), "r"(b));
  }
  return both;
}

template <int KIND>
__device__ unsigned to_levels(float a, float b, float c, float d) {
  return __byte_perm(to_levels<KIND>(a, b), to_levels<KIND>(c, d), 0x5410);
}

// The levels in the two low bytes. Integers go through a float's last bits, which is faster than converting.
template <int KIND>
__device__ float2 from_levels(unsigned both) {
  if constexpr (KIND == E4M3) {
#if __CUDA_ARCH__ >= 890
    unsigned halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((unsigned short)both));
    return {upcast(Half{(unsigned short)halves}), upcast(Half{(unsigned short)(halves >> 16)})};
#else
    const auto one = [](unsigned b) {
      return 256 * upcast(Half{(unsigned short)((b & 127) == 127 ? 0x7fff : (b & 128) << 8 | (b & 127) << 7)});
    };
    return {one(both), one(both >> 8)};
#endif
  } else {
    constexpr float BASE = KIND == INT8 ? 8388736.f : 8388608.f;
    if (KIND == INT8) both ^= 0x8080;
    return {__uint_as_float(__byte_perm(both, 0x4b000000, 0x7440)) - BASE,
            __uint_as_float(__byte_perm(both, 0x4b000000, 0x7441)) - BASE};
  }
}
