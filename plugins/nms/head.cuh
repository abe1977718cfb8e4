// The best few thousand candidates of a list, compared with each other by the whole GPU.
//
// When many boxes are to be kept of a few lists, one block for each would take too long to test every
// candidate against every kept box. A rival of a box is a better one that overlaps it too much. Each
// box gets a bit for each rival, and a summary of the words that have any, as few do.
#pragma once
#include "work.cuh"

constexpr int LONGEST_HEAD = 6144;

__device__ inline int head_size(const Work& work, int list) { return min(work.counts[list], work.head); }

KERNEL(THREADS) rank_head(const __grid_constant__ Lists lists, const __grid_constant__ Work work) {
  const long long list = blockIdx.x;
  const int first = blockIdx.y * THREADS, last = min(head_size(work, list), first + THREADS);
  if (first >= last) return;
  each_ranked<THREADS>(work.counts[list], keys_of(lists, work, list), first, last, [&](int rank, Key key) {
    work.head_boxes[list * work.head + rank] = lists.load(list, index_of(key)).box;
    work.head_indices[list * work.head + rank] = index_of(key);
  });
}

// Block (x, y, list) finds which of the 1,024 boxes from y * 1024 are rivals of the 32 from x * 32.
KERNEL(1024) find_rivals(const __grid_constant__ Lists lists, const __grid_constant__ Work work) {
  __shared__ float4 own[32];
  __shared__ unsigned words[32][33];
  const long long list = blockIdx.z;
  const int size = head_size(work, list), first = blockIdx.x * 32, warp = threadIdx.x / 32;
  if (first >= size || first < blockIdx.y * 1024) return;
  const float4* boxes = work.head_boxes + list * work.head;
  const int* indices = work.head_indices + list * work.head;
  const int other = blockIdx.y * 1024 + threadIdx.x;
  const float threshold = lists.iou_threshold();
  const float4 box = boxes[min(other, size - 1)];
  if (warp == 0) own[lane()] = boxes[min(first + lane(), size - 1)];
  __syncthreads();
  unsigned near = 0, word = 0;
  if (other < first + 32) {
    const Marks marks(box, threshold);
#pragma unroll
    for (int i = 0; i < 32; ++i) near |= unsigned(marks.reached_by(own[i])) << i;
  }
  for (unsigned left = near; left; left &= left - 1) {
    const int i = __ffs(left) - 1;
    const bool beats = other < first + i && first + i < size && overlap(box, own[i]) > threshold &&
                       lists.label_of(indices[other]) == lists.label_of(indices[first + i]);
    near ^= unsigned(!beats) << i;
  }
  for (unsigned left = __ballot_sync(WHOLE_WARP, near); left; left &= left - 1) {
    const int from = __ffs(left) - 1;
    word |= (__shfl_sync(WHOLE_WARP, near, from) >> lane() & 1) << from;
  }
  words[lane()][warp] = word;
  __syncthreads();
  word = words[warp][lane()];
  const long long row = (list * (work.head / 1024) + blockIdx.y) * work.head + first + warp;
  if (word) work.rivals[row * 32 + lane()] = word;
  const unsigned summary = __ballot_sync(WHOLE_WARP, word);
  if (lane() == 0) work.summaries[row] = summary;
}

// A box stays unless a rival does. Of 1,024 boxes at a time, each round settles one more link of every
// chain of rivals, and chains are short. Returns how many are kept. THREADS is 1,024.
__device__ inline int settle_head(const Work& work, long long list, Kept kept, int limit, unsigned* stay) {
  const int size = head_size(work, list);
  int count = 0;
  for (int tile = 0; tile * 1024 < size && count < limit; ++tile) {
    const int own = tile * 1024 + threadIdx.x;
    const auto row = [&](int of) { return (list * (work.head / 1024) + of) * work.head + own; };
    const auto beaten = [&](int by, unsigned summary) {
      const unsigned* rivals = work.rivals + row(by) * 32;
      while (summary) {
        const int a = __ffs(summary) - 1, b = 31 - __clz(summary);
        if ((rivals[a] & stay[by * 32 + a]) | (rivals[b] & stay[by * 32 + b])) return true;
        summary &= ~(1u << a | 1u << b);
      }
      return false;
    };
    bool open = own < size;
    const unsigned inside = open ? work.summaries[row(tile)] : 0;
    for (int earlier = 0; earlier < tile && open; ++earlier) open = !beaten(earlier, work.summaries[row(earlier)]);
    bool stays = open;
    for (bool changed = true; changed;) {
      const unsigned word = __ballot_sync(WHOLE_WARP, stays);
      if (lane() == 0) stay[own / 32] = word;
      __syncthreads();
      const bool before = stays;
      stays = open && !beaten(tile, inside);
      changed = __syncthreads_or(stays != before);
    }
    const Sums sums = block_sums(stays);
    if (stays && count + sums.before < limit) {
      kept.boxes[count + sums.before] = work.head_boxes[list * work.head + own];
      kept.indices[count + sums.before] = work.head_indices[list * work.head + own];
    }
    count = min(count + sums.total, limit);
  }
  return count;
}
