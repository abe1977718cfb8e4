// Greedy suppression of one list of scored boxes by one block. Given: THREADS.
//
// The threshold pass counts the candidates and lists their indices; no box moves. They are then
// ranked a window at a time, so a list is sorted only as far as the last box that is kept.
#pragma once
#include "rank.cuh"

constexpr int TILE = 128, WORDS = TILE / 32, SLICES = THREADS / TILE, LISTED_AT_ONCE = 8;

// Appends to `candidates` the indices in [start, end) that `passes`, in no order.
template <class T, class Passes>
__device__ void list_candidates(const T* scores, int start, int end, Passes passes, int* candidates, int* count) {
  for (; start < end; start += LISTED_AT_ONCE * blockDim.x) {
    float loaded[LISTED_AT_ONCE];
    unsigned passed = 0;
    const int own = start + threadIdx.x;
#pragma unroll
    for (int i = 0; i < LISTED_AT_ONCE; ++i) loaded[i] = widen(scores[min(own + i * int(blockDim.x), end - 1)]);
#pragma unroll
    for (int i = 0; i < LISTED_AT_ONCE; ++i) {
      const int index = own + i * blockDim.x;
      passed |= (index < end && passes(loaded[i], index)) << i;
    }
    if (!__any_sync(WHOLE_WARP, passed)) continue;
    const int through = warp_running_sum(__popc(passed));
    int slot = lane() == 31 ? atomicAdd(count, through) : 0;
    slot = __shfl_sync(WHOLE_WARP, slot, 31) + through - __popc(passed);
    for (; passed; passed &= passed - 1) candidates[slot++] = own + (__ffs(passed) - 1) * blockDim.x;
  }
}

// The threshold pass for long lists, spread over `parts` blocks each. `counts` starts as zeros.
template <class T, class Passes>
__device__ void list_in_parts(const T* scores, int length, int parts, Passes passes, int* candidates, int* counts) {
  const long long list = blockIdx.x / parts;
  const int each = LISTED_AT_ONCE * blockDim.x, start = blockIdx.x % parts * each;
  list_candidates(scores + list * length, start, min(length, start + each), passes, candidates + list * length, counts + list);
}

// How many candidates this block's list has. With no `counts`, it makes the threshold pass itself.
template <class T, class Passes>
__device__ int candidate_count(const T* scores, int length, Passes passes, int* candidates, const int* counts) {
  if (counts) return counts[blockIdx.x];
  __shared__ int count;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  list_candidates(scores, 0, length, passes, candidates, &count);
  __syncthreads();
  return count;
}

// Boxes are (low, low, high, high). Only those with one label suppress each other.
struct Candidate {
  float4 box;
  int label;
};

__device__ inline float4 in_order(float4 b) {
  return {fminf(b.x, b.z), fminf(b.y, b.w), fmaxf(b.x, b.z), fmaxf(b.y, b.w)};
}

__device__ inline float4 from_centre(float4 b) {
  return {b.x - b.z / 2, b.y - b.w / 2, b.x + b.z / 2, b.y + b.w / 2};
}

// In the order of ONNX Runtime's operations, so that it rounds alike.
__device__ inline float overlap(float4 a, float4 b) {
  const float tall = fminf(a.z, b.z) - fmaxf(a.x, b.x), wide = fminf(a.w, b.w) - fmaxf(a.y, b.y);
  const float shared = tall * wide;
  const float either = (a.z - a.x) * (a.w - a.y) + (b.z - b.x) * (b.w - b.y) - shared;
  return tall > 0 && shared > 0 && either > 0 ? shared / either : 0;
}

// A box that overlaps `a` by more than t reaches at least t of the way into it from each side. Four
// comparisons with these marks rule out nearly all pairs; the 1% covers rounding.
struct Marks {
  float4 at;
  __device__ Marks(float4 a, float threshold) {
    const float tall = (a.z - a.x) * threshold * 0.99f, wide = (a.w - a.y) * threshold * 0.99f;
    at = {__fadd_rd(a.x, tall), __fadd_rd(a.y, wide), __fsub_ru(a.z, tall), __fsub_ru(a.w, wide)};
    if (threshold < 0) at = {-infinity(), -infinity(), infinity(), infinity()};
  }
  __device__ bool reached_by(float4 b) const {
    return (b.z >= at.x) & (b.w >= at.y) & (b.x <= at.z) & (b.y <= at.w);
  }
};

// The boxes kept so far, best first, in global memory with room for the limit.
struct Kept {
  float4* boxes;
  int* indices;
};

struct Tile {
  float4 boxes[2][TILE];
  int labels[2][TILE];
  unsigned rivals[WORDS][TILE];  // For each box, the better ones in the tile that it overlaps.
  int beaten[TILE];              // Whether a box that is kept already suppresses it.
  int kept;
};

// One warp settles a tile: a box stays unless a better rival does. Each step settles one more link
// of every chain of rivals, and chains are short.
__device__ inline void settle(Tile& tile, int side, const Key* keys, int size, Kept kept, int count, int limit) {
  unsigned stay[WORDS];
#pragma unroll
  for (int word = 0; word < WORDS; ++word) {
    const int i = word * 32 + lane();
    bool open = i < size && !tile.beaten[i];
#pragma unroll
    for (int earlier = 0; earlier < word; ++earlier) open &= !(tile.rivals[earlier][i] & stay[earlier]);
    const unsigned rivals = tile.rivals[word][i];
    unsigned before, after = __ballot_sync(WHOLE_WARP, open);
    do {
      before = after;
      after = __ballot_sync(WHOLE_WARP, open && !(rivals & before));
    } while (after != before);
    stay[word] = after;
    const int slot = count + __popc(after & lanes_before());
    if (after >> lane() & 1 && slot < limit)
      kept.boxes[slot] = tile.boxes[side][i], kept.indices[slot] = index_of(keys[i]);
    count += __popc(after);
    tile.beaten[i] = 0;
#pragma unroll
    for (int earlier = 0; earlier <= word; ++earlier) tile.rivals[earlier][i] = 0;
  }
  if (lane() == 0) tile.kept = min(count, limit);
}

// Returns how many are kept. `load(index)` gives a Candidate, and `label_of(index)` its label.
template <class T, class Load, class LabelOf>
__device__ int suppress(const T* scores, const int* candidates, int total, float threshold, int limit,
                        Kept kept, Load load, LabelOf label_of) {
  __shared__ RankStorage<THREADS> ranks;
  __shared__ Tile tile;
  if (threadIdx.x < TILE) {
    tile.beaten[threadIdx.x] = 0;
    for (int word = 0; word < WORDS; ++word) tile.rivals[word][threadIdx.x] = 0;
  }
  auto ranker = make_ranker(ranks, total, [=](int i) { return make_key(order_of(scores[candidates[i]]), candidates[i]); });
  const int own = threadIdx.x % TILE, slice = threadIdx.x / TILE;
  const bool loads = slice == SLICES - 1;
  int count = 0;
  for (int done = 0; done < total && count < limit;) {
    const int wanted = min(limit - count, THREADS) * 2 + done + TILE;
    const int window = ranker.sort(done, min(total, done + min(wanted, THREADS * 7 / 4)));
    const auto fetch = [&](int i) { return load(index_of(ranks.sorted[min(i, window - 1)])); };
    Candidate next = {};
    if (loads) next = fetch(own), tile.boxes[0][own] = next.box, tile.labels[0][own] = next.label;
    __syncthreads();
    for (int start = 0, side = 0; start < window && count < limit; start += TILE, side ^= 1) {
      const int size = min(TILE, window - start);
      if (loads) next = fetch(start + TILE + own);
      const float4 box = tile.boxes[side][own];
      const int label = tile.labels[side][own];
      const Marks marks(box, threshold);
      if (own < size) {
        bool beaten = false;
#pragma unroll 4
        for (int k = slice; k < count; k += SLICES) {
          const float4 other = kept.boxes[k];
          if (marks.reached_by(other) && !beaten)
            beaten = overlap(box, other) > threshold && label_of(kept.indices[k]) == label;
        }
        if (beaten) tile.beaten[own] = 1;
        for (int k = slice; k < own; k += SLICES) {
          const float4 other = tile.boxes[side][k];
          if (marks.reached_by(other) && tile.labels[side][k] == label && overlap(box, other) > threshold)
            atomicOr(&tile.rivals[k / 32][own], 1u << k % 32);
        }
      }
      if (loads) tile.boxes[side ^ 1][own] = next.box, tile.labels[side ^ 1][own] = next.label;
      __syncthreads();
      if (threadIdx.x < 32) settle(tile, side, ranks.sorted + start, size, kept, count, limit);
      __syncthreads();
      count = tile.kept;
    }
    done += window;
  }
  return count;
}
