// Greedy suppression, one block for each list of scored boxes. Given: THREADS, and a struct Lists.
//
// The threshold pass counts the candidates and lists their indices; no box moves. They are then
// ranked a window at a time, so a list is sorted only as far as the last box that is kept.
#pragma once
#include "head.cuh"

constexpr int TILE = 128, WORDS = TILE / 32, SLICES = THREADS / TILE;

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

// Goes on from rank `done`, with `count` boxes kept, and returns how many are kept in the end.
__device__ inline int suppress(const Lists& lists, const Work& work, long long list, Kept kept, int total, int done,
                               int count, Tile& tile) {
  __shared__ RankStorage<THREADS> ranks;
  if (threadIdx.x < TILE) {
    tile.beaten[threadIdx.x] = 0;
    for (int word = 0; word < WORDS; ++word) tile.rivals[word][threadIdx.x] = 0;
  }
  auto ranker = make_ranker(ranks, total, keys_of(lists, work, list));
  const float threshold = lists.iou_threshold();
  const int limit = lists.limit(work.room);
  const int own = threadIdx.x % TILE, slice = threadIdx.x / TILE;
  const bool loads = slice == SLICES - 1;
  while (done < total && count < limit) {
    const int wanted = min(limit - count, THREADS) * 2 + done + TILE;
    const int window = ranker.sort(done, min(total, done + min(wanted, THREADS * 7 / 4)));
    const auto fetch = [&](int i) { return lists.load(list, index_of(ranks.sorted[min(i, window - 1)])); };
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
            beaten = overlap(box, other) > threshold && lists.label_of(kept.indices[k]) == label;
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

KERNEL(THREADS) choose(const __grid_constant__ Lists lists, const __grid_constant__ Work work) {
  __shared__ int total;
  __shared__ union {
    Tile tile;
    unsigned stay[LONGEST_HEAD / 32];
  } room;  // 48 KiB is all that there is.
  const long long list = blockIdx.x, first = list * work.length;
  const int limit = lists.limit(work.room);
  if (threadIdx.x == 0) total = work.is_listed ? work.counts[list] : 0;
  __syncthreads();
  if (!work.is_listed)
    list_candidates(lists.scores + first, 0, work.length, lists.test(), work.candidates + first, &total);
  __syncthreads();
  const Kept kept = {work.kept_boxes + list * work.room, work.kept_indices + list * work.room};
  int count = work.head ? settle_head(work, list, kept, limit, room.stay) : 0;
  __syncthreads();
  if (work.head < total && count < limit) count = suppress(lists, work, list, kept, total, work.head, count, room.tile);
  __syncthreads();
  if (threadIdx.x == 0) work.kept_counts[list] = count;
  lists.finish(list, kept.indices, count);
}
