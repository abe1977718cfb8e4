// Concat of NHWC tensors along their channels, each enlarged by repeating pixels. No pipeline.
// Tiling: a thread moves eight channels of one pixel. Requires: 16-bit elements, and channels in multiples of 8.
#include "common.cuh"

struct Part {
  const uint4* data;
  int packs, factor;
};
struct Parts {
  Part at[COUNT];
};

// A thread moves eight channels of one pixel.
KERNEL(256) join(const __grid_constant__ Parts parts, uint4* out, int rows, int width, int packs) {
  const unsigned index = blockIdx.x * 256 + threadIdx.x, pixel = index / packs, row = pixel / width;
  int pack = index % packs, which = 0;
  while (pack >= parts.at[which].packs) pack -= parts.at[which++].packs;
  const Part part = parts.at[which];
  const long long source = part.factor == 1 ? pixel : (row / part.factor * width + pixel % width) / part.factor;
  pdl_wait();
  if (row < rows) out[index] = part.data[source * part.packs + pack];
}
