// Squeeze-and-excitation: each channel's mean, two small products, and the image scaled by their result.
// Tiling: a cluster of `members` blocks takes an image, or one of its `parts`. Each block keeps to a slice of the
// channels,
//   so only the first product's partial sums cross between them.
// Pipeline: `excite` alone where there is one part, and else `squeeze` before it. A block's share of the weights is
// fetched
//   into shared memory, if `is_staged`, while the kernel before still runs.
// Requires: FP16 or BF16, NHWC, channels and hidden units in multiples of 8, and sm_90 for more than one member.
#include "activation.cuh"
#include "squeeze.cuh"
#include "staging.cuh"

using Eight = Pack<T, 8>;

struct Excitation {
  const Eight *x, *first, *first_bias, *second, *second_bias;
  Eight* out;
  const float* partial;
  int pixels, packs, hidden, parts, members, is_staged, has_constant_weights, activation, gate;
  float alpha, gate_factor;
};

KERNEL(THREADS) squeeze(const Eight* x, float* partial, int pixels, int packs, int parts) {
  squeeze_parts<false>(x, partial, pixels, packs, parts, 1.f / pixels);
}

__device__ float activated(float x, int kind, float alpha) {
  float v[] = {x};
  activate(v, kind, alpha);
  return v[0];
}

// Stores a number at the same place in each member's shared memory.
__device__ void broadcast(float* place, float value, int members) {
#if __CUDA_ARCH__ >= 900
  for (int member = 0; member < members && members > 1; ++member)
    asm volatile(
        "{ .reg .b32 theirs; mapa.shared::cluster.u32 theirs, %0, %1; st.shared::cluster.f32 [theirs], %2; }" ::"r"(
            shared_address(place)),
        "r"(member), "f"(value) : "memory");
#endif
  if (members == 1) *place = value;
}

__device__ void cluster_sync(int members) {
#if __CUDA_ARCH__ >= 900
  if (members > 1) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
}

// The grid is (members, parts, images), folded into x. `first` is [channels, hidden], and `second` [hidden, channels].
KERNEL(THREADS) excite(const __grid_constant__ Excitation p) {
  __shared__ float of_warps[OF_WARPS];
  extern __shared__ uint4 memory[];
  const unsigned member = blockIdx.x % p.members, line = blockIdx.x / p.members, image = line / p.parts;
  const int pack = p.packs * member / p.members, own = p.packs * (member + 1) / p.members - pack;
  const int most = (p.packs + p.members - 1) / p.members, units = p.hidden / 8;
  float *channels = reinterpret_cast<float*>(memory), *hidden = channels + 8 * most, *of_members = hidden + p.hidden;
  Eight *biases = reinterpret_cast<Eight*>(of_members + p.members * p.hidden), *weights = biases + units + most;
  const Eight *first = p.first + (long long)pack * p.hidden, *second = p.second + pack;

  if (!p.has_constant_weights) pdl_wait();
  for (int i = threadIdx.x; i < units + own; i += THREADS)
    stage(biases + i, i < units ? p.first_bias + i : p.second_bias + pack + (i - units));
  if (p.is_staged) {
    const Divisor by_own(own);
    for (int i = threadIdx.x; i < own * p.hidden; i += THREADS) {
      stage(weights + i, first + i);
      stage(weights + own * p.hidden + i, second + i / by_own * (p.packs - own) + i);
    }
    first = weights, second = weights + own * p.hidden;
  }
  const long long start = (long long)p.pixels * line / p.parts, at = start * p.packs + pack;
  const int rows = (long long)p.pixels * (line + 1) / p.parts - start;
  const float share = 1.f / p.pixels;
  cluster_sync(p.members);  // A block must have started before others write to it.
  pdl_wait();

  const auto one = [](int) { return 1.f; };
  if (p.parts == 1) {
    reduce_columns<false>(p.x + at, p.packs, rows, own, of_warps, one,
                          [&](int c, float sum) { channels[c] = sum * share; });
  } else {
    const auto* sums =
        reinterpret_cast<const Pack<float, 4>*>(p.partial) + 2 * ((long long)image * p.parts * p.packs + pack);
    reduce_columns<false>(sums, 2 * p.packs, p.parts, 2 * own, of_warps, one,
                          [&](int c, float sum) { channels[c] = sum; });
  }
  await_staged();
  __syncthreads();
  reduce_columns<false>(
      first, units, 8 * own, units, of_warps, [&](int c) { return channels[c]; },
      [&](int unit, float sum) { broadcast(of_members + member * p.hidden + unit, sum, p.members); });
  cluster_sync(p.members);
  const T* bias = biases->at;
  for (int unit = threadIdx.x; unit < p.hidden; unit += THREADS) {
    float sum = upcast(bias[unit]);
#pragma unroll 8
    for (int other = 0; other < p.members; ++other) sum += of_members[other * p.hidden + unit];
    hidden[unit] = activated(sum, p.activation, p.alpha);
  }
  __syncthreads();
  reduce_columns<false>(
      second, p.is_staged ? own : p.packs, p.hidden, own, of_warps, [&](int unit) { return hidden[unit]; },
      [&](int c, float sum) { channels[c] = activated(p.gate_factor * (sum + upcast(bias[p.hidden + c])), p.gate, 0); });

  const Slab slab(own);
  for (int column = slab.pack; column < own; column += 32) {
    float gates[8];
    for (int i = 0; i < 8; ++i) gates[i] = channels[8 * column + i];
    for (int row = slab.row; row < rows; row += 4 * slab.step) {
      Eight held[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) held[j] = p.x[at + column + (long long)min(row + j * slab.step, rows - 1) * p.packs];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (row + j * slab.step >= rows) break;
        for (int i = 0; i < 8; ++i) store(held[j].at[i], upcast(held[j].at[i]) * gates[i]);
        p.out[at + column + (long long)(row + j * slab.step) * p.packs] = held[j];
      }
    }
  }
}
