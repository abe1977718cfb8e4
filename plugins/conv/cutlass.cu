// Convolution with CUTLASS's implicit GEMM and our epilogue, for any GPU and any channel count.
// Tiling: a block takes PIXELS x FILTERS x 32, in four warps. Pipeline: CUTLASS's, with STAGES.
// Requires: CUTLASS's headers, FP16 and NHWC.
#include <cutlass/conv/kernel/default_conv2d_fprop.h>
#include <cutlass/epilogue/thread/linear_combination.h>

#include "problem.cuh"

using namespace cutlass;
using Layout = layout::TensorNHWC;
constexpr bool IS_TURING = __CUDA_ARCH__ < 800;
using Warp = gemm::GemmShape<PIXELS / 2, FILTERS / 2, 32>;
using Whole = typename conv::kernel::DefaultConv2dFprop<
    half_t, Layout, half_t, Layout, half_t, Layout, float, arch::OpClassTensorOp,
    platform::conditional<IS_TURING, arch::Sm75, arch::Sm80>::type, gemm::GemmShape<PIXELS, FILTERS, 32>, Warp,
    gemm::GemmShape<16, 8, IS_TURING ? 8 : 16>, epilogue::thread::LinearCombination<half_t, 8, float, float>,
    gemm::threadblock::GemmIdentityThreadblockSwizzle<>, STAGES, arch::OpMultiplyAdd,
    IS_OPTIMISED ? conv::IteratorAlgorithm::kOptimized : conv::IteratorAlgorithm::kAnalytic,
    conv::StrideSupport::kStrided, ALIGNMENT, ALIGNMENT>::Kernel;
using Product = Whole::Mma;

KERNEL(128) convolve(const __grid_constant__ Problem p) {
  __shared__ alignas(16) char memory[sizeof(Product::SharedStorage)];
  const Axis &y = p.y_axis, &x = p.x_axis;
  const conv::Conv2dProblemSize size(p.batch, y.size, x.size, p.channels, p.filters, y.filter, x.filter, y.out, x.out,
                                     y.pad, x.pad, y.stride, x.stride, y.dilation, x.dilation,
                                     conv::Mode::kCrossCorrelation);
  const int across = (p.filters + FILTERS - 1) / FILTERS, warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0);
  const int pixel = blockIdx.x / across * PIXELS, filter = blockIdx.x % across * FILTERS;

  const auto of_x = Product::IteratorA::getParams(size, Layout::packed(size.activation_extent()));
  const Product::IteratorB::Params of_weights(size, Layout::packed(size.filter_extent()));
  Product::IteratorA a(of_x, size, static_cast<const half_t*>(p.x), threadIdx.x, MatrixCoord(pixel, 0));
  Product::IteratorB b(of_weights, size, reinterpret_cast<const half_t*>(p.weights), threadIdx.x,
                       MatrixCoord(0, filter));
  Product product(*reinterpret_cast<Product::SharedStorage*>(memory), threadIdx.x, warp, lane());
  Product::FragmentC sums;
  sums.clear();
  product(y.filter * x.filter * ((p.channels + 31) / 32), sums, a, b, sums);

  // A warp's sums are 16x8 tiles, column after column.
#pragma unroll
  for (int i = 0; i < Product::FragmentC::kElements; i += 2) {
    const int row = pixel + warp % 2 * Warp::kM + i / 4 % (Warp::kM / 16) * 16 + i / 2 % 2 * 8 + lane() / 4;
    float v[2] = {sums[i], sums[i + 1]};
    const int own = filter + warp / 2 * Warp::kN + i / 4 / (Warp::kM / 16) * 8 + lane() % 4 * 2;
    if (row < p.pixels()) emit(v, p, row, own, p.filters, p.bias + own);
  }
}
