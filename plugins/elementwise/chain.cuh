// What a generated chain is made of: its arguments, its loads and stores, and operations.py's table.
#pragma once
#include "alarm.cuh"
#include "common.cuh"

#define EACH(lanes) _Pragma("unroll") for (int l = 0; l < lanes; ++l)
#define REPEAT(times) _Pragma("unroll") for (int r = 0; r < times; ++r)
#define INLINE __device__ __forceinline__

struct Span {
  void* data;
  unsigned size;
};

template <int TENSORS, int SIZES, int PARTS>
struct ArgumentsOf {
  void* data[TENSORS];
  unsigned elements[TENSORS];
  int sizes[SIZES];
  unsigned ends[PARTS];  // Of each part's blocks.

  INLINE Span tensor(int n) const { return {data[n], elements[n]}; }
};

// `Held` is the type in registers, and `Bits` one in which integers wrap around.
template <class T> struct Traits {
  using Held = T;
  using Bits = unsigned;
  static constexpr bool IS_FLOAT = false, IS_REDUCED = false;
};
template <> struct Traits<long long> : Traits<int> {
  using Held = long long;
  using Bits = unsigned long long;
};
template <> struct Traits<float> {
  using Held = float;
  using Bits = float;
  static constexpr bool IS_FLOAT = true, IS_REDUCED = false;
};
template <> struct Traits<Half> : Traits<float> {
  static constexpr bool IS_REDUCED = true;
};
template <> struct Traits<BFloat> : Traits<Half> {};

template <class T> INLINE T get(T x) { return x; }
INLINE float get(Half x) { return upcast(x); }
INLINE float get(BFloat x) { return upcast(x); }
template <class T> INLINE void put(T& target, T x) { target = x; }
INLINE void put(Half& target, float x) { store(target, x); }
INLINE void put(BFloat& target, float x) {
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(target.bits) : "f"(x));
#else
  store(target, x);
#endif
}

INLINE unsigned pieces(unsigned size, unsigned each) { return (size + each - 1) / each; }

// Takes the lowest digit off a number.
INLINE unsigned next(unsigned& rest, unsigned base) {
  const unsigned digit = rest % base;
  rest /= base;
  return digit;
}

INLINE bool check(bool holds, Alarm alarm) {
  if (!holds) alarm.raise();
  return holds;
}

template <int BYTES> struct Word {
  using Type = uint4;
};
template <> struct Word<8> {
  using Type = uint2;
};
template <> struct Word<4> {
  using Type = unsigned;
};
template <> struct Word<2> {
  using Type = unsigned short;
};
template <> struct Word<1> {
  using Type = unsigned char;
};

// A thread's run of elements, which moves in words of up to 16 bytes.
template <class T, int N>
union Run {
  using Type = typename Word<sizeof(T) * N>::Type;
  static constexpr int WORDS = sizeof(T) * N / sizeof(Type);
  Type words[WORDS];
  T at[N];
};

template <class T>
INLINE T read(Span x, unsigned offset, bool guard) {
  T value{};
  if (guard && offset < x.size) value = static_cast<const T*>(x.data)[offset];
  return value;
}

// N divides the offset if ALIGNED, and the tensor's size if WHOLE.
template <class T, int N, bool ALIGNED, bool WHOLE>
INLINE Run<T, N> read(Span x, unsigned offset, bool guard) {
  Run<T, N> run{};
  if (guard && (ALIGNED || offset % N == 0) && offset < x.size / N * N) {
    const auto words = reinterpret_cast<const typename Run<T, N>::Type*>(static_cast<const T*>(x.data) + offset);
    EACH(run.WORDS) run.words[l] = words[l];
  } else if (!(ALIGNED && WHOLE)) {
    EACH(N) run.at[l] = read<T>(x, offset + l, guard);
  }
  return run;
}

template <bool ALIGNED, class T, int N>
INLINE void write(Span y, unsigned offset, int count, const Run<T, N>& run) {
  T* const target = static_cast<T*>(y.data) + offset;
  if (count == N && (ALIGNED || offset % N == 0)) {
    if (offset >= y.size / N * N) return;
    EACH(run.WORDS) reinterpret_cast<typename Run<T, N>::Type*>(target)[l] = run.words[l];
  } else {
    EACH(N) if (l < count && offset + l < y.size) target[l] = run.at[l];
  }
}

// T is the node's type. Where that has 16 bits, a faster function will do if it is as accurate.
#define OPERATION(name, ...)                                                     \
  template <class T, class H = typename Traits<T>::Held, class B = typename Traits<T>::Bits, \
            bool FLOAT = Traits<T>::IS_FLOAT, bool REDUCED = Traits<T>::IS_REDUCED>          \
  INLINE auto name(__VA_ARGS__)
#define X typename Traits<T>::Held

OPERATION(Add, X a, X b) { return H(B(a) + B(b)); }
OPERATION(Sub, X a, X b) { return H(B(a) - B(b)); }
OPERATION(Mul, X a, X b) {
  if constexpr (FLOAT && !REDUCED) return __fmul_rn(a, b);  // It is never fused with a sum.
  else return H(B(a) * B(b));
}
OPERATION(Div, X a, X b) {
  if constexpr (REDUCED) {
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  } else {
    return H(FLOAT || b != 0 ? a / b : 0);
  }
}
OPERATION(Fmod, X a, X b) {
  if constexpr (FLOAT) return fmodf(a, b);
  else return H(b ? a % b : 0);
}
OPERATION(Mod, X a, X b) {
  const H rest = Fmod<T>(a, b);
  return H(rest && (rest < H(1)) != (b < H(1)) ? rest + b : rest);
}
OPERATION(Quotient, X a, X b) { return H(b ? B(a) / B(b) : 0); }
OPERATION(Pow, X a, X b) { return powf(a, b); }
OPERATION(Min, X a, X b) { return a < b || a != a ? a : b; }
OPERATION(Max, X a, X b) { return a > b || a != a ? a : b; }
OPERATION(Neg, X a) { return H(-B(a)); }
OPERATION(Abs, X a) {
  if constexpr (FLOAT) return fabsf(a);
  else return a > 0 ? a : T(-1) > 0 ? a : Neg<T>(a);
}
OPERATION(Sign, X a) { return H(a > 0 ? 1 : a == 0 || a != a ? a : -1); }
OPERATION(Floor, X a) { return floorf(a); }
OPERATION(Ceil, X a) { return ceilf(a); }
OPERATION(Round, X a) { return rintf(a); }
OPERATION(Sqrt, X a) { return sqrtf(a); }
OPERATION(Exp, X a) { return REDUCED ? __expf(a) : expf(a); }
OPERATION(Log, X a) { return logf(a); }
OPERATION(Sin, X a) { return sinf(a); }
OPERATION(Cos, X a) { return cosf(a); }
OPERATION(Tanh, X a) {
  if constexpr (REDUCED) asm("tanh.approx.f32 %0, %0;" : "+f"(a));
  return REDUCED ? a : tanhf(a);
}
OPERATION(Erf, X a) { return erff(a); }
OPERATION(Sigmoid, X a) { return REDUCED ? __fdividef(1, 1 + __expf(-a)) : 1 / (1 + expf(-a)); }
OPERATION(Softplus, X a) { return Max<T>(a, 0) + log1pf(expf(-fabsf(a))); }
OPERATION(Equal, X a, X b) { return a == b; }
OPERATION(Less, X a, X b) { return a < b; }
OPERATION(LessOrEqual, X a, X b) { return a <= b; }
OPERATION(And, X a, X b) { return H(a & b); }
OPERATION(Or, X a, X b) { return H(a | b); }
OPERATION(Xor, X a, X b) { return H(a ^ b); }
OPERATION(Not, X a) { return H(B(a) ^ B(H(-1))); }
OPERATION(Where, bool condition, X a, X b) { return condition ? a : b; }
#undef X

template <class T, class From>
INLINE auto Cast(From x) {
  if constexpr (Traits<T>::IS_FLOAT) {
    T rounded;
    put(rounded, float(x));
    return get(rounded);
  } else if constexpr (Traits<From>::IS_FLOAT && sizeof(T) == 1 && T(2) != T(1)) {
    return T(int(x));
  } else {
    return T(x);
  }
}

INLINE void* exchange() {
  __shared__ long long room[256 * 4];  // A run holds at most 32 bytes.
  return room;
}

// A thread's N running results of a reduction.
template <class T, int N, class Fold>
struct Reduction {
  T at[N];

  INLINE Reduction() { EACH(N) at[l] = Fold::start(); }
  INLINE void add(int lane, T x) { at[lane] = Fold::of(at[lane], x); }

  // Gives each of GROUP threads, STRIDE apart, the results of them all. The whole block calls it.
  template <int GROUP, int STRIDE>
  INLINE void share() {
    constexpr int END = GROUP * STRIDE, APART = STRIDE > 32 ? STRIDE : 32;
    for (int other = STRIDE; other < END && other < 32; other *= 2) {
      EACH(N) add(l, __shfl_xor_sync(WHOLE_WARP, at[l], other));
    }
    if constexpr (END > APART) {
      static_assert(sizeof(at) <= 32);
      T* const all = static_cast<T*>(exchange());
      const int first = threadIdx.x / END * END + threadIdx.x % APART;
      __syncthreads();
      EACH(N) all[l * 256 + threadIdx.x] = at[l], at[l] = Fold::start();
      __syncthreads();
      for (int other = 0; other < END; other += APART) EACH(N) add(l, all[l * 256 + first + other]);
    }
  }
};

template <class T>
INLINE T greatest() {
  if constexpr (Traits<T>::IS_FLOAT) return infinity();
  else return T(typename Traits<T>::Bits(-1) >> 1);
}

#define REDUCTION(name, fold, first)                      \
  template <class T>                                      \
  struct name##Fold {                                     \
    static INLINE T start() { return first; }             \
    static INLINE T of(T a, T b) { return fold<T>(a, b); } \
  };                                                      \
  template <class T, int N>                               \
  using name = Reduction<T, N, name##Fold<T>>;

REDUCTION(ReduceSum, Add, 0)
REDUCTION(ReduceMax, Max, -greatest<T>() - 1)
REDUCTION(ReduceMin, Min, greatest<T>())
