// Padded detections with a count. A list is one image, with all of its classes.
// Tiling and pipeline: those of greedy.cuh. Requires: T and THREADS.
#include "boxes.cuh"

__device__ float4 decode(float4 box, float4 anchor, bool centred) {
  if (centred)
    return {box.x * anchor.z + anchor.x, box.y * anchor.w + anchor.y, anchor.z * expf(box.z), anchor.w * expf(box.w)};
  box = in_order(box), anchor = in_order(anchor);
  return {box.x + anchor.x, box.y + anchor.y, box.z + anchor.z, box.w + anchor.w};
}

struct Lists {
  const T *boxes, *scores, *anchors;
  int* out_count;
  T *out_boxes, *out_scores;
  int* out_classes;
  float threshold, iou;
  int places, classes, background, most, box_per_class, anchors_per_image, centred, agnostic, sigmoid;

  __device__ auto test() const {
    return [this](float score, int index) { return score > threshold && index % classes != background; };
  }
  __device__ float iou_threshold() const { return iou; }
  __device__ int limit(int) const { return most; }
  __device__ int label_of(int index) const { return agnostic ? 0 : index % classes; }
  __device__ Candidate load(long long image, int index) const {
    return {in_order(corners(image, index)), label_of(index)};
  }

  __device__ float4 corners(long long image, int index) const {
    float4 box = load_box(boxes, box_per_class ? image * places * classes + index : image * places + index / classes);
    if (anchors) box = decode(box, load_box(anchors, anchors_per_image * image * places + index / classes), centred);
    return centred ? from_centre(box) : box;
  }

  __device__ void finish(long long image, const int* kept, int count) const {
    for (int i = threadIdx.x; i < most; i += THREADS) {
      float4 box = {};
      float score = 0;
      int label = 0;
      if (i < count) {
        const int index = kept[i];
        box = corners(image, index), score = upcast(scores[image * places * classes + index]), label = index % classes;
        if (sigmoid) score = 1 / (1 + expf(-score));
      }
      store_box(out_boxes, image * most + i, box);
      store(out_scores[image * most + i], score);
      out_classes[image * most + i] = label;
    }
    if (threadIdx.x == 0) out_count[image] = count;
  }
};

#include "greedy.cuh"
