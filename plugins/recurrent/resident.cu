// A layer whose weights stay on the chip. A block, or a cluster, has one direction of 4 or 8 sequences.
//
// A warp has 8 units. Their gates are the rows of two A operands, and the sequences are B's columns, so that
// a lane ends up with all four sums of its CELLS cells, whose state it keeps. Of the weights' chunks of 32
// columns, HELD are in registers and SHARED in shared memory. Any others are read again at each step.
#include "exchange.cuh"
#include "layer.cuh"

constexpr int THREADS = 32 * WARPS, CHUNKS = (HIDDEN + 31) / 32;

// The A operands of two gates and one chunk. A lane has 8 neighbouring columns, as it has of B.
struct Operands {
  uint4 first, second;
};

struct Memory {
  Buffer buffers[2];
  Pack<T, 4> inputs[STAGES][CELLS][THREADS];
  uint4 weights[SHARED ? SHARED : 1][2][2][SHARED ? THREADS : 1];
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

// Even and odd chunks are summed apart, which also shortens the chains of dependent products.
struct Accumulators {
  float of[2][2][4];

  __device__ float& at(int parity, int gate, int column) { return of[gate / 2][parity][gate % 2 * 2 + column]; }
  __device__ float sum(int gate, int cell) { return at(0, gate, cell) + at(1, gate, CELLS == 1 ? 1 : cell); }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) recur(const Layer layer, Alarm alarm) {
  extern __shared__ Memory blocks[];
  Memory& memory = *blocks;
  const unsigned warp = blockIdx.x % CLUSTER * WARPS + threadIdx.x / 32;
  const int direction = blockIdx.y, unit = warp * 8 + lane() / 4;
  const int sequence = blockIdx.x / CLUSTER * SEQUENCES + lane() % 4 * CELLS;

  if (!layer.constant_weights) pdl_wait();
  Operands held[HELD][2];
#pragma unroll
  for (int i = 0; i < 2 * HELD; ++i) held[i / 2][i % 2] = fetch_weights(layer, direction, unit, i / 2, i % 2);
#pragma unroll
  for (int i = 0; i < 2 * SHARED; ++i) {
    const Operands a = fetch_weights(layer, direction, unit, HELD + i / 2, i % 2);
    memory.weights[i / 2][i % 2][0][threadIdx.x] = a.first, memory.weights[i / 2][i % 2][1][threadIdx.x] = a.second;
  }
  Exchange exchange(memory.buffers, warp);
  if (layer.constant_weights) pdl_wait();

  // Add the products of tiles `first` to `last` with what was last published.
  const auto multiply = [&](Accumulators& sums, int first, int last) {
    exchange.wait();
    uint4 b;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      if (chunk % CHUNKS_IN_LINE == 0) b = exchange.line(chunk / CHUNKS_IN_LINE);
#pragma unroll
      for (int tile = first; tile <= last; ++tile) {
        const int n = chunk - HELD;
        const Operands a =
            n < 0        ? held[chunk][tile]
            : n < SHARED ? Operands{memory.weights[n][tile][0][threadIdx.x], memory.weights[n][tile][1][threadIdx.x]}
                         : fetch_weights(layer, direction, unit, chunk, tile);
        mma<T>(sums.of[tile][chunk % 2], &a.first.x, &b.x);
        mma<T>(sums.of[tile][chunk % 2], &a.second.x, &b.z);
      }
    }
  };

  // A cell past the last unit or sequence has no steps, and so stays 0.
  bool is_real[CELLS];
  int length[CELLS];
  float h[CELLS], c[CELLS];
#pragma unroll
  for (int n = 0; n < CELLS; ++n) {
    const auto at = layer.state_at(sequence + n, direction, unit);
    is_real[n] = unit < HIDDEN && sequence + n < layer.batch;
    length[n] = is_real[n] ? layer.length(sequence + n, alarm) : 0;
    h[n] = is_real[n] && layer.first_h ? upcast(layer.first_h[at]) : 0;
    c[n] = is_real[n] && layer.first_c ? upcast(layer.first_c[at]) : 0;
  }
  exchange.publish(h);

  const int onward = layer.runs_backwards(direction) ? -1 : 1;
  int time = onward > 0 ? 0 : layer.steps - 1;
  const Pack<T, 4>* x = layer.x + layer.at(layer.in, time, sequence, direction, unit);
  T* y = layer.y + layer.at(layer.out, time, sequence, direction, unit);
  const auto x_step = layer.at(layer.in, onward, 0, 0, 0), x_next = layer.at(layer.in, 0, 1, 0, 0);
  const auto y_step = layer.at(layer.out, onward, 0, 0, 0), y_next = layer.at(layer.out, 0, 1, 0, 0);

  // Each thread copies its own inputs, a few steps ahead.
  const unsigned inputs = kept(shared_address(&memory.inputs[0][0][threadIdx.x]));
  const auto staged = [&](unsigned step, int n) { return inputs + (step % STAGES * CELLS + n) * THREADS * 8u; };
  const auto prefetch_inputs = [&](unsigned step) {
#pragma unroll
    for (int n = 0; n < CELLS; ++n)
      if (is_real[n] && step < layer.steps)
        asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(staged(step, n)), "l"(x + n * x_next) : "memory");
    cp_async_commit();
    x += x_step;
  };
  for (int step = 0; step < STAGES - 1; ++step) prefetch_inputs(step);

#pragma unroll 1
  for (unsigned step = 0; step < layer.steps; ++step, time += onward, y += y_step) {
    prefetch_inputs(step + STAGES - 1);
    cp_async_wait<STAGES - 1>();
    Accumulators sums = {};
#pragma unroll
    for (int n = 0; n < CELLS; ++n) {
      Pack<T, 4> given;  // Unwritten, for a cell that is not real.
      asm volatile("ld.shared.b64 %0, [%1];" : "=l"(reinterpret_cast<long long&>(given)) : "r"(staged(step, n))
                   : "memory");
#pragma unroll
      for (int gate = 0; gate < 4; ++gate) sums.at(0, gate, n) = upcast(given.at[gate]);
    }

    if constexpr (CELL == GRU_RESET_FIRST) {
      multiply(sums, 0, 0);
      float reset[CELLS];
#pragma unroll
      for (int n = 0; n < CELLS; ++n) reset[n] = time < length[n] ? sigmoid(sums.sum(1, n)) * h[n] : 0;
      exchange.publish(reset);
    }
    multiply(sums, CELL == GRU_RESET_FIRST, 1);

#pragma unroll
    for (int n = 0; n < CELLS; ++n) {
      float new_h = h[n], new_c = c[n];
      advance({sums.sum(0, n), sums.sum(1, n), sums.sum(2, n), sums.sum(3, n)}, new_h, new_c);
      h[n] = time < length[n] ? new_h : h[n], c[n] = time < length[n] ? new_c : c[n];
    }
    exchange.publish(h);
#pragma unroll
    for (int n = 0; n < CELLS; ++n)
      if (is_real[n]) store(y[n * y_next], time < length[n] ? h[n] : 0);
  }

#pragma unroll
  for (int n = 0; n < CELLS; ++n) {
    const auto at = layer.state_at(sequence + n, direction, unit);
    if (is_real[n]) store(layer.last_h[at], length[n] ? h[n] : 0);
    if (is_real[n] && CELL == LSTM) store(layer.last_c[at], length[n] ? c[n] : 0);
  }
  exchange.wait();  // A block must not leave while others write to it.
}
