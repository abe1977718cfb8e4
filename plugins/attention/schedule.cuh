// Which tiles of queries a persistent block takes, round by round.
// With PAIRED, a cluster of two blocks shares out its tiles. If their number is odd, each block takes half of the last
// one's keys: the second starts with that, and sends its sums to the first, which ends with it.
#pragma once
#include "warpgroup.cuh"

struct Schedule {
  int rounds, halved;  // `halved` is the round with half of the keys, or -1.

  __device__ explicit Schedule(const Problem& p) {
    const int items = p.batches * (p.heads / HEADS) * ((p.queries + BLOCK_ROWS - 1) / BLOCK_ROWS);
    if constexpr (PAIRED) {
      const int pairs = gridDim.x / 2, own = (items - blockIdx.x / 2 + pairs - 1) / pairs;
      rounds = (own + 1) / 2, halved = own % 2 == 0 ? -1 : is_second() ? 0 : rounds - 1;
    } else {
      rounds = items / gridDim.x, halved = -1;
      rounds += snaking(rounds) < items;
    }
  }

  __device__ static bool is_second() { return blockIdx.x % 2; }

  // Every other round runs backwards, so that a block with a long causal tile gets a short one next.
  __device__ static int snaking(int round) {
    return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  }

  __device__ Place place(const Problem& p, int round) const {
    if (!PAIRED) return place_of<BLOCK_ROWS, HEADS>(p, snaking(round));
    const int own = round == halved ? 2 * rounds - 2 : 2 * (round - (halved == 0)) + is_second();
    Place at = place_of<BLOCK_ROWS, HEADS>(p, own * (gridDim.x / 2) + blockIdx.x / 2);
    const int middle = (p.keys + 2 * KEYS - 1) / (2 * KEYS) * KEYS;
    if (round == halved) at.first = is_second() ? middle : 0, at.last = is_second() ? p.keys : middle;
    return at;
  }
};

// The place in the first block's shared memory where each thread of the second leaves its state.
struct Handover {
  static constexpr int SUMS = Tile::WIDTH / 2, PITCH = 16 * 128 * GROUPS, BYTES = (SUMS / 4 + 1) * PITCH;
  unsigned slot, barrier;

  __device__ void send(const Softmax& softmax, const Output& sums) const {
    const float state[] = {softmax.peak[0], softmax.peak[1], softmax.sum[0], softmax.sum[1]};
    send_sums<4>(state, slot, PITCH, barrier, 0), send_sums<SUMS>(sums, slot + PITCH, PITCH, barrier, 0);
  }

  __device__ void receive(Softmax& softmax, Output& sums, const Problem& p) const {
    mbarrier_wait(barrier, 0);
    const auto read = [&](float (&four)[4], int n) {
      asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(four[0]), "=f"(four[1]), "=f"(four[2]),
                                                                "=f"(four[3]) : "r"(slot + n * PITCH) : "memory");
    };
    float theirs[4], weight[2];
    read(theirs, 0);
    for (int r = 0; r < 2; ++r) {
      const float top = fmaxf(softmax.peak[r], theirs[r]), factor = p.scale * LOG2_E;
      const float base = top == -infinity() ? 0 : top;
      softmax.fade[r] = power_of_two((softmax.peak[r] - base) * factor);
      weight[r] = power_of_two((theirs[r] - base) * factor);
      softmax.sum[r] = softmax.sum[r] * softmax.fade[r] + theirs[2 + r] * weight[r];
    }
    softmax.rescale(sums);
#pragma unroll
    for (int i = 0; i < SUMS; ++i) {
      if (i % 4 == 0) read(theirs, 1 + i / 4);
      sums[i] += theirs[i % 4] * weight[i / 2 % 2];
    }
  }
};
