// Col2Im as a gather, so that it needs no atomics. No pipeline.
// Tiling: a thread sums the windows that cover one pixel. Requires: T and RANK.
#include "convert.cuh"
#include "window.cuh"

using Wide = decltype(upcast(T()));

struct Pixel {
  const T* x;
  Axes axes;
  Sizes window, positions, padded;
  int columns;
};

template <int A>
__device__ Wide sum(const Pixel& p, int row, int column) {
  if constexpr (A == RANK) {
    return column < p.columns ? upcast(p.x[(long long)row * p.columns + column]) : 0;
  } else {
    const Axis axis = p.axes.at[A];
    const int at = p.padded.at[A], reach = axis.dilation * (p.window.at[A] - 1);
    const int last = min(at / axis.stride, p.positions.at[A] - 1);
    Wide total = 0;
    for (int place = at <= reach ? 0 : (at - reach - 1) / axis.stride + 1; place <= last; ++place) {
      int tap = at - place * axis.stride;
      if (axis.dilation > 1) {
        if (tap % axis.dilation) continue;
        tap /= axis.dilation;
      }
      total += sum<A + 1>(p, row * p.window.at[A] + tap, column * p.positions.at[A] + place);
    }
    return total;
  }
}

KERNEL(256) col2im(const T* x, const long long* window, T* y, int size, int columns, Axes axes) {
  const unsigned number = blockIdx.x * 256 + threadIdx.x;
  if (number >= size) return;
  Pixel p{x, axes, {}, {}, {}, columns};
  unsigned plane = number;
#pragma unroll
  for (int a = RANK - 1; a >= 0; --a) {
    const Axis axis = axes.at[a];
    p.window.at[a] = window[a];
    const int room = axis.size + axis.before + axis.after - axis.dilation * (p.window.at[a] - 1) - 1;
    p.positions.at[a] = room / axis.stride + 1;
    p.padded.at[a] = plane % axis.size + axis.before;
    plane /= axis.size;
  }
  store(y[number], sum<0>(p, plane, 0));
}
