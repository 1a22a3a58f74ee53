// Adds up the parts of a product whose depth was split, always in the same order.
#include "gemm/product.cuh"

namespace tch_ops::gemm {

struct Parts {
  const void* sums;  // of accumulator type, as [part][batch][row][column], the columns rounded up to 4
  Output out;
  int64_t count;
};

namespace {

constexpr int kThreads = 256;

// A thread has four columns, and those along y share the parts.
template <class T>
__global__ __launch_bounds__(kThreads) void parts_kernel(const __grid_constant__ Parts p) {
  using Sums = Pack<Acc<T>, 4>;
  __shared__ Sums shares[kThreads];
  const Output& out = p.out;
  const uint32_t across = ceil_div(out.columns.count, 4), size = out.batches() * out.rows.count * across;
  const uint32_t own = blockIdx.x * blockDim.x + threadIdx.x;
  await_previous_kernel();
  Sums sums = {};
  auto add = [&](const Sums& more) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += more[i];
  };
#pragma unroll 4
  for (int part = threadIdx.y; own < size && part < p.count; part += blockDim.y)
    add(load<4>(static_cast<const Acc<T>*>(p.sums) + (int64_t(part) * size + own) * 4));
  shares[threadIdx.y * blockDim.x + threadIdx.x] = sums;
  __syncthreads();
  if (threadIdx.y > 0 || own >= size) return;
  for (int y = 1; y < blockDim.y; ++y) add(shares[y * blockDim.x + threadIdx.x]);

  Digits index{own};
  const int first = index.next(across) * 4, row = index.next(out.rows.count);
  const Place line = out.rows.place(row);
  const int64_t offset = out.batch_offset(out.batch, index.rest) + line.offset;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Place place = out.columns.place(first + i);
    if (first + i < out.columns.count && line.x + place.x < out.width)
      out.put<T>(offset + place.offset, out.finish.apply<T>(sums[i], index.rest, row, first + i));
  }
}

template <class T>
Error launch_parts(const Parts& p, const Target& target) {
  const int64_t size = p.out.batches() * p.out.rows.count * ceil_div(p.out.columns.count, 4);
  if (size > INT32_MAX / 4) return strdup("the result is too large to be added up from parts");
  int sharers = 1;
  while (sharers < 32 && 4 * sharers < p.count && size * sharers < 1024 * kProcessors) sharers *= 2;
  return launch<parts_kernel<T>>(target, ceil_div(size, kThreads / sharers),
                                 dim3(kThreads / sharers, sharers), 0, p);
}

}  // namespace

TCH_OPS_KERNEL(product_parts, Parts, launch_parts)

}  // namespace tch_ops::gemm
