// How the warps of a block, or of a cluster, give each other the state for the next product.
#pragma once
#include "hopper.cuh"

constexpr int SEQUENCES = 4 * CELLS;
// A line is the B operands of 32 units and 8 columns, with 16 bytes for each lane. With 4 sequences, the even
// columns hold 32 units and the odd ones the next 32, which halves the loads.
constexpr int CHUNKS_IN_LINE = 2 / CELLS;
constexpr int LINES = (CLUSTER * WARPS + 4 * CHUNKS_IN_LINE - 1) / (4 * CHUNKS_IN_LINE);

// Two of these take turns. A warp writes one again only once all others have published after reading it.
struct alignas(128) Buffer {
  uint4 lines[LINES][32];
  unsigned long long arrived;
};

// Keeps an address in a register. The assembler would work it out again at each step, on the critical path.
__device__ inline unsigned kept(unsigned address) { return __shfl_sync(WHOLE_WARP, address, lane()); }

__device__ inline unsigned in_block(unsigned address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

class Exchange {
  static constexpr int COPIES = 32 / SEQUENCES;  // So many lanes send the same sequence, each to other blocks.
  static constexpr int WRITES = CLUSTER == 1 ? CELLS : (CLUSTER + COPIES - 1) / COPIES;
  unsigned source, barrier, targets[WRITES], their_barriers[WRITES];  // All in the first buffer.
  unsigned turn = sizeof(Buffer), round = ~0u;

  // The swizzle spreads a warp's stores over the banks.
  __device__ static int place(int column, int quarter) { return column * 4 + (quarter ^ column / 2); }

 public:
  // `warp` counts through the cluster, and has units 8 * warp and the next seven.
  __device__ Exchange(Buffer (&buffers)[2], unsigned warp) {
    source = kept(shared_address(&buffers->lines[0][place(lane() / 4, lane() % 4)]));
    barrier = kept(shared_address(&buffers->arrived));
#pragma unroll
    for (int n = 0; n < WRITES; ++n) {
      const int sequence = CLUSTER == 1 ? lane() % 4 * CELLS + n : lane() / COPIES;
      const int chunk = warp / 4, column = sequence * CHUNKS_IN_LINE + chunk % CHUNKS_IN_LINE;
      const unsigned own = shared_address(&buffers->lines[chunk / CHUNKS_IN_LINE][place(column, warp % 4)]);
      if constexpr (CLUSTER == 1) {
        targets[n] = kept(own + lane() / 4 * sizeof(T));
      } else {
        const int rank = (n * COPIES + lane() % COPIES) % CLUSTER;
        targets[n] = kept(in_block(own, rank)), their_barriers[n] = kept(in_block(barrier, rank));
      }
    }
    for (int i = threadIdx.x; i < 2 * LINES * 32; i += 32 * WARPS) buffers[i % 2].lines[i / 64][i / 2 % 32] = {};
    if constexpr (CLUSTER == 1) {
      __syncthreads();
    } else {
      if (threadIdx.x < 2) mbarrier_init(barrier + threadIdx.x * sizeof(Buffer), 1);
      asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    }
  }

  // A lane gives unit lane / 4, of the CELLS sequences from lane % 4 * CELLS on.
  __device__ void publish(const float (&h)[CELLS]) {
    ++round, turn ^= sizeof(Buffer);
    unsigned two = pair<T>(h[0], h[CELLS - 1]);
    if constexpr (CLUSTER == 1) {
#pragma unroll
      for (int n = 0; n < CELLS; ++n)
        asm volatile("st.shared.b16 [%0], %1;" ::"r"(targets[n] + turn),
                     "h"((unsigned short)(two >> 16 * n)) : "memory");
    } else {
      unsigned eight[4];
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(two));
#pragma unroll
      for (int i = 0; i < 4; ++i) eight[i] = __shfl_sync(WHOLE_WARP, two, i, 4);
#pragma unroll
      for (int n = 0; n < WRITES; ++n)
        if (lane() % COPIES < CLUSTER)
          asm volatile(
              "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                  targets[n] + turn),
              "r"(eight[0]), "r"(eight[1]), "r"(eight[2]), "r"(eight[3]), "r"(their_barriers[n] + turn) : "memory");
      if (threadIdx.x == 0) mbarrier_expect_tx(barrier + turn, CLUSTER * WARPS * SEQUENCES * 16);
    }
  }

  // Until every warp's last `publish` can be read.
  __device__ void wait() const {
    if constexpr (CLUSTER == 1) __syncthreads();
    else mbarrier_wait(barrier + turn, round / 2);
  }

  __device__ uint4 line(int number) const {
    uint4 b;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(b.x), "=r"(b.y), "=r"(b.z),
                                                              "=r"(b.w) : "r"(source + turn + 512 * number) : "memory");
    return b;
  }
};
