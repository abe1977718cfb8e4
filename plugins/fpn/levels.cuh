// Which level of a pyramid a box belongs to. See levels.py.
#pragma once
#include "common.cuh"

constexpr int MOST_LEVELS = 10;

struct Levels {
  int count, of_negative_area, inverted_is_empty;
  float pixel_offset, areas[MOST_LEVELS];

  __device__ int of(float4 box) const {
    const float wide = box.z - box.x, tall = box.w - box.y;
    const bool empty = inverted_is_empty && (wide < 0 || tall < 0);
    const float area = empty ? 0 : (wide + pixel_offset) * (tall + pixel_offset);
    int level = 0;
#pragma unroll
    for (int i = 0; i < MOST_LEVELS - 1; ++i) level += i < count - 1 && area >= areas[i];
    return area >= 0 ? level : of_negative_area;
  }
};
