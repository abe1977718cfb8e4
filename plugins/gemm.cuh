// The main loop of every product on Hopper: a ring of stages, which TMA fills and wgmma empties.
#pragma once
#include "hopper.cuh"

// It orders only the making of mbarriers. One that released all of memory would cost half a microsecond.
__device__ inline void cluster_arrive() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// True in one thread of a warp. Unlike a test of the lane, it lets TMA's operands stay in uniform registers.
__device__ inline bool elect_one() {
  unsigned is_it;
  asm volatile("{ .reg .pred it; elect.sync _|it, 0xffffffff; selp.u32 %0, 1, 0, it; }" : "=r"(is_it));
  return is_it;
}

// The same place in the shared memory of another block of the cluster.
__device__ inline unsigned in_block(unsigned address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

__device__ inline void tma_load(unsigned target, const TensorMap& map, unsigned barrier, int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];" ::"r"(
          target),
      "l"(&map), "r"(barrier), "r"(x), "r"(y) : "memory");
}
// For weights, which L2 then gives up before any activation. With `is_shared`, into both blocks of a pair.
__device__ inline void tma_load_once(unsigned target, const TensorMap& map, unsigned barrier, int x, int y,
                                     bool is_shared) {
  unsigned long long policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
#define LOAD(how, operands) asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes" how \
    ".L2::cache_hint [%0], [%1, {%3, %4}], [%2], " operands ";" ::"r"(target), "l"(&map), "r"(barrier), "r"(x), "r"(y), \
    "h"((unsigned short)3), "l"(policy) : "memory")
  if (is_shared) LOAD(".multicast::cluster", "%5, %6");
  else LOAD("", "%6");
#undef LOAD
}
__device__ inline void tma_load_im2col(unsigned target, const TensorMap& map, unsigned barrier, int channel, int3 at,
                                       int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(target),
      "l"(&map), "r"(barrier), "r"(channel), "r"(at.x), "r"(at.y), "r"(at.z), "h"((unsigned short)x),
      "h"((unsigned short)y) : "memory");
}
// Into L2.
__device__ inline void tma_prefetch(const TensorMap& map, int x, int y) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(x), "r"(y));
}

// Each thread has its own place in the ring, and starts at the first stage.
template <int STAGE_BYTES>
struct Ring {
  static constexpr int MOST_STAGES = 12;
  unsigned tiles, barriers;
  int stages, sharers, stage = 0, round = 0;

  // The whole block makes it. `warps` of each block read a stage, and `sharers` blocks multicast to one another.
  __device__ Ring(int stages, int warps, int sharers = 1) : tiles(shared_tiles()), stages(stages), sharers(sharers) {
    __shared__ unsigned long long memory[2 * MOST_STAGES];
    barriers = shared_address(memory);
    if (threadIdx.x < stages)
      mbarrier_init(full() + 8 * threadIdx.x, 1), mbarrier_init(empty() + 8 * threadIdx.x, warps * sharers);
    fence_async_proxy();
    __syncthreads();
    if (sharers > 1) cluster_arrive(), cluster_wait();
  }

  __device__ unsigned tile() const { return tiles + stage * STAGE_BYTES; }
  __device__ unsigned full() const { return barriers + 8 * stage; }
  __device__ unsigned empty() const { return full() + 8 * MOST_STAGES; }
  __device__ void next() {
    if (++stage == stages) stage = 0, ++round;
  }
  __device__ void skip(int steps) { round += (stage + steps) / stages, stage = (stage + steps) % stages; }

  // For the producer, which then loads the whole of tile(), to complete on full().
  __device__ void acquire() {
    if (round) mbarrier_wait(empty(), round - 1);
    mbarrier_expect_tx(full(), STAGE_BYTES);
  }

  // For the producer, last. It keeps the block alive for as long as its sharers may signal to it.
  __device__ void drain() {
    for (int n = 0; sharers > 1 && n < stages; ++n, next())
      if (round) mbarrier_wait(empty(), round - 1);
  }

  // For a warpgroup. `multiply(tile)` issues a stage's wgmmas, and `issued()` follows the last of them.
  template <class Sums, class Multiply, class Issued>
  __device__ __forceinline__ void consume(int steps, Sums& sums, Multiply multiply, Issued issued) {
    unsigned before = 0;
    __builtin_assume(steps > 0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, next()) {
      mbarrier_wait(full(), round);
      pin(sums), wgmma_fence();
      multiply(tile());
      wgmma_commit();
      wgmma_wait<1>();
      if (step) release(before);
      before = empty();
    }
    issued();
    wgmma_wait<0>(), pin(sums);
    release(before);
  }

  __device__ void release(unsigned barrier) const {
    if (lane() >= sharers) return;
    if (sharers == 1) mbarrier_arrive(barrier);
    else asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, lane())) : "memory");
  }
};

// Split-K within a cluster: a thread sends N sums to block `rank`, where they count on `barrier`. Their slots of 16
// bytes are `pitch` apart.
template <int N>
__device__ void send_sums(const float* sums, unsigned slot, int pitch, unsigned barrier, int rank) {
  slot = in_block(slot, rank), barrier = in_block(barrier, rank);
#pragma unroll
  for (int i = 0; i < N; i += 4)
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                     slot + i / 4 * pitch),
                 "f"(sums[i]), "f"(sums[i + 1]), "f"(sums[i + 2]), "f"(sums[i + 3]), "r"(barrier) : "memory");
}
// Adds those that have arrived.
template <int N>
__device__ void add_sums(float* sums, unsigned slot, int pitch) {
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    float4 v;
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(v.x), "=f"(v.y), "=f"(v.z),
                                                              "=f"(v.w) : "r"(slot + i / 4 * pitch));
    sums[i] += v.x, sums[i + 1] += v.y, sums[i + 2] += v.z, sums[i + 3] += v.w;
  }
}
