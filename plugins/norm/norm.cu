// LayerNorm or RMS norm of x, or of x plus a residual. It reads each row once.
#include "rows.cuh"

KERNEL(THREADS)
norm_rows(const X* x, Rows of_x, const Residual* residual, Rows of_residual, Rows rows, Epilogue epilogue) {
  const Normaliser normaliser(epilogue);
  const int row = min(own_row(), rows.count - 1);
  const int first = HAS_RESIDUAL ? of_x.paired(row, rows) : row, second = of_residual.paired(row, rows);
#if __CUDA_ARCH__ >= 900
  // This kernel is too short to hide the next one's launch, so that starts before the wait.
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  pdl_wait();
  Part<X> a;
  Part<Residual> b;
  a.load(x, first);
  if constexpr (HAS_RESIDUAL) b.load(residual, second);
  float v[STEPS][PACK];
  EACH_PACK EACH_ELEMENT v[n][i] = HAS_RESIDUAL ? a.at(n, i) + b.at(n, i) : a.at(n, i);
  normaliser.finish(v, own_row() < rows.count);
}
