// MaxUnpool. Of the elements that have one index the last wins, so each first claims its place. No pipeline.
// Tiling: a thread takes one element. Requires: `owners` starts as zeros; T.
#include "alarm.cuh"

KERNEL(256) claim(const long long* indices, int* owners, int count, int size, Alarm alarm) {
  const unsigned number = blockIdx.x * 256 + threadIdx.x;
  if (number >= count) return;
  const long long index = indices[number];
  if (index < 0 || index >= size) return alarm.raise();
  atomicMax(owners + index, number + 1);
}

KERNEL(256) fill(const T* x, const int* owners, T* y, int size) {
  const unsigned first = (blockIdx.x * 256 + threadIdx.x) * 4;
  const auto of = [&](int owner) { return owner ? x[owner - 1] : T(); };
  if (first + 4 <= size) {
    const int4 own = *reinterpret_cast<const int4*>(owners + first);
    *reinterpret_cast<Pack<T, 4>*>(y + first) = {{of(own.x), of(own.y), of(own.z), of(own.w)}};
  } else {
    for (unsigned i = first; i < size; ++i) y[i] = of(owners[i]);
  }
}
