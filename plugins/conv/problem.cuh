// What the convolution kernels are told, and what each does to a sum.
#pragma once
#include "activation.cuh"
#include "window.cuh"

enum { NO_RESIDUAL, BEFORE, AFTER };

struct Problem {
  const void* x;
  const T *weights, *bias, *residual;
  T* out;
  int batch, channels, filters, groups;
  Axis y_axis, x_axis;
  int activation, residual_goes;
  float alpha;
  int has_constant_weights;

  __device__ int pixels() const { return batch * y_axis.out * x_axis.out; }
  // After this a kernel may read the filters and the bias. It must still call `pdl_wait` for the rest.
  __device__ void await_weights() const {
    if (!has_constant_weights) pdl_wait();
  }
};

// Every program has the commonest activations, so that a network's layers share programs. RARE may name one more.
template <int N>
__device__ __forceinline__ void activate(float (&v)[N], const Problem& p) {
  if (p.activation == IDENTITY) return;
  if (RARE != IDENTITY) activate(v, RARE, p.alpha);
  else if (p.activation == RELU) activate(v, RELU);
  else if (p.activation == HARD_SWISH) activate(v, HARD_SWISH);
  else activate(v, SILU);
}

// From sums with their bias to results. The choice is made once for all N.
template <int N>
__device__ void finish(float (&v)[N], const float (&residual)[N], const Problem& p) {
  if (p.residual_goes == BEFORE)
    for (int i = 0; i < N; ++i) v[i] += residual[i];
  activate(v, p);
  if (p.residual_goes == AFTER)
    for (int i = 0; i < N; ++i) v[i] += residual[i];
}

// Finishes and stores the sums of N neighbouring filters at one pixel, or of those that come before `end`.
// `bias` is the first one's.
template <int N>
__device__ void emit(float (&v)[N], const Problem& p, long long pixel, int filter, int end, const T* bias) {
  const long long at = pixel * p.filters + filter;
  float residual[N] = {};
  if (filter >= end) return;
  if ((p.filters | filter | end) % N == 0) {
    Pack<T, N> pack = *reinterpret_cast<const Pack<T, N>*>(bias);
    for (int i = 0; i < N; ++i) v[i] += upcast(pack.at[i]);
    if (p.residual_goes) {
      pack = *reinterpret_cast<const Pack<T, N>*>(p.residual + at);
      for (int i = 0; i < N; ++i) residual[i] = upcast(pack.at[i]);
    }
    finish(v, residual, p);
    for (int i = 0; i < N; ++i) store(pack.at[i], v[i]);
    *reinterpret_cast<Pack<T, N>*>(p.out + at) = pack;
    return;
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (filter + i >= end) continue;
    v[i] += upcast(bias[i]);
    if (p.residual_goes) residual[i] = upcast(p.residual[at + i]);
  }
  finish(v, residual, p);
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (filter + i < end) store(p.out[at + i], v[i]);
}

// The row of a filter in shared memory, so placed that a lane's sums are those of eight neighbouring filters.
__device__ inline int row_of(int filter) {
  return filter / 32 * 32 + filter % 8 / 2 * 8 + filter % 32 / 8 * 2 + filter % 2;
}
