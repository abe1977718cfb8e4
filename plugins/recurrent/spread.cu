// A layer whose weights are spread over the whole GPU, as no cluster has room for them.
// Tiling: a block has OCTETS times 8 units of one direction, and takes TILES times 8 sequences through all their steps
//   at a time. Its warps share out the weights' columns in chunks of 32. Of a warp's chunks of each octet, HELD are in
//   registers and the rest in shared memory. A warp then adds up the parts of one octet and tile, and keeps its cells.
// Exchange: each state is written once, to a place of its own in `states`, which starts as zeros. It is stored with
//   every bit flipped, so a reader knows from a word itself that it has arrived, and no barrier spans the blocks.
// Requires: sm_80, a 16-bit T, and a cooperative launch.
#include "ampere.cuh"
#include "cells.cuh"

constexpr int THREADS = 32 * WARPS, CHUNKS = (HIDDEN + 32 * WARPS - 1) / (32 * WARPS), ALL_OCTETS = PITCH / 8;
constexpr int SHARED = CHUNKS * OCTETS - HELD;

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < count; ++i)

struct Memory {
  float4 parts[2][WARPS][OCTETS * TILES][2][32];  // The two take turns, so one barrier in a round is enough.
  uint4 weights[SHARED ? SHARED : 1][2][2][SHARED ? THREADS : 1];
};

// `states` is [rounds, directions, ALL_OCTETS, batch], with 8 units in each element.
struct Exchange {
  uint4* round;
  long long pitch;
  int batch, first;  // The block's first sequence.

  // A lane gives unit lane / 4 of the octet, for sequences 2 * (lane % 4) and the next of the tile.
  __device__ void publish(int octet, int tile, const float (&h)[2]) const {
    unsigned two = pair<T>(h[0], h[1]);
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(two));
    const int sequence = first + 8 * tile + lane() / 4;
    const unsigned word = max(~two, 1u);  // It only turns one NaN into another.
    if (octet < ALL_OCTETS && sequence < batch)
      asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(&round[octet * batch + sequence].x + lane() % 4),
                   "r"(word) : "memory");
  }

  // Waits for a warp's B operands, and goes on to the next round.
  __device__ __forceinline__ void receive(uint4 (&b)[TILES][CHUNKS], int warp) {
    const auto is_missing = [](uint4 words) { return !min(min(words.x, words.y), min(words.z, words.w)); };
    const int sequence = first + lane() / 4, octet = warp * 4 + lane() % 4;
    EACH(tile, TILES) EACH(chunk, CHUNKS) {
      const unsigned start = sequence + 8 * tile < batch && octet + 4 * WARPS * chunk < ALL_OCTETS ? 0 : ~0u;
      b[tile][chunk] = {start, start, start, start};
    }
    for (bool is_waiting = true; is_waiting;) {
      EACH(tile, TILES) EACH(chunk, CHUNKS) {
        uint4& words = b[tile][chunk];
        asm volatile(
            "{ .reg .pred missing; setp.ne.u32 missing, %5, 0;"
            "@missing ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
            : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
            : "l"(round + (octet + 4 * WARPS * chunk) * batch + sequence + 8 * tile), "r"(int(is_missing(words)))
            : "memory");
      }
      is_waiting = false;
      EACH(tile, TILES) EACH(chunk, CHUNKS) is_waiting |= is_missing(b[tile][chunk]);
      is_waiting = __any_sync(WHOLE_WARP, is_waiting);
    }
    EACH(tile, TILES) EACH(chunk, CHUNKS) {
      uint4& words = b[tile][chunk];
      words = {~words.x, ~words.y, ~words.z, ~words.w};
    }
    round += pitch;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) recur(const Layer layer, Alarm alarm, uint4* states) {
  extern __shared__ Memory blocks[];
  Memory& memory = *blocks;
  const int warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0), direction = blockIdx.y;
  const bool has_cells = warp < OCTETS * TILES;
  const int own_octet = blockIdx.x * OCTETS + warp % OCTETS, own_tile = warp / OCTETS;

  Operands held[HELD][2];
  EACH(n, CHUNKS * OCTETS) EACH(half, 2) {
    const int unit = (blockIdx.x * OCTETS + n % OCTETS) * 8 + lane() / 4;
    const Operands a = fetch_weights(layer, direction, unit, n / OCTETS * WARPS + warp, half);
    if (n < HELD) held[n][half] = a;
    if (n >= HELD) memory.weights[n - HELD][half][0][threadIdx.x] = a.first;
    if (n >= HELD) memory.weights[n - HELD][half][1][threadIdx.x] = a.second;
  }

  // Add the products of halves `first` to `last` of the gates with what was last published, to a lane's cells' sums.
  int turn = 0;
  const auto multiply = [&](Exchange& exchange, float (&sums)[2][4], int first, int last) {
    uint4 b[TILES][CHUNKS];
    exchange.receive(b, warp);
    float parts[TILES][OCTETS][2][4] = {};
    EACH(n, CHUNKS * OCTETS) EACH(half, 2) {
      if (half < first || half > last) continue;
      const Operands a = n < HELD ? held[n][half]
                                  : Operands{memory.weights[n - HELD][half][0][threadIdx.x],
                                             memory.weights[n - HELD][half][1][threadIdx.x]};
      EACH(tile, TILES) mma<T>(parts[tile][n % OCTETS][half], &a.first.x, &b[tile][n / OCTETS].x);
      EACH(tile, TILES) mma<T>(parts[tile][n % OCTETS][half], &a.second.x, &b[tile][n / OCTETS].z);
    }
    EACH(n, OCTETS * TILES) EACH(half, 2) {
      const float* d = parts[n / OCTETS][n % OCTETS][half];
      if (half >= first && half <= last) memory.parts[turn][warp][n][half][lane()] = {d[0], d[1], d[2], d[3]};
    }
    __syncthreads();
    if (has_cells) EACH(sender, WARPS) EACH(half, 2) {
        if (half < first || half > last) continue;
        const float4 d = memory.parts[turn][sender][warp][half][lane()];
        sums[0][2 * half] += d.x, sums[1][2 * half] += d.y, sums[0][2 * half + 1] += d.z, sums[1][2 * half + 1] += d.w;
      }
    turn ^= 1;
  };

  const int onward = layer.runs_backwards(direction) ? -1 : 1, unit = has_cells ? own_octet * 8 + lane() / 4 : HIDDEN;
  const long long of_direction = 1ll * ALL_OCTETS * layer.batch;
#pragma unroll 1
  for (int first = 0; first < layer.batch; first += 8 * TILES) {
    Exchange exchange{states + direction * of_direction, layer.directions * of_direction, layer.batch, first};
    Cells<2> cells(layer, first + 8 * own_tile + lane() % 4 * 2, direction, unit, alarm);
    if (has_cells) exchange.publish(own_octet, own_tile, cells.h);
#pragma unroll 1
    for (int step = 0, time = onward > 0 ? 0 : layer.steps - 1; step < layer.steps; ++step, time += onward) {
      Pack<T, 4> given[2] = {};
      EACH(n, 2)
      if (cells.is_real[n]) given[n] = layer.x[layer.at(layer.in, time, cells.sequence + n, direction, unit)];
      float sums[2][4] = {};
      if constexpr (CELL == GRU_RESET_FIRST) {
        multiply(exchange, sums, 0, 0);
        float reset[2];
        EACH(n, 2) reset[n] = cells.reset(n, time, sums[n][1] + upcast(given[n].at[1]));
        if (has_cells) exchange.publish(own_octet, own_tile, reset);
      }
      multiply(exchange, sums, CELL == GRU_RESET_FIRST, 1);
      if (!has_cells) continue;
      EACH(n, 2) {
        EACH(gate, 4) sums[n][gate] += upcast(given[n].at[gate]);
        cells.step(n, time, sums[n]);
      }
      exchange.publish(own_octet, own_tile, cells.h);
      T* y = layer.y + layer.at(layer.out, time, cells.sequence, direction, unit);
      cells.store_step(y, layer.at(layer.out, 0, 1, 0, 0), time);
    }
    cells.store_last(layer);
  }
}
