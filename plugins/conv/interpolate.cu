// Nearest or bilinear resizing, and the sum with a residual. No pipeline.
// Tiling: a thread takes WIDTH channels of one result. Requires: NHWC, and no fused multiply-adds, so that coordinates
//   round as ONNX Runtime's do.
#include "common.cuh"

enum { HALF_PIXEL, PYTORCH_HALF_PIXEL, ALIGN_CORNERS, ASYMMETRIC };
enum { PREFER_FLOOR, PREFER_CEIL, FLOOR, CEIL };
using Channels = Pack<T, WIDTH>;

struct Span {
  int given, made;
  float factor;  // Or 0, where the sizes decide it.

  __device__ float place(int index) const {
    const float at = index, scale = factor ? factor : float(made) / given;
    if (scale == 1) return at;
    if (COORDINATES == ASYMMETRIC) return at / scale;
    if (COORDINATES != HALF_PIXEL && made == 1) return 0;
    return COORDINATES == ALIGN_CORNERS ? at * (given - 1) / (made - 1) : (at + 0.5f) / scale - 0.5f;
  }
  __device__ int nearest(float place) const {
    const float low = floorf(place), rest = place - low;
    const bool is_tie = fabsf(rest - 0.5f) <= 1e-6f;
    const bool goes_up =
        ROUNDING == CEIL ? rest > 0 : ROUNDING != FLOOR && (is_tie ? ROUNDING == PREFER_CEIL : rest > 0.5f);
    return min(max(int(low) + goes_up, 0), given - 1);
  }
  __device__ float inside(float place) const { return fminf(fmaxf(place, 0), given - 1); }
};

KERNEL(256)
interpolate(const Channels* x, const Channels* residual, Channels* out, int batch, int packs, Span down, Span across) {
  const unsigned index = blockIdx.x * 256 + threadIdx.x, pixel = index / packs, line = pixel / across.made,
                 image = line / down.made;
  const bool is_copy = down.given == down.made && across.given == across.made;
  const float row = is_copy ? line % down.made : down.place(line % down.made),
              column = is_copy ? pixel % across.made : across.place(pixel % across.made);
  const auto at = [&](int r, int c) {
    return x[(((long long)image * down.given + r) * across.given + c) * packs + index % packs];
  };
  pdl_wait();
  if (image >= batch) return;
  Channels result = residual ? residual[index] : Channels{};
  float v[WIDTH];
  for (int i = 0; i < WIDTH; ++i) v[i] = upcast(result.at[i]);
#pragma unroll
  for (int corner = 0; corner < (IS_LINEAR ? 4 : 1); ++corner) {
    const float r = down.inside(row), c = across.inside(column), below = r - int(r), right = c - int(c);
    const float weight = IS_LINEAR ? (corner / 2 ? below : 1 - below) * (corner % 2 ? right : 1 - right) : 1;
    const Channels tap = IS_LINEAR ? at(corner / 2 ? ceilf(r) : r, corner % 2 ? ceilf(c) : c)
                                   : at(down.nearest(row), across.nearest(column));
    for (int i = 0; i < WIDTH; ++i) v[i] = fmaf(weight, upcast(tap.at[i]), v[i]);
  }
  for (int i = 0; i < WIDTH; ++i) store(result.at[i], v[i]);
  out[index] = result;
}
