// Squeeze-and-excitation of an image that some other kernel has made.
// Tiling: in `squeeze`, a block takes a `slice` of packs in one of an image's `parts`. Pipeline: then excitation.cuh's.
// Requires: what that header does.
#include "excitation.cuh"

// The grid is (slices, parts, images), folded into x.
KERNEL(THREADS)
squeeze(const Pack<T, 8>* x, Squeezing s, int pixels, int packs, int slice, int parts, int has_constant_weights) {
  __shared__ float of_warps[OF_WARPS];
  __shared__ uint4 means[8];
  extern __shared__ uint4 memory[];
  const unsigned slices = (packs + slice - 1) / slice, line = blockIdx.x / slices;
  const int pack = blockIdx.x % slices * slice, own = min(slice, packs - pack);
  const long long first = (long long)pixels * line / parts;
  const int rows = (long long)pixels * (line + 1) / parts - first;
  const float each = 1.f / max(rows, 1), share = float(rows) / pixels;
  if (!has_constant_weights) pdl_wait();
  stage_rows(memory, s.first + pack, s.hidden, own, packs);
  pdl_wait();
  reduce_columns<false>(x + first * packs + pack, packs, rows, own, of_warps,
                        [&](int channel, float sum) { store(reinterpret_cast<T*>(means)[channel], sum * each); });
  await_staged();
  __syncthreads();
  fill_slot(s, memory, own, means, share);
}
