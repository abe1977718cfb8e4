// Squeeze-and-excitation after its means. The first product is linear, so a block that has some channels' sums over
// some pixels multiplies them at once, and leaves the result in a slot of its own. `excite` adds an image's slots up.
// Requires: FP16 or BF16, NHWC, and channels and hidden units in multiples of 8.
#pragma once
#include "activation.cuh"
#include "squeeze.cuh"
#include "staging.cuh"

struct Squeezing {
  const uint4* first;  // [hidden, channels]
  float* slots;        // [blocks, hidden]
  int hidden;
};

// Copies rows of packs into shared memory, with an odd pitch that spreads them over the banks.
__device__ inline void stage_rows(uint4* target, const uint4* source, int rows, int packs, int pitch) {
  const Divisor by_packs(packs);
#pragma unroll 1
  for (int i = threadIdx.x; i < rows * packs; i += blockDim.x) {
    const int row = i / by_packs, pack = i - row * packs;
    stage_weights(target + row * (packs | 1) + pack, source + (row * pitch + pack));
  }
}

// Calls `take(row, sum)` with the product of each staged row with a vector.
template <class Take>
__device__ __forceinline__ void multiply_rows(const uint4* matrix, int rows, int packs, const uint4* vector,
                                              Take take) {
#pragma unroll 1
  for (int top = threadIdx.x / 32 * 16; top < rows; top += blockDim.x / 2) {
    const int row = top + lane() / 8 + (lane() & 4), below = top + 8 < rows ? 8 : 0;
    const uint4 *upper = matrix + row * (packs | 1), *lower = upper + below * (packs | 1);
    float sums[2][4] = {};
#pragma unroll 2
    for (int first = 0; first < packs; first += 4) {
      const int pack = min(first + lane() % 4, packs - 1);
      const uint4 u = upper[pack], l = lower[pack], v = first + lane() % 4 == pack ? vector[pack] : uint4{};
      const unsigned a[] = {u.x, l.x, u.y, l.y, u.z, l.z, u.w, l.w}, b[] = {v.x, v.y, v.z, v.w};
      mma<T>(sums[0], a, b), mma<T>(sums[1], a + 4, b + 2);
    }
    const bool is_lower = lane() % 4;
    if (lane() % 4 <= below / 8) take(row + 8 * is_lower, is_lower ? sums[0][2] + sums[1][2] : sums[0][0] + sums[1][0]);
  }
}

// `means` are over this block's pixels, which are that `share` of the image's.
__device__ inline void fill_slot(const Squeezing& s, const uint4* first, int packs, const uint4* means, float share) {
  float* slot = s.slots + (long long)blockIdx.x * s.hidden;
  multiply_rows(first, s.hidden, packs, means, [&](int unit, float sum) { slot[unit] = sum * share; });
}

// Makes one slot of an image's, where they are too many for each block of `excite` to add up.
KERNEL(THREADS) gather(const Pack<float, 4>* slots, float* out, int count, int fours) {
  squeeze_parts<false>(slots, out, count, fours, 1, 1);
}

struct Excitation {
  const Pack<T, 8>* x;
  Pack<T, 8>* out;  // Which may be x.
  const Pack<float, 4>* slots;
  const uint4 *first_bias, *second, *second_bias;  // The matrix is [channels, hidden].
  int pixels, packs, hidden, count, slice, pieces, lanes, has_constant_weights;
  float alpha, gate_factor;
};

// A block takes a `slice` of packs, in one of an image's `pieces`. The grid is (slices, pieces, images), folded into x.
// An image has `count` slots, and `lanes` threads add up each four hidden units.
KERNEL(256) excite(const __grid_constant__ Excitation p) {
  extern __shared__ uint4 memory[];
  const unsigned slices = (p.packs + p.slice - 1) / p.slice, line = blockIdx.x / slices, image = line / p.pieces;
  const int pack = blockIdx.x % slices * p.slice, own = min(p.slice, p.packs - pack), units = p.hidden / 8;
  uint4 *biases = memory, *hidden = biases + units + own, *second = hidden + units;
  float *gates = reinterpret_cast<float*>(second + 8 * own * (units | 1)), *of_lanes = gates + 8 * own;
  if (!p.has_constant_weights) pdl_wait();
  for (int i = threadIdx.x; i < units + own; i += 256)
    stage_weights(biases + i, i < units ? p.first_bias + i : p.second_bias + pack + (i - units));
  stage_rows(second, p.second + pack * p.hidden, 8 * own, units, units);

  // A thread keeps to one pack, and takes four pixels at a time.
  const int each = (p.pixels + p.pieces - 1) / p.pieces, start = line % p.pieces * each,
            end = min(start + each, p.pixels);
  const int step = 256 / own, column = threadIdx.x % own;
  int pixel = threadIdx.x < step * own ? start + threadIdx.x / own : end;
  const long long corner = (long long)image * p.pixels * p.packs + pack + column;
  Pack<T, 8> held[4];
  const auto load = [&] {
#pragma unroll
    for (int j = 0; j < 4; ++j) held[j] = p.x[corner + (long long)min(pixel + j * step, p.pixels - 1) * p.packs];
  };
  const Divisor by_fours(2 * units);
  const Pack<float, 4>* slots = p.slots + (long long)image * p.count * 2 * units;
  pdl_wait();
  load();
#pragma unroll 1
  for (int i = threadIdx.x; i < p.lanes * 2 * units; i += 256) {
    Pack<float, 4> sum = {};
#pragma unroll 1
    for (int slot = i / by_fours, at = i; slot < p.count; slot += 6 * p.lanes, at += 12 * p.lanes * units) {
      Pack<float, 4> read[6];
#pragma unroll
      for (int j = 0; j < 6; ++j)
        read[j] = slot + j * p.lanes < p.count ? slots[at + j * p.lanes * 2 * units] : Pack<float, 4>{};
#pragma unroll
      for (int j = 0; j < 24; ++j) sum.at[j % 4] += read[j / 4].at[j % 4];
    }
    reinterpret_cast<Pack<float, 4>*>(of_lanes)[i] = sum;
  }
  await_staged();
  __syncthreads();
  const T* bias = reinterpret_cast<const T*>(biases);
#pragma unroll 1
  for (int unit = threadIdx.x; unit < p.hidden; unit += 256) {
    float v[] = {upcast(bias[unit])};
#pragma unroll 4
    for (int other = 0; other < p.lanes; ++other) v[0] += of_lanes[other * p.hidden + unit];
    activate(v, INNER, p.alpha);
    store(reinterpret_cast<T*>(hidden)[unit], v[0]);
  }
  __syncthreads();
  multiply_rows(second, 8 * own, units, hidden, [&](int c, float sum) {
    float v[] = {p.gate_factor * (sum + upcast(bias[p.hidden + c]))};
    activate(v, GATE);
    gates[c] = v[0];
  });
  __syncthreads();
  const Pack<float, 4>* own_gates = reinterpret_cast<const Pack<float, 4>*>(gates) + 2 * column;
  const Pack<float, 4> by[] = {own_gates[0], own_gates[1]};
#pragma unroll 1
  while (pixel < end) {
#pragma unroll
    for (int j = 0; j < 4; ++j, pixel += step) {
      for (int i = 0; i < 8; ++i) store(held[j].at[i], upcast(held[j].at[i]) * by[i / 4].at[i % 4]);
      if (pixel < end) p.out[corner + (long long)pixel * p.packs] = held[j];
    }
    if (pixel < end) load();
  }
}
