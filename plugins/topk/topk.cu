// TopK by ranking; see rank.cuh. Requires: T and THREADS.
// Tiling: block (x, y) ranks one row, or part of one, from rank y * THREADS.
// Pipeline: `shortlist` takes the best of each part of a long row, and `select` the best of those.
#include "rank.cuh"

// A line of a tensor along the axis that is ranked.
struct Row {
  long long outer, offset, stride;
  __device__ Row(int row, int inner) : outer(row / inner), offset(row % inner), stride(inner) {}
  __device__ long long at(int length, int i) const { return (outer * length + i) * stride + offset; }
};

__device__ Key key_of(T x, int index, int largest) { return make_key(largest ? order_of(x) : ~order_of(x), index); }

__device__ int first_rank() { return blockIdx.y * THREADS; }
__device__ int last_rank(int k) { return min(k, first_rank() + THREADS); }

// The best k of each part of a long row.
KERNEL(THREADS) shortlist(const T* x, Key* keys, int length, int inner, int k, int parts, int largest) {
  const Row row(blockIdx.x / parts, inner);
  const long long part = blockIdx.x % parts;
  const int start = part * length / parts, end = (part + 1) * length / parts;
  const T* line = x + row.at(length, start);
  each_ranked<THREADS>(
      end - start, [=](int i) { return key_of(line[i * row.stride], start + i, largest); }, first_rank(), last_rank(k),
      [=](int rank, Key key) { keys[(long long)blockIdx.x * k + rank] = key; });
}

// The best k of a row: of its shortlist, if `keys` holds one.
KERNEL(THREADS)
select(const T* x, const Key* keys, T* values, long long* indices, int length, int inner, int k, int parts,
       int largest) {
  const Row row(blockIdx.x, inner);
  const T* line = x + row.at(length, 0);
  const Key* listed = keys + (long long)blockIdx.x * parts * k;
  each_ranked<THREADS>(
      parts > 1 ? parts * k : length,
      [=](int i) { return parts > 1 ? listed[i] : key_of(line[i * row.stride], i, largest); }, first_rank(),
      last_rank(k),
      [=](int rank, Key key) {
        values[row.at(k, rank)] = line[index_of(key) * row.stride];
        indices[row.at(k, rank)] = index_of(key);
      });
}
