// Types and block-wide sums. CUDA's own headers are not needed, so NVRTC alone compiles the kernels.
#pragma once

#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)

constexpr unsigned WHOLE_WARP = 0xffffffffu;

struct Half {
  unsigned short bits;
};
struct BFloat {
  unsigned short bits;
};

// N elements that move in one load or store.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  T at[N];
};

__device__ inline float infinity() { return __int_as_float(0x7f800000); }

__device__ inline float upcast(float x) { return x; }
__device__ inline float upcast(BFloat x) { return __uint_as_float(unsigned(x.bits) << 16); }
__device__ inline float upcast(Half x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// The names in release 0.1.0, which operators written for it use.
#define widen upcast
#define await_earlier_kernels pdl_wait

__device__ inline void store(float& target, float x) { target = x; }
__device__ inline void store(Half& target, float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(target.bits) : "f"(x)); }

__device__ inline void store(BFloat& target, float x) {
  const unsigned bits = __float_as_uint(x);
  target.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class T>
__device__ float4 load_box(const T* boxes, long long row) {
  const auto box = reinterpret_cast<const Pack<T, 4>*>(boxes)[row];
  return {upcast(box.at[0]), upcast(box.at[1]), upcast(box.at[2]), upcast(box.at[3])};
}

template <class T>
__device__ void store_box(T* boxes, long long row, float4 box) {
  Pack<T, 4> pack;
  store(pack.at[0], box.x), store(pack.at[1], box.y);
  store(pack.at[2], box.z), store(pack.at[3], box.w);
  reinterpret_cast<Pack<T, 4>*>(boxes)[row] = pack;
}

// For a launch with `pdl=True`: global memory may be used only after this.
__device__ inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ inline int lane() { return threadIdx.x % 32; }
__device__ inline unsigned lanes_before() { return (1u << lane()) - 1; }

__device__ inline int warp_running_sum(int x) {
  for (int step = 1; step < 32; step *= 2) {
    const int before = __shfl_up_sync(WHOLE_WARP, x, step);
    if (lane() >= step) x += before;
  }
  return x;
}

struct Sums {
  int before, total;
};

// The sum of `x` over the threads before this one, and over all. The whole block calls it.
__device__ inline Sums block_sums(int x) {
  __shared__ int of_warp[32];
  const int warp = threadIdx.x / 32, through = warp_running_sum(x);
  __syncthreads();
  if (lane() == 31) of_warp[warp] = through;
  __syncthreads();
  const int own = lane() < blockDim.x / 32 ? of_warp[lane()] : 0, warps = warp_running_sum(own);
  return {__shfl_sync(WHOLE_WARP, warps - own, warp) + through - x, __shfl_sync(WHOLE_WARP, warps, 31)};
}

// A load from memory that the kernel does not write, in one instruction where it is 16 bytes.
template <class V, class T>
__device__ V load_constant(const T* address) {
  if constexpr (sizeof(V) == 16) {
    union {
      uint4 bits;
      V value;
    } both;
    asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(both.bits.x), "=r"(both.bits.y),
                                                                 "=r"(both.bits.z), "=r"(both.bits.w) : "l"(address));
    return both.value;
  } else {
    return *reinterpret_cast<const V*>(address);
  }
}
