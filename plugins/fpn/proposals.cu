// Paddle's two operators on proposals. No pipeline.
// Tiling: one block, as there are only a few thousand boxes. Requires: T.
#include "levels.cuh"
#include "rank.cuh"

constexpr int THREADS = 1024;

// Calls `emit(i, n)` for the n-th i below `count` that is `chosen`, and returns how many are.
template <class Chosen, class Emit>
__device__ int each_chosen(int count, Chosen chosen, Emit emit) {
  int found = 0;
  for (int start = 0; start < count; start += THREADS) {
    const int i = start + threadIdx.x;
    const bool is_chosen = i < count && chosen(i);
    const Sums sums = block_sums(is_chosen);
    if (is_chosen) emit(i, found + sums.before);
    found += sums.total;
  }
  return found;
}

// The image of a row, when rows are grouped by image; `images` for padding.
__device__ int image_of(int row, const int* counts, int images) {
  int image = 0;
  while (image < images && (row -= max(counts[image], 0)) >= 0) ++image;
  return image;
}

// `by_level` and `level_counts` start as zeros.
KERNEL(THREADS)
distribute(const T* rois, const int* counts, T* by_level, int* level_counts, int* restore,
           const __grid_constant__ Levels levels, int rows, int images) {
  for (int row = threadIdx.x; row < rows; row += THREADS) restore[row] = -1;
  for (int level = 0, earlier = 0; level < levels.count; ++level)
    earlier += each_chosen(
        rows,
        [&](int row) { return image_of(row, counts, images) < images && levels.of(load_box(rois, row)) == level; },
        [&](int row, int place) {
          store_box(by_level, (long long)level * rows + place, load_box(rois, row));
          atomicAdd(level_counts + level * images + image_of(row, counts, images), 1);
          restore[row] = earlier + place;
        });
}

struct Proposals {
  const T* rois[MOST_LEVELS];
  const T* scores[MOST_LEVELS];
  int starts[MOST_LEVELS + 1];  // Of each level, when they are numbered through.

  __device__ int level_of(int index) const {
    int level = 0;
    while (index >= starts[level + 1]) ++level;
    return level;
  }
};

// `out` starts as zeros.
KERNEL(THREADS)
collect(const __grid_constant__ Proposals given, const int* counts, T* out, int* out_counts, int* real, int* best,
        int total, int images, int limit) {
  const auto image = [&](int index) {
    const int level = given.level_of(index);
    return image_of(index - given.starts[level], counts + level * images, images);
  };
  const int count = each_chosen(
      total, [&](int index) { return image(index) < images; }, [&](int index, int place) { real[place] = index; });
  __syncthreads();
  const auto key_at = [&](int i) {
    const int level = given.level_of(real[i]);
    return make_key(order_of(given.scores[level][real[i] - given.starts[level]]), real[i]);
  };
  const int kept = min(count, limit);
  each_ranked<THREADS>(count, key_at, 0, kept, [&](int rank, Key key) { best[rank] = index_of(key); });
  __syncthreads();
  for (int wanted = 0, earlier = 0; wanted < images; ++wanted) {
    const int found = each_chosen(
        kept, [&](int rank) { return image(best[rank]) == wanted; },
        [&](int rank, int place) {
          const int level = given.level_of(best[rank]);
          store_box(out, earlier + place, load_box(given.rois[level], best[rank] - given.starts[level]));
        });
    if (threadIdx.x == 0) out_counts[wanted] = found;
    earlier += found;
  }
}
