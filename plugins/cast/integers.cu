// Extends each integer of FROM bytes by its sign or by zeros, and keeps the low TO bytes.

template <int BYTES> struct Word;
template <> struct Word<1> {
  unsigned char bits;
};
template <> struct Word<2> {
  unsigned short bits;
};
template <> struct Word<4> {
  unsigned bits;
};
template <> struct Word<8> {
  unsigned long long bits;
};

KERNEL(256) cast_integers(const Word<FROM>* x, Word<TO>* y, int size) {
  constexpr unsigned long long SIGN = SIGNED ? 1ull << (8 * FROM - 1) : 0;
  const long long i = blockIdx.x * 256ll + threadIdx.x;
  if (i < size) y[i].bits = (x[i].bits ^ SIGN) - SIGN;
}
