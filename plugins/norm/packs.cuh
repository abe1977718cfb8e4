// Move N elements between memory and FP32 registers, in accesses of up to 16 bytes.
#pragma once
#include "levels.cuh"

// Unlike a Pack, it asks for no more alignment than tensors have.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Packed {
  T at[N];
};

// It moves words, which the compiler does not split as it does a struct of halves.
template <class T, int N>
__device__ __forceinline__ void copy(Packed<T, N>& to, const Packed<T, N>& from) {
  if constexpr (sizeof to >= 16) {
#pragma unroll
    for (int i = 0; i < sizeof to / 16; ++i)
      reinterpret_cast<uint4*>(&to)[i] = reinterpret_cast<const uint4*>(&from)[i];
  } else if constexpr (sizeof to == 8) {
    reinterpret_cast<uint2&>(to) = reinterpret_cast<const uint2&>(from);
  } else {
    to = from;
  }
}

template <int N, class T>
__device__ __forceinline__ Packed<T, N> read(const T* address) {
  Packed<T, N> pack;
  copy(pack, *reinterpret_cast<const Packed<T, N>*>(address));
  return pack;
}

template <class T>
__device__ __forceinline__ void store_pair(T* to, float a, float b) {
  store(to[0], a), store(to[1], b);
}
#if __CUDA_ARCH__ >= 800
__device__ __forceinline__ void store_pair(Half* to, float a, float b) {
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(*reinterpret_cast<unsigned*>(to)) : "f"(a), "f"(b));
}
__device__ __forceinline__ void store_pair(BFloat* to, float a, float b) {
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(*reinterpret_cast<unsigned*>(to)) : "f"(a), "f"(b));
}
#endif

template <class T, int N>
__device__ __forceinline__ void write(T* address, const float (&v)[N]) {
  Packed<T, N> pack;
  if constexpr (N == 1) store(pack.at[0], v[0]);
#pragma unroll
  for (int i = 0; i + 1 < N; i += 2) store_pair(pack.at + i, v[i], v[i + 1]);
  copy(*reinterpret_cast<Packed<T, N>*>(address), pack);
}

template <int KIND, int N>
__device__ __forceinline__ void write_levels(unsigned char* address, const float (&v)[N]) {
  if constexpr (N == 1) *address = to_levels<KIND>(v[0], 0);
  else if constexpr (N == 2) *reinterpret_cast<unsigned short*>(address) = to_levels<KIND>(v[0], v[1]);
  else if constexpr (N == 4) *reinterpret_cast<unsigned*>(address) = to_levels<KIND>(v[0], v[1], v[2], v[3]);
  else
    *reinterpret_cast<uint2*>(address) = {to_levels<KIND>(v[0], v[1], v[2], v[3]),
                                          to_levels<KIND>(v[4], v[5], v[6], v[7])};
}
