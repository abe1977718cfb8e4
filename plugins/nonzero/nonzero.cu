// Stream compaction: count each block's share, and then write it after those before it. No pipeline.
// Tiling: a block takes `share` neighbouring elements, 256 at a time. Requires: T and RANK.
#include "convert.cuh"

struct Shape {
  int at[RANK];
};

// The block's elements, in rounds in which a warp takes 4 runs of 32. Bit i of `set` is this lane's in run i.
template <class Visit>
__device__ void each_round(const T* x, int size, int share, Visit visit) {
  const long long start = (long long)blockIdx.x * share, end = min(start + share, (long long)size);
  for (long long round = start; round < end; round += 1024) {
    const long long first = round + threadIdx.x / 32 * 128 + lane();
    unsigned set = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) set |= unsigned(first + 32 * i < end && upcast(x[first + 32 * i]) != 0) << i;
    visit(first, set);
  }
}

KERNEL(256) count(const T* x, int* counts, int size, int share) {
  int own = 0;
  each_round(x, size, share, [&](long long, unsigned set) { own += __popc(set); });
  const int total = block_sums(own).total;
  if (threadIdx.x == 0) counts[blockIdx.x] = total;
}

KERNEL(256) place(const T* x, const int* counts, long long* rows, int* total, int size, int share, Shape shape) {
  int earlier = 0;
  for (int block = threadIdx.x; block < blockIdx.x; block += 256) earlier += counts[block];
  int done = block_sums(earlier).total;
  each_round(x, size, share, [&](long long first, unsigned set) {
    const Sums sums = block_sums(__popc(set));
    int row = done + __shfl_sync(WHOLE_WARP, sums.before, 0);
    for (int i = 0; i < 4; ++i) {
      const unsigned lanes = __ballot_sync(WHOLE_WARP, set >> i & 1);
      if (set >> i & 1) {
        long long* own = rows + (long long)(row + __popc(lanes & lanes_before())) * RANK;
        unsigned rest = first + 32 * i;
#pragma unroll
        for (int a = RANK - 1; a > 0; --a) own[a] = rest % shape.at[a], rest /= shape.at[a];
        own[0] = rest;
      }
      row += __popc(lanes);
    }
    done += sums.total;
  });
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) *total = done;
}
