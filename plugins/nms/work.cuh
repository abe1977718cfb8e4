// The threshold pass, and the memory that the steps of suppression share. See greedy.py.
#pragma once
#include "boxes.cuh"
#include "rank.cuh"

constexpr int LISTED_AT_ONCE = 8;

// Each buffer has a part for each list.
struct Work {
  int *candidates, *counts;
  float4* kept_boxes;
  int *kept_indices, *kept_counts;
  float4* head_boxes;
  int* head_indices;
  unsigned *rivals, *summaries;
  int length, room, head, is_listed;
};

// The boxes of one list that are kept so far, best first.
struct Kept {
  float4* boxes;
  int* indices;
};

// Appends to `candidates` the indices in [start, end) that `passes`, in no order.
template <class T, class Passes>
__device__ void list_candidates(const T* scores, int start, int end, Passes passes, int* candidates, int* count) {
  for (; start < end; start += LISTED_AT_ONCE * blockDim.x) {
    float loaded[LISTED_AT_ONCE];
    unsigned passed = 0;
    const int own = start + threadIdx.x;
#pragma unroll
    for (int i = 0; i < LISTED_AT_ONCE; ++i) loaded[i] = upcast(scores[min(own + i * int(blockDim.x), end - 1)]);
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

// For long lists, which many blocks share. `counts` starts as zeros.
KERNEL(256) list(const __grid_constant__ Lists lists, const __grid_constant__ Work work, int parts) {
  const long long list = blockIdx.x / parts, first = list * work.length;
  const int each = LISTED_AT_ONCE * 256, start = blockIdx.x % parts * each;
  list_candidates(lists.scores + first, start, min(work.length, start + each), lists.test(), work.candidates + first,
                  work.counts + list);
}

__device__ inline auto keys_of(const Lists& lists, const Work& work, long long list) {
  const auto* scores = lists.scores + list * work.length;
  const int* candidates = work.candidates + list * work.length;
  return [=](int i) { return make_key(order_of(scores[candidates[i]]), candidates[i]); };
}
