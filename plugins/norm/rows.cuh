// What Norm and Embedding share: a row held in registers, its statistics and its outputs.
// Tiling: LANES threads hold a row, each STEPS packs of PACK elements, and a block ROWS rows.
#pragma once
#include "activation.cuh"
#include "packs.cuh"

constexpr int STEPS = (WIDTH / PACK + LANES - 1) / LANES, ROWS = THREADS / LANES, AXES = 4;

// A tensor's shape without its last axis, innermost first and filled up with ones.
struct Rows {
  int count, sizes[AXES];

  // The row that broadcasting pairs with a row of `whole`.
  __device__ int paired(int row, const Rows& whole) const {
    if (count == whole.count) return row;
    unsigned found = 0, stride = 1, rest = row;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
      if (stride == count) break;
      if (sizes[axis] > 1) found += rest % whole.sizes[axis] * stride;
      rest /= whole.sizes[axis], stride *= sizes[axis];
    }
    return found;
  }
};

struct Epilogue {
  const float *scale, *bias, *factors;
  Y* y;
  Sum* sum;
  unsigned char* levels;
  float epsilon;
};

#define EACH_PACK _Pragma("unroll") for (int n = 0; n < STEPS; ++n) if (holds(n))
#define EACH_ELEMENT _Pragma("unroll") for (int i = 0; i < PACK; ++i)

__device__ __forceinline__ int column(int n) { return (n * LANES + threadIdx.x % LANES) * PACK; }
__device__ __forceinline__ bool holds(int n) { return (n + 1) * LANES * PACK <= WIDTH || column(n) < WIDTH; }
__device__ __forceinline__ int own_row() { return blockIdx.x * ROWS + threadIdx.x / LANES; }

// This thread's part of a row, as it is in memory.
template <class T>
struct Part {
  Packed<T, PACK> packs[STEPS];

  __device__ __forceinline__ void load(const T* rows, long long row = 0) {
    EACH_PACK packs[n] = read<PACK>(rows + row * WIDTH + column(n));
  }
  __device__ __forceinline__ float at(int n, int i) const { return upcast(packs[n].at[i]); }
};

// One of the vectors that every row shares. With EARLY it is read while the kernel before still runs.
template <bool IS_GIVEN>
struct Weights {
  const float* address;
  Part<float> held;

  __device__ __forceinline__ Weights(const float* address) : address(address) {
    if constexpr (IS_GIVEN && EARLY) held.load(address);
  }
  __device__ __forceinline__ Packed<float, PACK> pack(int n, float otherwise) const {
    Packed<float, PACK> filled;
    EACH_ELEMENT filled.at[i] = otherwise;
    return !IS_GIVEN ? filled : EARLY ? held.packs[n] : read<PACK>(address + column(n));
  }
};

// The mean over a row of its threads' partial sums. Each of a block's two calls has its own `turn`.
__device__ __forceinline__ float row_mean(const float (&partial)[PACK], int turn) {
  float x = partial[0];
  EACH_ELEMENT if (i) x += partial[i];
#pragma unroll
  for (int distance = 1; distance < (LANES < 32 ? LANES : 32); distance *= 2)
    x += __shfl_xor_sync(WHOLE_WARP, x, distance);
  if constexpr (LANES > 32) {
    __shared__ __align__(16) float of_warp[2][ROWS][(LANES + 31) / 32];
    float* own = of_warp[turn][threadIdx.x / LANES];
    if (lane() == 0) own[threadIdx.x % LANES / 32] = x;
    __syncthreads();
    x = own[0];
#pragma unroll
    for (int warp = 1; warp < LANES / 32; ++warp) x += own[warp];
  }
  return x * (1.f / WIDTH);
}

struct Normaliser {
  const Epilogue& to;
  const Weights<HAS_SCALE> scale;
  const Weights<HAS_BIAS> bias;
  const Weights<LEVELS != NO_LEVELS> factors;

  __device__ __forceinline__ Normaliser(const Epilogue& to)
      : to(to), scale(to.scale), bias(to.bias), factors(to.factors) {}

  // The whole block calls it. Threads past the last row take part in the sums, and write nothing.
  __device__ __forceinline__ void finish(float (&v)[STEPS][PACK], bool is_real) const {
    const long long start = (long long)own_row() * WIDTH;
    if (HAS_SUM && is_real) EACH_PACK write(to.sum + start + column(n), v[n]);
    if (!HAS_Y && !LEVELS) return;
    float sums[PACK] = {}, squares[PACK] = {};
    if constexpr (CENTRED) {
      EACH_PACK EACH_ELEMENT sums[i] += v[n][i];
      const float mean = row_mean(sums, 0);
      EACH_PACK EACH_ELEMENT v[n][i] -= mean;
    }
    EACH_PACK EACH_ELEMENT squares[i] = fmaf(v[n][i], v[n][i], squares[i]);
    const float inverse = rsqrtf(row_mean(squares, 1) + to.epsilon);
    if (!is_real) return;
    EACH_PACK {
      const auto gain = scale.pack(n, 1), shift = bias.pack(n, -0.f);
      EACH_ELEMENT v[n][i] = fmaf(v[n][i] * inverse, gain.at[i], shift.at[i]);
      activate(v[n], ACTIVATION);
      if constexpr (HAS_Y) write(to.y + start + column(n), v[n]);
      if constexpr (LEVELS) {
        const auto factor = factors.pack(n, 1);
        EACH_ELEMENT v[n][i] *= factor.at[i];
        write_levels<LEVELS>(to.levels + start + column(n), v[n]);
      }
    }
  }
};
