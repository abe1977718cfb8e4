// One block puts a window of ranks in order, out of any number of keys, without sorting the rest.
//
// A key is a score and an index, so no two are equal and ties go to the lower index. Histograms
// narrow the range of keys until the window fits in shared memory. The last histogram then serves as
// a bucket sort.
#pragma once
#include "common.cuh"

using Key = unsigned long long;

// Unsigned integers that order as the numbers do. -0 equals 0, and NaN is the greatest.
__device__ inline unsigned order_of(int x) { return unsigned(x) ^ 0x80000000u; }
template <class T>
__device__ unsigned order_of(T x) {
  const int bits = __float_as_int(upcast(x) + 0.0f);
  return bits ^ ((bits >> 31) | 0x80000000u);
}

__device__ inline Key make_key(unsigned order, int index) { return Key(order) << 32 | ~unsigned(index); }
__device__ inline int index_of(Key key) { return ~unsigned(key); }

template <int BLOCK>
struct RankStorage {
  static constexpr int ROOM = 2 * BLOCK;
  Key sorted[ROOM], loose[ROOM];
  int starts[ROOM + 1];
};

// The whole block calls each method, with the same arguments.
template <int BLOCK, class KeyAt>
class Ranker {
 public:
  static constexpr int ROOM = RankStorage<BLOCK>::ROOM;

  __device__ Ranker(RankStorage<BLOCK>& storage, int count, KeyAt key_at) : s(storage), count(count), key_at(key_at) {
    if (count > FEW) find_extremes();
  }

  // Puts the keys of rank `first` and on in `sorted`, and returns how many: at least one, and at
  // most `last - first`, which is no more than ROOM.
  __device__ int sort(int first, int last) {
    __syncthreads();
    if (count <= FEW) {
      if (threadIdx.x < count) s.loose[threadIdx.x] = key_at(threadIdx.x);
      __syncthreads();
      if (threadIdx.x < count) place(s.loose[threadIdx.x], 0, count, -first, last - first);
      __syncthreads();
      return last - first;
    }
    Key low = least, high = greatest;
    for (int above = 0;;) {
      const int shift = max(0, __clzll(ROOM - 1) - __clzll(high - low));
      histogram(low, high, shift, above);
      const int head = bucket_of(first);
      int tail = bucket_of(last - 1);
      above = s.starts[head];
      if (s.starts[tail + 1] - above > ROOM && tail - head >= ROOM / 4) {
        last = s.starts[tail];  // Crowds at both ends: narrowing would get nowhere.
        tail = bucket_of(last - 1);
      }
      const int held = s.starts[tail + 1] - above, buckets = tail - head + 1;
      high -= Key(head) << shift;
      low = high - min(high - low, (Key(buckets) << shift) - 1);
      __syncthreads();
      if (held <= min(ROOM, 32 * buckets)) {
        finish(low, high, shift, s.starts + head, above, held, first, last);
        return last - first;
      }
    }
  }

 private:
  static constexpr int FEW = 128, BATCH = 4;
  RankStorage<BLOCK>& s;
  const int count;
  const KeyAt key_at;
  Key least = ~0ull, greatest = 0;

  template <class Visit>
  __device__ void each_key(Visit visit) const {
    for (int start = threadIdx.x; start < count; start += BATCH * BLOCK) {
      Key keys[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) keys[i] = key_at(min(start + i * BLOCK, count - 1));
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (start + i * BLOCK < count) visit(keys[i]);
    }
  }

  __device__ void extremes_of_warp() {
    for (int step = 1; step < 32; step *= 2) {
      least = min(least, __shfl_xor_sync(WHOLE_WARP, least, step));
      greatest = max(greatest, __shfl_xor_sync(WHOLE_WARP, greatest, step));
    }
  }

  __device__ void find_extremes() {
    each_key([&](Key key) { least = min(least, key), greatest = max(greatest, key); });
    extremes_of_warp();
    if (lane() == 0) s.loose[threadIdx.x / 32] = least, s.sorted[threadIdx.x / 32] = greatest;
    __syncthreads();
    if (lane() < BLOCK / 32) least = s.loose[lane()], greatest = s.sorted[lane()];
    extremes_of_warp();
  }

  // Leaves the rank at which each bucket starts, given that `above` keys are greater than `high`.
  __device__ void histogram(Key low, Key high, int shift, int above) {
    int* own = s.starts + 2 * threadIdx.x;
    own[0] = own[1] = 0;
    __syncthreads();
    each_key([&](Key key) {
      if (high - key <= high - low) atomicAdd(s.starts + ((high - key) >> shift), 1);
    });
    __syncthreads();
    const int even = own[0];
    const Sums sums = block_sums(even + own[1]);
    own[0] = above + sums.before, own[1] = above + sums.before + even;
    if (threadIdx.x == 0) s.starts[ROOM] = above + sums.total;
    __syncthreads();
  }

  __device__ int bucket_of(int rank) const {
    int bucket = 0;
    for (int step = ROOM / 2; step; step /= 2)
      if (s.starts[bucket + step] <= rank) bucket += step;
    return bucket;
  }

  __device__ void finish(Key low, Key high, int shift, int* cursors, int above, int held, int first, int last) {
    each_key([&](Key key) {
      if (high - key <= high - low) s.loose[atomicAdd(cursors + ((high - key) >> shift), 1) - above] = key;
    });
    __syncthreads();
    for (int i = threadIdx.x; i < held; i += BLOCK) {
      const Key key = s.loose[i];
      const int bucket = (high - key) >> shift;  // Each cursor has reached its bucket's end.
      const int from = bucket ? cursors[bucket - 1] - above : 0;
      place(key, from, cursors[bucket] - above, above + from - first, last - first);
    }
    __syncthreads();
  }

  // Counts the greater keys among loose[from, to).
  __device__ void place(Key key, int from, int to, int position, int wanted) {
    for (int i = from; i < to; ++i) position += s.loose[i] > key;
    if (0 <= position && position < wanted) s.sorted[position] = key;
  }
};

template <int BLOCK, class KeyAt>
__device__ Ranker<BLOCK, KeyAt> make_ranker(RankStorage<BLOCK>& storage, int count, KeyAt key_at) {
  return {storage, count, key_at};
}

// Calls `emit(rank, key)` for each rank in [first, last), in some thread of the block.
template <int BLOCK, class KeyAt, class Emit>
__device__ void each_ranked(int count, KeyAt key_at, int first, int last, Emit emit) {
  __shared__ RankStorage<BLOCK> storage;
  auto ranker = make_ranker(storage, count, key_at);
  while (first < last) {
    const int got = ranker.sort(first, min(last, first + BLOCK));
    if (threadIdx.x < got) emit(first + threadIdx.x, storage.sorted[threadIdx.x]);
    first += got;
  }
}
