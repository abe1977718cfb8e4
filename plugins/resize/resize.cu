// Resize along one axis of [outer, length, inner]. Coordinates round as ONNX Runtime's do. No pipeline.
// Tiling: a thread takes one place in ROWS of the outer rows, which share its weights.
// Requires: -fmad=false; T, Between (the type between two passes), MODE, COORDINATES, ROUNDING, ANTIALIAS, EXCLUDE.
#include "convert.cuh"

enum { NEAREST, LINEAR, CUBIC };
enum { HALF_PIXEL, SYMMETRIC, PYTORCH, ALIGN_CORNERS, ASYMMETRIC, FOR_NN, CROP };
enum { PREFER_FLOOR, PREFER_CEIL, FLOOR, CEIL, SIMPLE };
constexpr bool IS_FIXED_POINT = sizeof(T) == 1;
constexpr int ONE = 1 << 22;

struct Pass {
  const float *scales, *roi;  // Either may be null.
  int index, count;           // Of this axis in those, and of all axes there.
  int threads, outer, given, made, inner;
  float cubic, outside;
};

__device__ float coordinate(const Pass& p, float at, float scale) {
  const float given = p.given, made = p.made;
  if (scale == 1) return at;
  if (COORDINATES == ASYMMETRIC) return at / scale;
  if (COORDINATES == FOR_NN) return (at + 0.5f) / scale;
  if (COORDINATES == ALIGN_CORNERS) return made == 1 ? 0 : at * (given - 1) / (made - 1);
  if (COORDINATES == SYMMETRIC) return given / 2 * (1 - made / (scale * given)) + (at + 0.5) / scale - 0.5;
  if (COORDINATES == CROP) {
    const float start = p.roi[p.index], end = p.roi[p.count + p.index];
    return made > 1 ? start * (given - 1) + at * (end - start) * (given - 1) / (made - 1)
                    : 0.5f * (start + end) * (given - 1);
  }
  return COORDINATES == PYTORCH && made == 1 ? 0 : (at + 0.5f) / scale - 0.5f;
}

__device__ float nearest(float place, float scale) {
  if (ROUNDING == SIMPLE) return scale < 1 ? ceilf(place) : floorf(place);
  const bool is_tie = fabsf(place - floorf(place) - 0.5f) <= 1e-6f;
  if (ROUNDING == FLOOR || (ROUNDING == PREFER_FLOOR && is_tie)) return floorf(place);
  return ROUNDING == CEIL || is_tie ? ceilf(place) : roundf(place);
}

__device__ float filter(float distance, float a) {
  const float d = fabsf(distance);
  if (MODE == LINEAR) return fmaxf(1 - d, 0);
  return d < 1 ? ((a + 2) * d - (a + 3)) * d * d + 1 : d < 2 ? (((d - 5) * d + 8) * d - 4) * a : 0;
}

template <class Visit>
__device__ void each_row(int rows, Visit visit) {
#pragma unroll
  for (int row = 0; row < ROWS; ++row)
    if (row < rows) visit(row);
}

template <class From, class To>
__device__ void resize(const From* x, To* y, const Pass& p) {
  const unsigned number = blockIdx.x * 256 + threadIdx.x, line = number / p.inner, inner = number % p.inner;
  const unsigned at = line % p.made, first = line / p.made * ROWS;
  if (number >= p.threads) return;
  const long long from = (long long)p.given * p.inner, to = (long long)p.made * p.inner;
  x += first * from + inner, y += first * to + at * p.inner + inner;
  const int rows = p.outer - first;
  const float scale = p.scales ? p.scales[p.index] : float(p.made) / p.given, last = p.given - 1;
  const float place = coordinate(p, at, scale);
  if (COORDINATES == CROP && !(place >= 0 && place <= last))
    return each_row(rows, [&](int row) { store(y[row * to], decltype(upcast(To()))(p.outside)); });

  if constexpr (MODE == NEAREST) {
    const long long source = min(max(int(nearest(place, scale)), 0), p.given - 1);
    each_row(rows, [&](int row) { y[row * to] = x[row * from + source * p.inner]; });
  } else {
    // The limits matter only if the scale does not suit the sizes.
    const float stretch = ANTIALIAS ? fminf(fmaxf(1 / scale, 1), 4.f * p.given) : 1, shrink = 1 / stretch;
    const float reach = (MODE == CUBIC ? 2 : 1) * stretch, centre = fminf(fmaxf(place, -1), 2.f * p.given);
    int low = floorf(centre - reach) + 1, high = floorf(centre + reach);
    if (EXCLUDE) low = max(low, 0), high = min(high, p.given - 1);
    const auto weight = [&](int tap) { return filter((tap - (centre + 0.5f) + 0.5f) * shrink, p.cubic); };
    const auto pixel = [&](int tap) { return (long long)min(max(tap, 0), p.given - 1) * p.inner; };
    float total = 0;
    if constexpr (IS_FIXED_POINT) {  // A pixel's weight is rounded once, so an edge's taps are summed first.
      for (int tap = low; tap <= high; ++tap) total += weight(tap);
      int sums[ROWS] = {};
      float own = 0;
      for (int tap = low; tap <= high; ++tap) {
        own += weight(tap);
        if (tap < high && pixel(tap + 1) == pixel(tap)) continue;
        const int fixed = roundf(own * (total == 0 ? 1 : 1 / total) * ONE);
        each_row(rows, [&](int row) { sums[row] += fixed * x[row * from + pixel(tap)]; });
        own = 0;
      }
      each_row(rows, [&](int row) { y[row * to] = min(max((sums[row] + ONE / 2) >> 22, 0), 255); });
    } else {
      float sums[ROWS] = {};
      for (int tap = low; tap <= high; ++tap) {
        const float own = weight(tap);
        total += own;
        if (own == 0) continue;
        each_row(rows, [&](int row) { sums[row] = fmaf(own, upcast(x[row * from + pixel(tap)]), sums[row]); });
      }
      const float norm = total == 0 ? 1 : 1 / total;
      each_row(rows, [&](int row) { store(y[row * to], sums[row] * norm); });
    }
  }
}

KERNEL(256) copy(const T* x, T* y, int size) {
  if (const unsigned number = blockIdx.x * 256 + threadIdx.x; number < size) y[number] = x[number];
}

KERNEL(256) only(const T* x, T* y, Pass p) { resize(x, y, p); }
KERNEL(256) first(const T* x, Between* y, Pass p) { resize(x, y, p); }
KERNEL(256) middle(const Between* x, Between* y, Pass p) { resize(x, y, p); }
KERNEL(256) last(const Between* x, T* y, Pass p) { resize(x, y, p); }
