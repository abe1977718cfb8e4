// ONNX's NonMaxSuppression. Given: BOX, SCORE, THREADS. A list is one class of one image.
#include "greedy.cuh"

// A threshold of NaN stands for none.
struct Above {
  float threshold;
  __device__ bool operator()(float score, int) const { return score > threshold || threshold != threshold; }
};

KERNEL(256) list(const SCORE* scores, int length, int parts, int* candidates, int* counts, const float* threshold) {
  list_in_parts(scores, length, parts, Above{*threshold}, candidates, counts);
}

KERNEL(THREADS) choose(const BOX* boxes, const SCORE* scores, const long long* limit, const float* iou,
                       const float* threshold, int* candidates, const int* counts, float4* kept_boxes,
                       int* kept_indices, int* kept_counts, int classes, int length, int room, int centred) {
  const long long list = blockIdx.x, first_box = list / classes * length;
  const int most = max(0ll, min(*limit, (long long)room));
  const float too_close = *iou;
  scores += list * length, candidates += list * length;
  const int total = candidate_count(scores, length, Above{*threshold}, candidates, counts);
  const auto load = [=](int index) {
    const float4 box = load_box(boxes, first_box + index);
    return Candidate{centred ? from_centre(box) : in_order(box), 0};
  };
  const Kept kept = {kept_boxes + list * room, kept_indices + list * room};
  const int count = suppress(scores, candidates, total, too_close, most, kept, load, [](int) { return 0; });
  if (threadIdx.x == 0) kept_counts[list] = count;
}

// Writes each list's rows after those of the lists before it, and its share of the padding.
KERNEL(256) pack(const int* kept_indices, const int* kept_counts, long long* rows, int* count, int classes,
                 int room, int padded) {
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
