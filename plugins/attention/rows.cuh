// The softmax of a warp's 16 consecutive queries of one head, with their bias, band and padding.
#pragma once
#include "bias.cuh"
#include "softmax.cuh"

struct Rows : Softmax {
  const Place& at;
  int first_row;
  const BIAS* bias[2];
  float2 factors[(D + 63) / 64];  // Each lane's two of every 64, for `store_levels`.

  __device__ Rows(const Problem& p, const Place& at) : at(at), first_row(at.row + threadIdx.x % 128 / 32 * 16) {
    for (int r = 0; r < 2; ++r) {
      const long long within = BIAS_HAS_ROWS ? min(row(r), p.queries - 1) : 0;
      bias[r] = p.bias.of(at.batch, at.head) + within * p.bias.row;
    }
#pragma unroll
    for (int x = 0; LEVELS && D % 16 == 0 && x < D; x += 64)
      factors[x / 64] = *reinterpret_cast<const float2*>(p.factors + at.head * D + min(x + 2 * lane(), D - 2));
  }

  __device__ int row(int r) const { return first_row + lane() / 4 + 8 * r; }

  template <int N>
  __device__ Bias<N> fetch_bias(const Problem& p, int first) const {
    Bias<N> found;
    found.fetch(p, bias, first);
    return found;
  }

  // Turns the scores of the keys from `first` on into weights that are not yet normalised.
  template <int N>
  __device__ void weigh(float (&s)[N], const Problem& p, int first, Bias<N> given) {
    const bool is_literal = PADDED && at.is_literal;
    if constexpr (MASK != NO_MASK) given.share_out(p), given.apply(s, p);
    if (is_literal) add_padding(s, p, first);
    else hide(s, p, first);
    exponentiate(s, p, MASK != NO_MASK || is_literal);
  }

  template <int N>
  __device__ void weigh(float (&s)[N], const Problem& p, int first) {
    weigh(s, p, first, fetch_bias<N>(p, first));
  }

  // Writes the rows from registers.
  template <int N>
  __device__ void write(const float (&out)[N], const Problem& p) const {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const int x = column_of(i) + lane() % 4 * 2;
      if (row(i / 2 % 2) < p.queries && x < D) write_two(p, at.batch, row(i / 2 % 2), at.head, x, out[i], out[i + 1]);
    }
  }

 private:
  // The lanes load 32 keys' padding together, and hand it round.
  template <int N>
  __device__ void add_padding(float (&s)[N], const Problem& p, int first) const {
    const int own = first + lane() % 4 * 2;
#pragma unroll
    for (int from = 0; from < N; from += 16) {
      const int key = first + 2 * from + lane();
      const float* padding = p.padding.of(at.batch, at.head) + key * p.padding.column;
      const float inside = key < p.keys ? padding[0] : -infinity();
      const float outside = BANDED && key < p.keys ? padding[p.padding.row] : -infinity();
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const int upper = n / 2 * 4 + n % 2, holder = lane() % 4 * 2 + column_of(upper);
        const float added = __shfl_sync(WHOLE_WARP, inside, holder);
        const float put = BANDED ? __shfl_sync(WHOLE_WARP, outside, holder) : 0;
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          const int i = from + upper + 2 * r, diagonal = row(r) - own;
          const bool is_inside = column_of(i) <= diagonal + p.high && (!WINDOWED || column_of(i) >= diagonal + p.low);
          s[i] = BANDED && !is_inside ? put : __fadd_rn(MASK == NO_MASK ? s[i] * p.scale : s[i], added);
        }
      }
    }
  }

  template <int N>
  __device__ void hide(float (&s)[N], const Problem& p, int first) const {
    const int own = first + lane() % 4 * 2, end = first + 2 * N;
    if (end > at.end || (BANDED && end - 1 > first_row + p.high)) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const int seen = BANDED ? min(at.end, row(i / 2 % 2) + p.high + 1) : at.end;
        if (column_of(i) >= seen - own) s[i] = -infinity();
      }
    }
    if ((PADDED && first < at.begin) || (WINDOWED && first < first_row + 15 + p.low)) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const int hidden = WINDOWED ? max(at.begin, row(i / 2 % 2) + p.low) : at.begin;
        if (column_of(i) < hidden - own) s[i] = -infinity();
      }
    }
  }
};
