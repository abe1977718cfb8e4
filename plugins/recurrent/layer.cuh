// What all the kernels share: the arguments, and a cell's arithmetic.
#pragma once
#include "alarm.cuh"

enum { LSTM, GRU_RESET_FIRST, GRU_LINEAR_FIRST };
constexpr int GATES = CELL == LSTM ? 4 : 3;
constexpr int PITCH = (HIDDEN + 7) / 8 * 8;  // Of the weights' rows.

// How many rows lie between two steps, and between two sequences.
struct Strides {
  int step, sequence;
};

struct Layer {
  const Pack<T, 4>* x;
  const T* weights;
  const int* lengths;
  const T *first_h, *first_c;
  T *y, *last_h, *last_c;
  Strides in, out;
  int steps, batch, directions, reverse, constant_weights;

  __device__ bool runs_backwards(int direction) const { return reverse || direction; }
  __device__ const T* row(int direction, int gate, int unit) const {
    return weights + ((direction * GATES + gate) * HIDDEN + unit) * size_t(PITCH);
  }
  __device__ long long at(Strides strides, int time, int sequence, int direction, int unit) const {
    return ((1ll * time * strides.step + 1ll * sequence * strides.sequence) * directions + direction) * HIDDEN + unit;
  }
  __device__ long long state_at(int sequence, int direction, int unit) const {
    return (1ll * direction * batch + sequence) * HIDDEN + unit;
  }
  __device__ int length(int sequence, Alarm alarm) const {
    const int given = lengths ? lengths[sequence] : steps;
    if (given < 0 || given > steps) alarm.raise();
    return given;
  }
};

__device__ inline float squash(float x) {
  if constexpr (sizeof(T) == 4) return tanhf(x);
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ inline float sigmoid(float x) { return fmaf(squash(0.5f * x), 0.5f, 0.5f); }

// One step of one unit, from its four sums.
__device__ inline void advance(const float (&sum)[4], float& h, float& c) {
  if constexpr (CELL == LSTM) {
    c = fmaf(sigmoid(sum[2]), c, sigmoid(sum[0]) * squash(sum[3]));
    h = sigmoid(sum[1]) * squash(c);
  } else {
    const float fresh = squash(fmaf(CELL == GRU_LINEAR_FIRST ? sigmoid(sum[1]) : 1, sum[2], sum[3]));
    h = fmaf(sigmoid(sum[0]), h - fresh, fresh);
  }
}
