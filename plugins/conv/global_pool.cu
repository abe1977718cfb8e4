// The mean or the maximum of each channel over the whole image. Requires: NHWC, and channels in multiples of WIDTH.
// Tiling: see squeeze.cuh. Pipeline: `whole` alone, or for a large image `squeeze` over its parts and then `gather`.
#include "squeeze.cuh"

__device__ float share(int pixels) { return IS_MAX ? 1 : 1.f / pixels; }

KERNEL(THREADS) whole(const Pack<T, WIDTH>* x, T* out, int pixels, int packs) {
  squeeze_parts<IS_MAX>(x, out, pixels, packs, 1, share(pixels));
}

KERNEL(THREADS) squeeze(const Pack<T, WIDTH>* x, float* partial, int pixels, int packs, int parts) {
  squeeze_parts<IS_MAX>(x, partial, pixels, packs, parts, share(pixels));
}

KERNEL(THREADS) gather(const Pack<float, 1>* partial, T* out, int parts, int channels) {
  squeeze_parts<IS_MAX>(partial, out, parts, channels, 1, 1);
}
