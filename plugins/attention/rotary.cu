// Norms and rotary embeddings on the heads of queries and keys.
// Tiling: LANES lanes share a head, 8 columns each, and take BATCH heads of one token, which have the same angles.
// Requires: D a multiple of 8, and at most 256.
#include "words.cuh"

enum { NO_NORM, RMS, LAYER };
using Vector = Words<T, 8>;

// Queries or keys. Strides are in elements, and `out` is [B, S, heads, D].
struct Heads {
  const T* in;
  T* out;
  int batch, head, row, heads, batches, rows;
};

struct Table {
  const ANGLE* data;
  int batch, row;
};

__device__ inline float sum_of_head(float x) {
#pragma unroll
  for (int step = 1; step < LANES; step *= 2) x += __shfl_xor_sync(WHOLE_WARP, x, step);
  return x;
}

__device__ inline int partner_of(int x) { return INTERLEAVED ? x ^ 1 : x < WIDTH / 2 ? x + WIDTH / 2 : x - WIDTH / 2; }

template <class E>
__device__ void load_floats(float (&target)[8], const E* source) {
  const auto words = *reinterpret_cast<const Words<E, 8>*>(source);
#pragma unroll
  for (int i = 0; i < 8; ++i) target[i] = words[i];
}

__device__ inline void store_floats(T* target, const float (&x)[8]) {
  Pack<T, 8> pack;
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    if constexpr (sizeof(T) == 2 && __CUDA_ARCH__ >= 800)
      reinterpret_cast<unsigned&>(pack.at[i]) = pair<T>(x[i], x[i + 1]);
    else store(pack.at[i], x[i]), store(pack.at[i + 1], x[i + 1]);
  }
  *reinterpret_cast<Pack<T, 8>*>(target) = pack;
}

// The entries for the 8 columns from `x` on. With HALVED, a pair of columns has one.
__device__ inline void load_angles(float (&angles)[8], const Table& table, int batch, int row, int x) {
  const ANGLE* own = table.data + (long long)batch * table.batch + (long long)row * table.row;
  if constexpr (WIDTH % 16 == 0 && !(HALVED && INTERLEAVED)) {
    if (WIDTH == D || x < WIDTH) load_floats(angles, own + (HALVED ? min(x, partner_of(x)) : x));
  } else {
#pragma unroll
    for (int i = 0, n = x; i < 8; ++i, ++n)
      if (n < WIDTH) angles[i] = upcast(own[!HALVED ? n : INTERLEAVED ? n / 2 : min(n, partner_of(n))]);
  }
}

// `weights` is [queries or keys, scale or bias, D].
KERNEL(128)
rotate(const __grid_constant__ Heads q, const __grid_constant__ Heads k, Table cosines, Table sines,
       const float* weights, float epsilon, int query_blocks) {
  const bool is_keys = blockIdx.x >= query_blocks;
  const Heads& of = is_keys ? k : q;
  const unsigned task = (blockIdx.x - (is_keys ? query_blocks : 0)) * (128 / LANES) + threadIdx.x / LANES;
  const unsigned parts = (of.heads + BATCH - 1) / BATCH, token = task / parts;
  const int first = task % parts * BATCH, batch = token / of.rows, row = token % of.rows, x = threadIdx.x % LANES * 8;
  const bool is_real = batch < of.batches && (D == 8 * LANES || x < D);
  const T* in = of.in + (long long)batch * of.batch + (long long)row * of.row + (long long)first * of.head;
  T* out = of.out + ((long long)token * of.heads + first) * D + x;
  weights += is_keys * 2 * D;
  pdl_wait();

  Vector given[BATCH] = {};
  float cosine[8] = {}, sine[8] = {}, scale[8] = {}, bias[8] = {};
  if (is_real) {
#pragma unroll
    for (int h = 0; h < BATCH; ++h)
      if (first + h < of.heads) given[h] = *reinterpret_cast<const Vector*>(in + (long long)h * of.head + x);
    if (WIDTH) load_angles(cosine, cosines, batch, row, x), load_angles(sine, sines, batch, row, x);
    if (NORM) load_floats(scale, weights + x), load_floats(bias, weights + D + x);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) sine[i] = partner_of(x + i) > x + i ? -sine[i] : sine[i];

#pragma unroll
  for (int h = 0; h < BATCH; ++h) {
    const bool is_head = is_real && first + h < of.heads;
    float own[8], mean = 0, factor = 1;
#pragma unroll
    for (int i = 0; i < 8; ++i) own[i] = given[h][i], mean += NORM == LAYER ? own[i] : 0;
    if constexpr (NORM != NO_NORM) {
      if (NORM == LAYER) mean = sum_of_head(mean) / D;
      float squares = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) own[i] -= mean, squares += own[i] * own[i];
      factor = rsqrtf(sum_of_head(D == 8 * LANES || x < D ? squares : 0) / D + epsilon);
#pragma unroll
      for (int i = 0; i < 8; ++i) own[i] = own[i] * factor * scale[i] + bias[i];
    }
    float turned[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float other = own[i ^ 1];
      if constexpr (WIDTH && !INTERLEAVED && WIDTH % 16 == 0) {
        other = __shfl_sync(WHOLE_WARP, own[i], partner_of(x) / 8, LANES);
      } else if (!INTERLEAVED && is_head && x + i < WIDTH) {
        const int n = partner_of(x + i);
        other = upcast(in[(long long)h * of.head + n]);
        if (NORM) other = (other - mean) * factor * weights[n] + weights[D + n];
      }
      turned[i] = WIDTH == D || x + i < WIDTH ? own[i] * cosine[i] + other * sine[i] : own[i];
    }
    if (is_head) store_floats(out + h * D, turned);
  }
}
