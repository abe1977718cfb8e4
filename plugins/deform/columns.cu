// The im2col of a deformable convolution. No pipeline.
// Tiling: a thread takes one tap of one pixel, through CHANNELS channels. Requires: T, OFFSET and CHANNELS.
#include "common.cuh"

struct Axis {
  int size, stride, dilation, before, after;
};

struct Problem {
  Axis down, across;
  int window_width, taps, width, pixels;  // The last two are the result's.
  int channels, chunks;                   // Of one offset group.
};

KERNEL(256) columns(const T* x, const OFFSET* offsets, const T* mask, T* y, int threads, Problem p) {
  const unsigned number = blockIdx.x * 256 + threadIdx.x;
  if (number >= threads) return;
  const unsigned pixel = number % p.pixels, line = number / p.pixels, tap = line % p.taps;
  const unsigned group = line / p.taps / p.chunks, first = line / p.taps % p.chunks * CHANNELS;
  const long long own = (long long)group * p.taps + tap;
  const auto place = [&](const Axis& axis, int position, int at, int which) {
    return float(position * axis.stride - axis.before + at * axis.dilation) +
           upcast(offsets[(2 * own + which) * p.pixels + pixel]);
  };
  const float row = place(p.down, pixel / p.width, tap / p.window_width, 0);
  const float column = place(p.across, pixel % p.width, tap % p.window_width, 1);
  const float scale = mask ? upcast(mask[own * p.pixels + pixel]) : 1;
  const int height = p.down.size, width = p.across.size;
  const bool is_near = row > -1 && row < height && column > -1 && column < width;
  const int top = is_near ? floorf(row) : 0, left = is_near ? floorf(column) : 0;

  int corners[4];  // -1 outside the image.
  float weights[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int r = top + i / 2, c = left + i % 2;
    corners[i] = is_near && r >= 0 && r < height && c >= 0 && c < width ? r * width + c : -1;
    weights[i] = (i / 2 ? row - top : 1 - (row - top)) * (i % 2 ? column - left : 1 - (column - left));
  }
  const long long plane = (long long)group * p.channels + first;
  x += plane * height * width, y += (plane * p.taps + tap) * p.pixels + pixel;
  float sums[CHANNELS] = {};
#pragma unroll
  for (int c = 0; c < CHANNELS; ++c)
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (first + c < p.channels && corners[i] >= 0)
        sums[c] += weights[i] * upcast(x[(long long)c * height * width + corners[i]]);
#pragma unroll
  for (int c = 0; c < CHANNELS; ++c)
    if (first + c < p.channels) store(y[(long long)c * p.taps * p.pixels], sums[c] * scale);
}
