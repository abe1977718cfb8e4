// What the kernels with tensor cores share: the weights as A operands, and the cells whose state a lane keeps.
#pragma once
#include "layer.cuh"

// Of two gates, 8 units and one chunk of 32 columns. A lane has 8 neighbouring columns, as it has of B.
struct Operands {
  uint4 first, second;
};

__device__ inline Operands fetch_weights(const Layer& layer, int direction, int unit, int chunk, int tile) {
  const int column = chunk * 32 + lane() % 4 * 8;
  uint4 rows[2] = {};
#pragma unroll
  for (int n = 0; n < 2; ++n)
    if (2 * tile + n < GATES && unit < HIDDEN && (chunk < PITCH / 32 || column < PITCH))
      asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(rows[n].x), "=r"(rows[n].y), "=r"(rows[n].z), "=r"(rows[n].w)
                   : "l"(layer.row(direction, 2 * tile + n, unit) + column));
  return {{rows[0].x, rows[1].x, rows[0].y, rows[1].y}, {rows[0].z, rows[1].z, rows[0].w, rows[1].w}};
}

// One unit of N neighbouring sequences. A cell past the last unit or sequence has no steps, and so stays 0.
template <int N>
struct Cells {
  int sequence, direction, unit, length[N];
  bool is_real[N];
  float h[N], c[N];

  __device__ Cells(const Layer& layer, int sequence, int direction, int unit, Alarm alarm)
      : sequence(sequence), direction(direction), unit(unit) {
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const auto at = layer.state_at(sequence + n, direction, unit);
      is_real[n] = unit < HIDDEN && sequence + n < layer.batch;
      length[n] = is_real[n] ? layer.length(sequence + n, alarm) : 0;
      h[n] = is_real[n] && layer.first_h ? upcast(layer.first_h[at]) : 0;
      c[n] = is_real[n] && layer.first_c ? upcast(layer.first_c[at]) : 0;
    }
  }

  // What a GRU that resets first multiplies, from its reset gate's sum.
  __device__ float reset(int n, int time, float sum) const { return time < length[n] ? sigmoid(sum) * h[n] : 0; }

  __device__ void step(int n, int time, const float (&sum)[4]) {
    float new_h = h[n], new_c = c[n];
    advance(sum, new_h, new_c);
    h[n] = time < length[n] ? new_h : h[n], c[n] = time < length[n] ? new_c : c[n];
  }

  __device__ void store_step(T* y, long long to_next, int time) const {
#pragma unroll
    for (int n = 0; n < N; ++n)
      if (is_real[n]) store(y[n * to_next], time < length[n] ? h[n] : 0);
  }

  __device__ void store_last(const Layer& layer) const {
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const auto at = layer.state_at(sequence + n, direction, unit);
      if (is_real[n]) store(layer.last_h[at], length[n] ? h[n] : 0);
      if (is_real[n] && CELL == LSTM) store(layer.last_c[at], length[n] ? c[n] : 0);
    }
  }
};
