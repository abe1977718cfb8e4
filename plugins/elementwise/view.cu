// Copies a tensor, for a view inside a plan, where the two cannot share their memory.

KERNEL(256) view(const uint4* x, uint4* y, int packs, int rest) {
  const int i = blockIdx.x * 256 + threadIdx.x;
  pdl_wait();
  if (i < packs) y[i] = x[i];
  for (int byte = 0; i == packs && byte < rest; ++byte) {
    reinterpret_cast<char*>(y + i)[byte] = reinterpret_cast<const char*>(x + i)[byte];
  }
}
