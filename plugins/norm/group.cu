// GroupNorm with channels last.
// Tiling: a block takes SLICE channels, which are whole groups, of one chunk of one image's pixels. A thread takes
// PACK of those channels, of every DEPTH-th pixel. An image of one chunk needs only `group_norm`.
// The sums are of differences from one element of the group, so that a large mean costs no digits.
#include "activation.cuh"
#include "packs.cuh"

constexpr int COLUMNS = SLICE / PACK, DEPTH = THREADS / COLUMNS, GROUPS = SLICE / GROUP, AT_ONCE = 4;
// A run is RUN neighbouring channels of a pack that always lie in one group.
constexpr int RUNS = PACK / RUN, RUNS_IN_GROUP = GROUP / RUN;

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < count; ++i)

struct Tile {
  int image, chunk, first, end, channel;
  long long start;

  __device__ Tile(int pixels, int chunks) : image(blockIdx.x / chunks), chunk(blockIdx.x % chunks) {
    const int length = (pixels + chunks - 1) / chunks, depth = threadIdx.x / COLUMNS;
    first = chunk * length + depth, end = depth < DEPTH ? min(pixels, (chunk + 1) * length) : 0;
    channel = blockIdx.y * SLICE + threadIdx.x % COLUMNS * PACK, start = (long long)image * pixels * CHANNELS;
  }

  // The place of a group's sums for chunk 0. Those of its other chunks follow.
  __device__ long long sums_of(int group, int chunks) const {
    return (((long long)image * gridDim.y + blockIdx.y) * GROUPS + group) * chunks;
  }

  __device__ void load_pivots(const X* x, int pixels, float (&pivots)[RUNS]) const {
    const X* middle = x + start + (long long)(pixels / 2) * CHANNELS;
    EACH(run, RUNS) pivots[run] = upcast(middle[(channel + run * RUN) / GROUP * GROUP]);
  }

  // Call `use` with each of this thread's packs and its offset, with several loads in flight.
  template <class Use>
  __device__ __forceinline__ void each_pack(const X* x, Use use) const {
    for (int pixel = first; pixel < end; pixel += AT_ONCE * DEPTH) {
      const long long offset = start + (long long)pixel * CHANNELS + channel;
      Packed<X, PACK> packs[AT_ONCE];
      EACH(n, AT_ONCE) if (pixel + n * DEPTH < end) packs[n] = read<PACK>(x + offset + n * DEPTH * CHANNELS);
      EACH(n, AT_ONCE) if (pixel + n * DEPTH < end) use(packs[n], offset + n * DEPTH * CHANNELS);
    }
  }
};

// Give `keep` each group's total of `item(group, n)` over `count` items. Groups share the block's threads.
template <class Item, class Keep>
__device__ __forceinline__ void sum_by_group(int count, Item item, Keep keep) {
  constexpr int LANES = GROUPS * 32 <= THREADS ? 32 : GROUPS * 16 <= THREADS ? 16 : GROUPS * 8 <= THREADS ? 8 : 4;
  for (int before = 0; before < GROUPS; before += THREADS / LANES) {
    const int group = before + threadIdx.x / LANES;
    float2 total = {};
#pragma unroll 4
    for (int n = threadIdx.x % LANES; group < GROUPS && n < count; n += LANES) {
      const float2 part = item(group, n);
      total.x += part.x, total.y += part.y;
    }
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) {
      total.x += __shfl_xor_sync(WHOLE_WARP, total.x, distance);
      total.y += __shfl_xor_sync(WHOLE_WARP, total.y, distance);
    }
    if (group < GROUPS && threadIdx.x % LANES == 0) keep(group, total);
  }
}

// Give `keep` each group's sum and sum of squares over the tile.
template <class Keep>
__device__ __forceinline__ void measure(const X* x, const Tile& tile, const float (&pivots)[RUNS], Keep keep) {
  __shared__ float2 of_thread[THREADS * RUNS];
  float2 sums[PACK] = {};
  tile.each_pack(x, [&](const Packed<X, PACK>& pack, long long) {
    EACH(i, PACK) {
      const float difference = upcast(pack.at[i]) - pivots[i / RUN];
      sums[i].x += difference, sums[i].y = fmaf(difference, difference, sums[i].y);
    }
  });
  EACH(i, PACK) if (i % RUN) sums[i / RUN * RUN].x += sums[i].x, sums[i / RUN * RUN].y += sums[i].y;
  EACH(run, RUNS) of_thread[threadIdx.x * RUNS + run] = sums[run * RUN];
  __syncthreads();
  const auto item = [&](int group, int n) {
    return of_thread[n / RUNS_IN_GROUP * (SLICE / RUN) + group * RUNS_IN_GROUP + n % RUNS_IN_GROUP];
  };
  sum_by_group(DEPTH * RUNS_IN_GROUP, item, keep);
}

KERNEL(THREADS) group_sums(const X* x, float2* sums, int pixels, int chunks) {
  const Tile tile(pixels, chunks);
  float pivots[RUNS];
  pdl_wait();
  tile.load_pivots(x, pixels, pivots);
  measure(x, tile, pivots, [&](int group, float2 total) { sums[tile.sums_of(group, chunks) + tile.chunk] = total; });
}

KERNEL(THREADS)
group_norm(const X* x, const float* scale, const float* bias, Y* y, const float2* sums, int pixels, int chunks,
           float epsilon) {
  __shared__ float2 of_group[GROUPS];  // The mean less the pivot, and the inverse deviation.
  const Tile tile(pixels, chunks);
  const float share = 1 / (float(pixels) * GROUP);
  float pivots[RUNS];
  if (!EARLY) pdl_wait();
  auto gain = read<PACK>(scale + tile.channel), shift = read<PACK>(bias + tile.channel);
  if (EARLY) pdl_wait();
  tile.load_pivots(x, pixels, pivots);
  const auto keep = [&](int group, float2 total) {
    const float mean = total.x * share, variance = fmaf(-mean, mean, total.y * share);
    of_group[group] = {mean, rsqrtf((variance < 0 ? 0 : variance) + epsilon)};
  };
  if (chunks == 1) measure(x, tile, pivots, keep);
  else sum_by_group(chunks, [&](int group, int n) { return sums[tile.sums_of(group, chunks) + n]; }, keep);
  __syncthreads();
  EACH(run, RUNS) {
    const float2 found = of_group[(threadIdx.x % COLUMNS * PACK + run * RUN) / GROUP];
    pivots[run] += found.x;
    EACH(i, RUN) gain.at[run * RUN + i] *= found.y;
  }
  tile.each_pack(x, [&](const Packed<X, PACK>& pack, long long offset) {
    float v[PACK];
    EACH(i, PACK) v[i] = fmaf(upcast(pack.at[i]) - pivots[i / RUN], gain.at[i], shift.at[i]);
    activate(v, ACTIVATION);
    write(y + offset, v);
  });
}
