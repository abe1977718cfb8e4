// A layer of any size and type, with no tensor cores. A block has one direction of one sequence, and
// reads the weights again at each step. Eight lanes share a unit.
#include "layer.cuh"

constexpr int WIDTH = 16 / sizeof(T);

// Add the products of some of a unit's rows with `h` to their sums. The whole warp calls it.
template <int FIRST, int END>
__device__ void multiply(float (&sum)[4], const Layer& layer, int direction, int unit, const float* h) {
  float part[4] = {};
#pragma unroll 2
  for (int k = threadIdx.x % 8 * WIDTH; k < PITCH; k += 8 * WIDTH) {
#pragma unroll
    for (int gate = FIRST; gate < END; ++gate) {
      const auto weights = *reinterpret_cast<const Pack<T, WIDTH>*>(layer.row(direction, gate, unit) + k);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) part[gate] = fmaf(upcast(weights.at[i]), h[k + i], part[gate]);
    }
  }
#pragma unroll
  for (int gate = FIRST; gate < END; ++gate) {
    for (int apart = 1; apart < 8; apart *= 2) part[gate] += __shfl_xor_sync(WHOLE_WARP, part[gate], apart);
    sum[gate] += part[gate];
  }
}

// Call `work` with each unit, its inputs, and whether this thread stores its results.
template <class Work>
__device__ void each_unit(const Pack<T, 4>* inputs, Work work) {
  for (int first = threadIdx.x / 32 * 4; first < HIDDEN; first += 128) {
    const int unit = min(first + lane() / 8, HIDDEN - 1);
    const auto x = inputs[unit];
    float sum[4] = {upcast(x.at[0]), upcast(x.at[1]), upcast(x.at[2]), upcast(x.at[3])};
    work(unit, sum, lane() == (unit - first) * 8);
  }
  __syncthreads();
}

KERNEL(1024) recur(const Layer layer, Alarm alarm) {
  extern __shared__ float4 memory[];
  float *h = &memory->x, *next = h + PITCH, *other = next + PITCH;  // The last is c, or a GRU's reset h.
  const int sequence = blockIdx.x, direction = blockIdx.y;
  pdl_wait();
  const int length = layer.length(sequence, alarm);
  for (int unit = threadIdx.x; unit < PITCH; unit += 1024) {
    const auto at = layer.state_at(sequence, direction, unit);
    h[unit] = unit < HIDDEN && layer.first_h ? upcast(layer.first_h[at]) : 0;
    other[unit] = unit < HIDDEN && layer.first_c ? upcast(layer.first_c[at]) : 0;
    next[unit] = 0;
  }
  __syncthreads();

  for (int step = 0; step < layer.steps; ++step) {
    const int time = layer.runs_backwards(direction) ? layer.steps - 1 - step : step;
    T* y = layer.y + layer.at(layer.out, time, sequence, direction, 0);
    if (time >= length) {
      for (int unit = threadIdx.x; unit < HIDDEN; unit += 1024) store(y[unit], 0);
      continue;
    }
    const auto* x = layer.x + layer.at(layer.in, time, sequence, direction, 0);
    if constexpr (CELL == GRU_RESET_FIRST)
      each_unit(x, [&](int unit, float (&sum)[4], bool stores) {
        multiply<1, 2>(sum, layer, direction, unit, h);
        if (stores) other[unit] = sigmoid(sum[1]) * h[unit];
      });
    each_unit(x, [&](int unit, float (&sum)[4], bool stores) {
      multiply<0, CELL == GRU_RESET_FIRST ? 1 : GATES>(sum, layer, direction, unit, h);
      if constexpr (CELL == GRU_RESET_FIRST) multiply<2, 3>(sum, layer, direction, unit, other);
      if (!stores) return;
      float state = h[unit];
      advance(sum, state, other[unit]);
      store(y[unit], next[unit] = state);
    });
    float* old = h;
    h = next, next = old;
  }

  for (int unit = threadIdx.x; unit < HIDDEN; unit += 1024) {
    const auto at = layer.state_at(sequence, direction, unit);
    store(layer.last_h[at], length ? h[unit] : 0);
    if constexpr (CELL == LSTM) store(layer.last_c[at], length ? other[unit] : 0);
  }
}
