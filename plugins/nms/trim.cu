// Copy only the real rows, as the output may have room for no more. No pipeline.
// Tiling: a grid-stride loop.
#include "common.cuh"

KERNEL(256) trim(const char* x, const int* count, char* y, int* size, int rows, int row_bytes) {
  const int kept = min(max(*count, 0), rows);
  const long long bytes = (long long)kept * row_bytes, threads = gridDim.x * 256;
  const long long first = blockIdx.x * 256 + threadIdx.x;
  for (long long i = first; i < bytes / 16; i += threads)
    reinterpret_cast<uint4*>(y)[i] = reinterpret_cast<const uint4*>(x)[i];
  if (first < bytes % 16) y[bytes - 1 - first] = x[bytes - 1 - first];
  if (first == 0) *size = kept;
}
