// MaxPool that also says where each largest element is. No pipeline.
// Tiling: a thread takes one window. Requires: T, RANK and COLUMN_MAJOR.
#include "convert.cuh"
#include "window.cuh"

struct Best {
  decltype(upcast(T())) value;
  int offset;
};

template <int A>
__device__ void search(const T* x, const Axes& axes, const Sizes& window, const Sizes& start, int offset, Best& best) {
  if constexpr (A == RANK) {
    const auto value = upcast(x[offset]);
    if (best.offset < 0 || value > best.value || (best.value != best.value && value == value)) best = {value, offset};
  } else {
    const Axis axis = axes.at[A];
    for (int tap = 0, at = start.at[A]; tap < window.at[A]; ++tap, at += axis.dilation)
      if (at >= 0 && at < axis.size) search<A + 1>(x, axes, window, start, offset * axis.size + at, best);
  }
}

KERNEL(256) pool(const T* x, T* y, long long* indices, int size, int area, Axes axes, Sizes window, Sizes positions) {
  const unsigned number = blockIdx.x * 256 + threadIdx.x;
  if (number >= size) return;
  Sizes start;
  unsigned plane = number;
#pragma unroll
  for (int a = RANK - 1; a >= 0; --a) {
    start.at[a] = int(plane % positions.at[a]) * axes.at[a].stride - axes.at[a].before;
    plane /= positions.at[a];
  }
  const long long first = (long long)plane * area;
  Best best{0, -1};
  search<0>(x + first, axes, window, start, 0, best);
  int offset = best.offset;
  if (COLUMN_MAJOR && offset > 0) {
    int rest = offset;
    offset = 0;
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a)
      offset = offset * axes.at[a].size + rest % axes.at[a].size, rest /= axes.at[a].size;
  }
  store(y[number], best.value);
  indices[number] = offset < 0 ? -1 : first + offset;
}
