// Depthwise convolution, and grouped convolution with narrow groups. narrow.cuh has its tiling and what it requires.
#include "narrow.cuh"

KERNEL(256) convolve(const __grid_constant__ Problem p, int packs, int across, int down) {
  extern __shared__ uint4 memory[];
  const Patch patch(p, packs, across, down);
  p.await_weights();
  convolve_patch<false>(p, patch, memory, nullptr);
}
