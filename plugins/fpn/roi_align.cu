// RoIAlign over a pyramid.
// Tiling: a block takes one box and 8 * VECTOR channels. Pipeline: NCHW maps are first made NHWC.
// Requires: the types T and ROI; ROWS and COLUMNS of bins; SAMPLES a side, or 0 for adaptive; MAXIMUM; THREADS; and
//   STAGED, the bins that shared memory holds.
#include "levels.cuh"

constexpr int GROUPS = 8, CHUNK = GROUPS * VECTOR, BINS = ROWS * COLUMNS;
using Vector = Pack<T, VECTOR>;

struct Map {
  const T* data;
  int height, width;
  float scale;
  int first_tile;  // Of those that `interleave` moves.
};
struct Pyramid {
  Map maps[MOST_LEVELS];
};
struct Targets {
  T* data[MOST_LEVELS];
};

// NCHW to NHWC for all levels: a block moves 64 pixels by CHUNK channels of one image.
KERNEL(256)
interleave(const __grid_constant__ Pyramid pyramid, const __grid_constant__ Targets targets, int levels, int channels) {
  __shared__ Vector tile[64][GROUPS + 1];
  const int chunks = (channels + CHUNK - 1) / CHUNK, number = blockIdx.x / chunks;
  int level = 0;
  while (level + 1 < levels && number >= pyramid.maps[level + 1].first_tile) ++level;
  const Map map = pyramid.maps[level];
  const long long pixels = map.height * map.width, image = blockIdx.y * pixels * channels;
  const int first_pixel = (number - map.first_tile) * 64, first_channel = blockIdx.x % chunks * CHUNK;
  Vector vectors[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int pixel = min(first_pixel + threadIdx.x % 64, unsigned(pixels - 1));
    const int channel = min(first_channel + (half * 4 + threadIdx.x / 64) * VECTOR, unsigned(channels - VECTOR));
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) vectors[half].at[i] = map.data[image + (channel + i) * pixels + pixel];
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) tile[threadIdx.x % 64][half * 4 + threadIdx.x / 64] = vectors[half];
  __syncthreads();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int pixel = half * 32 + threadIdx.x / GROUPS, channel = first_channel + threadIdx.x % GROUPS * VECTOR;
    if (first_pixel + pixel < pixels && channel < channels)
      *reinterpret_cast<Vector*>(targets.data[level] + image + (long long)(first_pixel + pixel) * channels + channel) =
          tile[pixel][threadIdx.x % GROUPS];
  }
}

// The two neighbours of a sample along one axis. Outside the map, both weights are zero.
struct Taps {
  int at[2];
  float weight[2];
};

struct Axis {
  float start, bin, step;
  int samples, size, stride;

  __device__ Axis(float low, float high, float scale, float shift, float least, int bins, int size, int stride)
      : start(__fmul_rn(low, scale) - shift), size(size), stride(stride) {
    bin = fmaxf(__fmul_rn(high, scale) - shift - start, least) / bins;
    samples = SAMPLES ? SAMPLES : bin < 65536 ? int(ceilf(bin)) : 0;
    step = bin / samples;
  }

  __device__ Taps taps(int index, int sample) const {
    const float x = __fmul_rn(index, bin) + start + __fmul_rn(sample + 0.5f, step);
    const float inside = x >= -1 && x <= size, clamped = fminf(fmaxf(x, 0), size - 1);
    const int low = clamped;
    const float part = clamped - low;
    return {{low * stride, min(low + 1, size - 1) * stride}, {inside * (1 - part), inside * part}};
  }
};

// A block pools CHUNK channels of one box. Eight neighbouring threads read 128 contiguous bytes, and
// the results pass through shared memory so that they are written contiguously too.
KERNEL(THREADS)
pool(const ROI* rois, T* out, const __grid_constant__ Pyramid pyramid, const __grid_constant__ Levels levels,
     int images, int channels, float shift, float least, float rescale) {
  __shared__ alignas(16) T staged[CHUNK * STAGED];
  const int chunks = (channels + CHUNK - 1) / CHUNK, first_channel = blockIdx.x % chunks * CHUNK;
  const long long row = blockIdx.x / chunks;
  const ROI* roi = rois + row * 5;
  const int image = upcast(roi[0]), group = threadIdx.x % GROUPS, channel = first_channel + group * VECTOR;
  float4 box = {upcast(roi[1]), upcast(roi[2]), upcast(roi[3]), upcast(roi[4])};
  const int level = levels.of(box);
  if (rescale > 0) {
    const float x = (box.x + box.z) / 2, wide = ((box.z - box.x + 1) * rescale - 1) / 2;
    const float y = (box.y + box.w) / 2, tall = ((box.w - box.y + 1) * rescale - 1) / 2;
    box = {x - wide, y - tall, x + wide, y + tall};
  }
  const Map map = pyramid.maps[max(level, 0)];
  const bool reads = level >= 0 && 0 <= image && image < images && channel < channels && map.height * map.width > 0;
  const T* features = map.data + (long long)image * map.height * map.width * channels + channel;
  const Axis down(box.y, box.w, map.scale, shift, least, ROWS, map.height, map.width * channels);
  const Axis across(box.x, box.z, map.scale, shift, least, COLUMNS, map.width, channels);
  const bool samples = reads && down.samples > 0 && across.samples > 0;
  const float share = MAXIMUM || !samples ? 1 : 1.0f / down.samples / across.samples;
  const int held = min(CHUNK, channels - first_channel);
  out += (row * channels + first_channel) * BINS;

  for (int first = 0; first < BINS; first += STAGED) {
    const int count = min(STAGED, BINS - first);
    for (int slot = threadIdx.x / GROUPS; slot < count; slot += THREADS / GROUPS) {
      float pooled[VECTOR], sum[VECTOR] = {};
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) pooled[i] = samples ? -infinity() : 0;
      if (samples) {
#pragma unroll(SAMPLES == 2 ? 2 : 1)
        for (int iy = 0; iy < down.samples; ++iy) {
          const Taps y = down.taps((first + slot) / COLUMNS, iy);
#pragma unroll(SAMPLES == 2 ? 2 : 1)
          for (int ix = 0; ix < across.samples; ++ix) {
            const Taps x = across.taps((first + slot) % COLUMNS, ix);
#pragma unroll
            for (int corner = 0; corner < 4; ++corner) {
              const Vector read = load_constant<Vector>(features + y.at[corner / 2] + x.at[corner % 2]);
              const float weight = y.weight[corner / 2] * x.weight[corner % 2];
#pragma unroll
              for (int i = 0; i < VECTOR; ++i) sum[i] += weight * upcast(read.at[i]);
            }
#pragma unroll
            for (int i = 0; i < VECTOR; ++i)
              if (MAXIMUM) pooled[i] = fmaxf(pooled[i], sum[i]), sum[i] = 0;
          }
        }
      }
#pragma unroll
      for (int i = 0; i < VECTOR; ++i)
        store(staged[(group * VECTOR + i) * STAGED + slot], MAXIMUM ? pooled[i] : sum[i] * share);
    }
    __syncthreads();
    if (STAGED == BINS) {
      for (int i = threadIdx.x; i < held * BINS / VECTOR; i += THREADS)
        reinterpret_cast<Vector*>(out)[i] = reinterpret_cast<const Vector*>(staged)[i];
    } else {
      for (int i = threadIdx.x; i < held * count; i += THREADS)
        out[i / count * BINS + first + i % count] = staged[i / count * STAGED + i % count];
      __syncthreads();
    }
  }
}
