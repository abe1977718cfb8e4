// A layer whose weights stay on the chip. A block, or a cluster, has one direction of 4 or 8 sequences.
//
// A warp has 8 units. Their gates are the rows of two A operands, and the sequences are B's columns, so that
// a lane ends up with all four sums of its CELLS cells, whose state it keeps. Of the weights' chunks of 32
// columns, HELD are in registers and SHARED in shared memory. Any others are read again at each step.
#include "cells.cuh"
#include "exchange.cuh"

constexpr int THREADS = 32 * WARPS, CHUNKS = (HIDDEN + 31) / 32;

struct Memory {
  Buffer buffers[2];
  Pack<T, 4> inputs[STAGES][CELLS][THREADS];
  uint4 weights[SHARED ? SHARED : 1][2][2][SHARED ? THREADS : 1];
};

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

  Cells<CELLS> cells(layer, sequence, direction, unit, alarm);
  exchange.publish(cells.h);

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
      if (cells.is_real[n] && step < layer.steps)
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
      for (int n = 0; n < CELLS; ++n) reset[n] = cells.reset(n, time, sums.sum(1, n));
      exchange.publish(reset);
    }
    multiply(sums, CELL == GRU_RESET_FIRST, 1);

#pragma unroll
    for (int n = 0; n < CELLS; ++n)
      cells.step(n, time, {sums.sum(0, n), sums.sum(1, n), sums.sum(2, n), sums.sum(3, n)});
    exchange.publish(cells.h);
    cells.store_step(y, y_next, time);
  }

  cells.store_last(layer);
  exchange.wait();  // A block must not leave while others write to it.
}
