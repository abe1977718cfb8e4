// A convolution of narrow.cuh's, and the squeeze-and-excitation after it.
// Pipeline: each block of `convolve` also fills its slot from its patch's means. Then come excitation.cuh's kernels.
// Requires: what those headers do.
#include "excitation.cuh"
#include "narrow.cuh"

KERNEL(256) convolve(const __grid_constant__ Problem p, int packs, int across, int down, Squeezing s) {
  extern __shared__ uint4 memory[];
  const Patch patch(p, packs, across, down);
  const int sixteens = (across * down + 15) / 16;
  uint4 *means = memory, *first = means + packs, *totals = first + s.hidden * (packs | 1);
  const float pixels = min(across, p.x_axis.out - patch.left) * min(down * ROWS, p.y_axis.out - patch.top);
  const float each = 1 / pixels, share = pixels / (p.x_axis.out * p.y_axis.out);
  p.await_weights();
  stage_rows(first, s.first + patch.channel / 8, s.hidden, patch.own, p.channels / 8);
  convolve_patch<true>(p, patch, totals + 2 * sixteens * packs, reinterpret_cast<float*>(totals));
  if (threadIdx.x < 8 * patch.own) {
    float sum = 0;
    for (int i = 0; i < sixteens; ++i) sum += reinterpret_cast<float*>(totals)[8 * i * patch.own + threadIdx.x];
    store(reinterpret_cast<T*>(means)[threadIdx.x], sum * each);
  }
  __syncthreads();
  fill_slot(s, first, patch.own, means, share);
}
