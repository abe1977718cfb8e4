// `upcast` and `store` for integers, so that one kernel serves every type.
#pragma once
#include "common.cuh"

__device__ inline long long upcast(long long x) { return x; }
__device__ inline int upcast(int x) { return x; }  // The smaller ones too.

template <class T>
__device__ void store(T& target, long long x) {
  target = T(x);
}
template <class T>
__device__ void store(T& target, int x) {
  target = T(x);
}
