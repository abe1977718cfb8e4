// Padded detections with a count. Given: T, THREADS. A list is one image, with all of its classes.
#include "greedy.cuh"

struct Passes {
  float threshold;
  int classes, background;
  __device__ bool operator()(float score, int index) const { return score > threshold && index % classes != background; }
};

KERNEL(256) list(const T* scores, int length, int parts, int* candidates, int* counts, float threshold,
                 int classes, int background) {
  list_in_parts(scores, length, parts, Passes{threshold, classes, background}, candidates, counts);
}

__device__ float4 decode(float4 box, float4 anchor, bool centred) {
  if (centred)
    return {box.x * anchor.z + anchor.x, box.y * anchor.w + anchor.y, anchor.z * expf(box.z), anchor.w * expf(box.w)};
  box = in_order(box), anchor = in_order(anchor);
  return {box.x + anchor.x, box.y + anchor.y, box.z + anchor.z, box.w + anchor.w};
}

KERNEL(THREADS) choose(const T* boxes, const T* scores, const T* anchors, int* candidates, const int* counts,
                       float4* kept_boxes, int* kept_indices, int* out_count, T* out_boxes, T* out_scores,
                       int* out_classes, int length, float threshold, int classes, int background,
                       float iou, int limit, int box_per_class, int anchors_per_image, int centred,
                       int agnostic, int sigmoid) {
  const long long image = blockIdx.x, places = length / max(classes, 1);
  scores += image * length, candidates += image * length;
  const int total = candidate_count(scores, length, Passes{threshold, classes, background}, candidates, counts);
  const auto corners = [=](int index) {
    float4 box = load_box(boxes, box_per_class ? image * length + index : image * places + index / classes);
    if (anchors) box = decode(box, load_box(anchors, anchors_per_image * image * places + index / classes), centred);
    return centred ? from_centre(box) : box;
  };
  const auto label_of = [=](int index) { return agnostic ? 0 : index % classes; };
  const auto load = [=](int index) { return Candidate{in_order(corners(index)), label_of(index)}; };
  const Kept kept = {kept_boxes + image * limit, kept_indices + image * limit};
  const int count = suppress(scores, candidates, total, iou, limit, kept, load, label_of);
  for (int i = threadIdx.x; i < limit; i += THREADS) {
    float4 box = {};
    float score = 0;
    int label = 0;
    if (i < count) {
      const int index = kept.indices[i];
      box = corners(index), score = widen(scores[index]), label = index % classes;
      if (sigmoid) score = 1 / (1 + expf(-score));
    }
    store_box(out_boxes, image * limit + i, box);
    store(out_scores[image * limit + i], score);
    out_classes[image * limit + i] = label;
  }
  if (threadIdx.x == 0) out_count[image] = count;
}
