// Scatter with atomics, into a copy of the data in a type of 32 bits or more. No pipeline.
// Tiling: a thread takes one update. Requires: T, INDEX and REDUCTION.
#include "alarm.cuh"
#include "convert.cuh"

enum { ADD, MUL, MAX, MIN };
using Wide = decltype(upcast(T()));

struct Axes {
  int at[8];
};

// Integers wrap round, and NaN wins.
__device__ Wide combine(Wide a, Wide b) {
  if (REDUCTION == ADD) return a + b;
  if (REDUCTION == MUL) return a * b;
  return b != b || (REDUCTION == MAX ? b > a : b < a) ? b : a;
}

template <class Bits>
__device__ void swap_in(Wide* target, Wide x) {
  union Both {
    Bits bits;
    Wide value;
  };
  Bits* word = reinterpret_cast<Bits*>(target);
  for (Both seen{*reinterpret_cast<volatile Bits*>(word)}, next;;) {
    const Bits expected = seen.bits;
    next.value = combine(seen.value, x);
    if (next.bits == expected || (seen.bits = atomicCAS(word, expected, next.bits)) == expected) return;
  }
}

template <class W>
__device__ void reduce(W* target, W x) {
  using Long = unsigned long long;
  if constexpr (sizeof(W) == 4 && REDUCTION == ADD) atomicAdd(target, x);
  else if constexpr (sizeof(W) == 4) swap_in<unsigned>(target, x);
  else if constexpr (REDUCTION == ADD) atomicAdd(reinterpret_cast<Long*>(target), Long(x));
  else swap_in<Long>(target, x);
}

// Add an index's share to `offset`, and return whether it is inside its axis.
__device__ bool step(int& offset, long long index, int size, int stride) {
  if (index < -size || index >= size) return false;
  offset += int(index < 0 ? index + size : index) * stride;
  return true;
}

template <class From, class To, class Convert>
__device__ void each_of(const From* x, To* y, int size, Convert convert) {
  const long long first = (blockIdx.x * 256ll + threadIdx.x) * 4;
  if (first + 4 <= size && sizeof(From) <= 4 && sizeof(To) <= 4) {
    const auto given = *reinterpret_cast<const Pack<From, 4>*>(x + first);
    Pack<To, 4> made;
    for (int i = 0; i < 4; ++i) convert(made.at[i], given.at[i]);
    *reinterpret_cast<Pack<To, 4>*>(y + first) = made;
  } else {
    for (long long i = first; i < min(first + 4, (long long)size); ++i) convert(y[i], x[i]);
  }
}

KERNEL(256) begin(const T* x, Wide* y, int size) {
  each_of(x, y, size, [](Wide& made, T given) { made = upcast(given); });
}

KERNEL(256) finish(const Wide* x, T* y, int size) {
  each_of(x, y, size, [](T& made, Wide given) { store(made, given); });
}

KERNEL(256)
elements(const INDEX* indices, const T* updates, Wide* y, int count, Alarm alarm, Axes strides, Axes shape, int rank,
         int axis, int length) {
  const unsigned number = blockIdx.x * 256 + threadIdx.x;
  if (number >= count) return;
  int offset = 0;
  unsigned rest = number;
#pragma unroll
  for (int a = 7; a >= 0; --a) {
    if (a >= rank) continue;
    const unsigned outer = a ? rest / shape.at[a] : 0;
    if (a != axis) offset += (rest - outer * shape.at[a]) * strides.at[a];
    else if (!step(offset, indices[number], length, strides.at[a])) return alarm.raise();
    rest = outer;
  }
  reduce<Wide>(y + offset, upcast(updates[number]));
}

KERNEL(256)
slices(const INDEX* indices, const T* updates, Wide* y, int count, Alarm alarm, Axes strides, Axes shape, int depth,
       int width) {
  const unsigned number = blockIdx.x * 256 + threadIdx.x;
  if (number >= count) return;
  const INDEX* own = indices + (long long)(number / width) * depth;
  int offset = number % width;
#pragma unroll
  for (int a = 0; a < 8; ++a)
    if (a < depth && !step(offset, own[a], shape.at[a], strides.at[a])) return alarm.raise();
  reduce<Wide>(y + offset, upcast(updates[number]));
}
