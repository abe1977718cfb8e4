// ONNX's NonMaxSuppression. A list is one class of one image.
// Tiling and pipeline: those of greedy.cuh, and then `pack`. Requires: BOX, SCORE and THREADS.
#include "boxes.cuh"

struct Lists {
  const BOX* boxes;
  const SCORE* scores;
  const long long* most;
  const float *iou, *threshold;
  int classes, length, centred;

  // A threshold of NaN stands for none.
  __device__ auto test() const {
    return [least = *threshold](float score, int) { return score > least || least != least; };
  }
  __device__ float iou_threshold() const { return *iou; }
  __device__ int limit(int room) const { return max(0ll, min(*most, (long long)room)); }
  __device__ int label_of(int) const { return 0; }
  __device__ Candidate load(int list, int index) const {
    const float4 box = load_box(boxes, (long long)(list / classes) * length + index);
    return {centred ? from_centre(box) : in_order(box), 0};
  }
  __device__ void finish(long long, const int*, int) const {}
};

#include "greedy.cuh"

// Writes each list's rows after those of the lists before it, and its share of the padding.
KERNEL(256)
pack(const int* kept_indices, const int* kept_counts, long long* rows, int* count, int classes, int room, int padded) {
  const int list = blockIdx.x;
  int earlier = 0, later = 0;
  for (int other = threadIdx.x; other < gridDim.x; other += 256) (other < list ? earlier : later) += kept_counts[other];
  earlier = block_sums(earlier).total;
  const int total = earlier + block_sums(later).total, own = kept_counts[list];
  for (int i = threadIdx.x; i < (padded ? room : own); i += 256) {
    const bool real = i < own;
    long long* row = rows + 3 * (real ? earlier + i : total + (long long)list * room - earlier + i - own);
    row[0] = real ? list / classes : 0;
    row[1] = real ? list % classes : 0;
    row[2] = real ? kept_indices[(long long)list * room + i] : 0;
  }
  if (list == 0 && threadIdx.x == 0) *count = total;
}
