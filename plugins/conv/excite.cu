// Squeeze-and-excitation: each channel's mean, two small products, and the image scaled by their result.
// Tiling: a cluster of `members` blocks takes an image, or one of its `pieces`. Each block keeps a slice of the
// channels in
//   shared memory, so only the first product's partial sums cross between them. All sums are on tensor cores.
// Pipeline: `excite` alone where there is one piece, and else `squeeze` before it, over `parts` of each image. A
// block's
//   share of the weights is fetched, if `is_staged`, while the kernel before still runs.
// Requires: FP16 or BF16, NHWC, channels and hidden units in multiples of 8, and sm_90 for more than one member.
#include "activation.cuh"
#include "squeeze.cuh"
#include "staging.cuh"

constexpr int WARPS = THREADS / 32;
using Eight = Pack<T, 8>;

struct Excitation {
  const uint4 *x, *first, *first_bias, *second, *second_bias;
  Eight* out;
  const float* partial;
  int pixels, packs, hidden, parts, pieces, members, is_staged, has_constant_weights, activation, gate;
  float alpha, gate_factor;
};

// Rows of packs, in either memory. An odd pitch spreads rows over the banks.
struct Matrix {
  const uint4* data;
  int rows, packs, pitch;

  __device__ int staged_size() const { return rows * (packs | 1); }
  // Calls `visit(row, pack)` for this thread's share.
  template <class Visit>
  __device__ void each(Visit visit) const {
    const Divisor by_packs(packs);
#pragma unroll 2
    for (int i = threadIdx.x; i < rows * packs; i += THREADS) visit(i / by_packs, i - i / by_packs * packs);
  }
  __device__ Matrix staged_at(uint4* target) const {
    each([&](int row, int pack) { stage(target + row * (packs | 1) + pack, data + (row * pitch + pack)); });
    return {target, rows, packs, packs | 1};
  }
};

KERNEL(THREADS) squeeze(const Eight* x, float* partial, int pixels, int packs, int parts) {
  squeeze_parts<false>(x, partial, pixels, packs, parts, 1);
}

__device__ float activated(float x, int kind, float alpha) {
  float v[] = {x};
  activate(v, kind, alpha);
  return v[0];
}

// Calls `take(row, sum)` with each row's product with a vector, in four neighbouring lanes.
template <class Take>
__device__ __forceinline__ void multiply(const Matrix& matrix, const uint4* vector, Take take) {
  for (int row = threadIdx.x / 32 * 16 + lane() / 8 + (lane() & 4); row < (matrix.rows + 15) / 16 * 16;
       row += 16 * WARPS) {
    const uint4 *upper = matrix.data + row * matrix.pitch,
                *lower = row + 8 < matrix.rows ? upper + 8 * matrix.pitch : upper;
    float sums[2][4] = {};
#pragma unroll 2
    for (int first = 0; first < matrix.packs; first += 4) {
      const int pack = min(first + lane() % 4, matrix.packs - 1);
      const uint4 u = upper[pack], l = lower[pack], v = first + lane() % 4 == pack ? vector[pack] : uint4{};
      const unsigned a[] = {u.x, l.x, u.y, l.y, u.z, l.z, u.w, l.w}, b[] = {v.x, v.y, v.z, v.w};
      mma<T>(sums[0], a, b), mma<T>(sums[1], a + 4, b + 2);
    }
    take(row, sums[0][0] + sums[1][0]);
    if (row + 8 < matrix.rows) take(row + 8, sums[0][2] + sums[1][2]);
  }
}

// Sums a staged image's pixels into [chunks, channels]. A warp takes a pack of every `chunks`th 32 pixels.
__device__ void sum_pixels(const Matrix& image, const uint4* zeros, int chunks, float* sums) {
  const Divisor by_packs(image.packs);
  const unsigned one = SAME<T, Half> ? 0x3c003c00 : 0x3f803f80, ones[] = {one, one};
  for (int item = threadIdx.x / 32; item < chunks * image.packs; item += WARPS) {
    const int chunk = item / by_packs, pack = item - chunk * image.packs;
    float d[4] = {};
#pragma unroll 4
    for (int first = 32 * chunk; first < image.rows; first += 32 * chunks) {
      unsigned a[4];
      const int row = first + lane();
      ldmatrix<true>(a, shared_address(row < image.rows ? image.data + row * image.pitch + pack : zeros));
      mma<T>(d, a, ones);
    }
    if (lane() % 4 == 0) sums[8 * item + lane() / 4] = d[0] + d[2];
  }
}

// Stores a number at the same place in each member's shared memory. Four neighbouring lanes share the work.
__device__ void broadcast(float* place, float value, int members) {
#if __CUDA_ARCH__ >= 900
  for (int member = lane() % 4; member < members && members > 1; member += 4)
    asm volatile(
        "{ .reg .b32 theirs; mapa.shared::cluster.u32 theirs, %0, %1; st.shared::cluster.f32 [theirs], %2; }" ::"r"(
            shared_address(place)),
        "r"(member), "f"(value) : "memory");
#endif
  if (members == 1 && lane() % 4 == 0) *place = value;
}

__device__ void cluster_sync(int members) {
#if __CUDA_ARCH__ >= 900
  if (members > 1) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
  if (members == 1) __syncthreads();
}

// The grid is (members, pieces, images), folded into x. `first` is [hidden, channels], and `second` [channels, hidden].
KERNEL(THREADS) excite(const __grid_constant__ Excitation p) {
  extern __shared__ uint4 memory[];
  const unsigned member = blockIdx.x % p.members, line = blockIdx.x / p.members, image = line / p.pieces;
  const int pack = p.packs * member / p.members, own = p.packs * (member + 1) / p.members - pack;
  const int most = (p.packs + p.members - 1) / p.members, units = p.hidden / 8, chunks = max(WARPS / own, 1);
  const int each = (p.pixels + p.pieces - 1) / p.pieces, start = line % p.pieces * each;
  const long long at = ((long long)image * p.pixels + start) * p.packs + pack;
  uint4 *zeros = memory, *biases = zeros + 1, *means = biases + units + most, *hidden = means + most;
  float *of_members = reinterpret_cast<float*>(hidden + units), *sums = of_members + p.members * p.hidden,
        *gates = sums;
  uint4* spare = reinterpret_cast<uint4*>(sums + 8 * max(most, WARPS));
  Matrix first = {p.first + pack, p.hidden, own, p.packs}, second = {p.second + pack * p.hidden, 8 * own, units, units};
  Matrix x = {p.x + at, min(each, p.pixels - start), own, p.packs};

  if (!p.has_constant_weights) pdl_wait();
  if (threadIdx.x == 0) *zeros = {};
  for (int i = threadIdx.x; i < units + own; i += THREADS)
    stage(biases + i, i < units ? p.first_bias + i : p.second_bias + pack + (i - units));
  if (p.is_staged) {
    first = first.staged_at(spare), spare += first.staged_size();
    second = second.staged_at(spare), spare += second.staged_size();
  }
  cluster_sync(p.members);        // A block must have started before others write to it.
  if (p.pieces == 1) pdl_wait();  // Or else `squeeze` has waited for x.
  x = x.staged_at(spare);
  if (p.pieces > 1) {
    pdl_wait();
    for (int i = threadIdx.x; i < chunks * 8 * own; i += THREADS) {
      const float* column = p.partial + 8 * ((long long)image * p.parts * p.packs + pack) + i % (8 * own);
      float sum = 0;
#pragma unroll 8
      for (int part = i / (8 * own); part < p.parts; part += chunks) sum += column[8 * part * p.packs];
      sums[i] = sum;
    }
  }
  await_staged();
  __syncthreads();
  if (p.pieces == 1) sum_pixels(x, zeros, chunks, sums), __syncthreads();
  for (int c = threadIdx.x; c < 8 * own; c += THREADS) {
    float sum = 0;
    for (int chunk = 0; chunk < chunks; ++chunk) sum += sums[chunk * 8 * own + c];
    store(reinterpret_cast<T*>(means)[c], __fdividef(sum, p.pixels));
  }
  __syncthreads();
  multiply(first, means,
           [&](int unit, float sum) { broadcast(of_members + member * p.hidden + unit, sum, p.members); });
  cluster_sync(p.members);
  const T* bias = reinterpret_cast<const T*>(biases);
  for (int unit = threadIdx.x; unit < p.hidden; unit += THREADS) {
    float sum = upcast(bias[unit]);
#pragma unroll
    for (int other = 0; other < 8; ++other) sum += other < p.members ? of_members[other * p.hidden + unit] : 0;
    store(reinterpret_cast<T*>(hidden)[unit], activated(sum, p.activation, p.alpha));
  }
  __syncthreads();
  multiply(second, hidden, [&](int c, float sum) {
    if (lane() % 4 == 0) gates[c] = activated(p.gate_factor * (sum + upcast(bias[p.hidden + c])), p.gate, 0);
  });
  __syncthreads();
  x.each([&](int row, int column) {
    Eight held = reinterpret_cast<const Eight*>(spare)[row * x.pitch + column];
    const Pack<float, 4>* by = reinterpret_cast<const Pack<float, 4>*>(gates) + 2 * column;
    const Pack<float, 4> both[] = {by[0], by[1]};
    for (int i = 0; i < 8; ++i) store(held.at[i], upcast(held.at[i]) * both[i / 4].at[i % 4]);
    p.out[at + (row * p.packs + column)] = held;
  });
}
