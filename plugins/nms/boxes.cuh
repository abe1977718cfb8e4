// Boxes, and how much two of them overlap.
#pragma once
#include "common.cuh"

// Boxes are (low, low, high, high). Only those with one label suppress each other.
struct Candidate {
  float4 box;
  int label;
};

__device__ inline float4 in_order(float4 b) {
  return {fminf(b.x, b.z), fminf(b.y, b.w), fmaxf(b.x, b.z), fmaxf(b.y, b.w)};
}

__device__ inline float4 from_centre(float4 b) { return {b.x - b.z / 2, b.y - b.w / 2, b.x + b.z / 2, b.y + b.w / 2}; }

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
  __device__ bool reached_by(float4 b) const { return (b.z >= at.x) & (b.w >= at.y) & (b.x <= at.z) & (b.y <= at.w); }
};
