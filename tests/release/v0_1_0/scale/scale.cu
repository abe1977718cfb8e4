KERNEL(256) scale(const T* x, T* y, int size, float factor) {
  const int i = blockIdx.x * 256 + threadIdx.x;
  if (i < size) store(y[i], widen(x[i]) * factor);
}
