// wgmma, TMA and mbarriers, for sm_90a.
#pragma once
#include "ampere.cuh"

struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};
#define MAP const __grid_constant__ TensorMap

// Dynamic shared memory. Swizzled tiles start at multiples of 1,024, so launchers add that much.
__device__ inline unsigned shared_tiles() {
  extern __shared__ char memory[];
  return (shared_address(memory) + 1023) & ~1023u;
}

// Where TMA puts a byte of a tile whose rows have ROW bytes: 32, 64 or 128.
template <int ROW>
__device__ unsigned swizzled(unsigned offset) {
  return offset ^ (offset >> 3 & (ROW - 16));
}

__device__ inline void mbarrier_init(unsigned barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}
__device__ inline void mbarrier_arrive(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
__device__ inline void mbarrier_expect_tx(unsigned barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
// Until the barrier has completed `phase`, counted from 0.
__device__ inline void mbarrier_wait(unsigned barrier, int phase) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "@!done bra again; }" ::"r"(barrier),
      "r"(phase & 1) : "memory");
}
__device__ inline void barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
__device__ inline void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
// Lets TMA and the tensor cores see this thread's stores to shared memory.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }
__device__ inline void tma_load(unsigned target, const TensorMap& map, unsigned barrier, int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2];" ::
          "r"(target),
      "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
}
__device__ inline void tma_store(unsigned source, const TensorMap& map, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::"r"(source),
               "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
}
// Until the stored tiles have been read out of shared memory.
__device__ inline void tma_store_wait() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}
__device__ inline void stmatrix(unsigned row, unsigned a, unsigned b, unsigned c, unsigned d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(a), "r"(b), "r"(c),
               "r"(d) : "memory");
}

// A swizzled tile as an operand. `leading` is the distance to its next ROW bytes of columns,
// which only a transposed operand needs. Adding n / 16 to the result moves it by n bytes.
template <int ROW>
__device__ unsigned long long wgmma_descriptor(unsigned address, int leading = 16) {
  constexpr unsigned long long MODE = ROW == 128 ? 1 : ROW == 64 ? 2 : 3, STRIDE = 8 * ROW / 16;
  return MODE << 62 | STRIDE << 32 | unsigned(leading / 16 << 16 | (address & 0x3ffff) / 16);
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of these registers across the waits around them.
template <int N>
__device__ void pin(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory");
}
template <int N>
__device__ void pin(int (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(d[i])::"memory");
}
template <class T, int M, int N>
__device__ void pin(T (&d)[M][N]) {
#pragma unroll
  for (int i = 0; i < M; ++i) pin(d[i]);
}

#define D4(i) SUM(d[i]), SUM(d[i + 1]), SUM(d[i + 2]), SUM(d[i + 3])
#define D16(i) D4(i), D4(i + 4), D4(i + 8), D4(i + 12)
#define SUM(x) "+f"(x)  // For integer sums, define it again.
#define SUMS32 D16(0)
#define SUMS64 SUMS32, D16(16)
#define SUMS96 SUMS64, D16(32)
#define SUMS128 SUMS96, D16(48)
#define SUMS160 SUMS128, D16(64)
#define SUMS192 SUMS160, D16(80)
#define SUMS224 SUMS192, D16(96)
#define SUMS256 SUMS224, D16(112)
#define LIST32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define LIST64 LIST32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define LIST96 LIST64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define LIST128 LIST96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define LIST160 LIST128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define LIST192 LIST160 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define LIST224 LIST192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define LIST256 LIST224 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
// Calls X with each width of wgmma, and the numbers of the three operands that follow its sums.
#define EACH_WIDTH(X) X(32, "%16, %17, %18") X(64, "%32, %33, %34") X(96, "%48, %49, %50") X(128, "%64, %65, %66") \
    X(160, "%80, %81, %82") X(192, "%96, %97, %98") X(224, "%112, %113, %114") X(256, "%128, %129, %130")
#define WGMMA(n, type, rest, ...) asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
    " {" LIST##n "}, " rest ";" : SUMS##n : __VA_ARGS__)
#define EITHER(n, ...) if constexpr (2 * N == n) { \
    if constexpr (SAME<T, Half>) WGMMA(n, "f16", __VA_ARGS__); else WGMMA(n, "bf16", __VA_ARGS__); }

// d[64 x 2N] = a[64x16] b[2N x 16]', added to d if ADD. Four warps call it together.
template <class T, bool ADD, int N>
__device__ void wgmma_ss(float (&d)[N], unsigned long long a, unsigned long long b) {
  static_assert(N % 16 == 0 && N <= 128);
#define ONE(n, operands) EITHER(n, operands ", 1, 1, 0, 0", "l"(a), "l"(b), "n"(int(ADD)))
  EACH_WIDTH(ONE)
#undef ONE
}

// d[64 x 2N] += a[64x16] b[16 x 2N], with a in registers.
template <class T, int N>
__device__ void wgmma_rs(float (&d)[N], const unsigned* a, unsigned long long b) {
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
  EITHER(32, "{%16, %17, %18, %19}, %20, 1, 1, 1, 1", OPERANDS)
  EITHER(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", OPERANDS)
  EITHER(96, "{%48, %49, %50, %51}, %52, 1, 1, 1, 1", OPERANDS)
  EITHER(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1", OPERANDS)
  EITHER(160, "{%80, %81, %82, %83}, %84, 1, 1, 1, 1", OPERANDS)
  EITHER(192, "{%96, %97, %98, %99}, %100, 1, 1, 1, 1", OPERANDS)
  EITHER(256, "{%128, %129, %130, %131}, %132, 1, 1, 1, 1", OPERANDS)
#undef OPERANDS
}
