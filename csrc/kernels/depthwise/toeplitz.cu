// Depthwise kernels of any size at stride 1, in halves, as Toeplitz matrices on the tensor cores.
//
// Tile:   16 x 16 or 32 x 32 results of one channel, for each warp. In wgrad, a block has up to 32 x 32 taps.
// Loads:  Each warp stages its own window by cp.async. In wgrad, all threads stage the windows of several
//         samples.
// Math:   mma.sync, for each row of the kernel.
// Shared: The windows and the channel's weights, up to 96 KB.
// Bound:  ldmatrix and the tensor cores for large kernels, and the staging for small ones and for NHWC.
#include "common/reduce.cuh"
#include "kernels/depthwise/staging.cuh"
#include "ptx/mma.cuh"

namespace tch_ops::depthwise {
namespace {

constexpr int kWarps = kToeplitzWarps, kWgradWarps = kToeplitzWgradWarps;
using Tiling = ToeplitzTiling;

// Each row of the kernel is a banded matrix that multiplies the image's rows from the right. A block has one
// channel, and each warp a tile of `Side` x `Side` results.
template <class T, int Side>
__global__ __launch_bounds__(kWarps * 32, 5) void toeplitz_kernel(const __grid_constant__ Conv p,
                                                                  const __grid_constant__ Tiling t) {
  constexpr int kDown = Side / 16, kAcross = Side / 8;
  const PairedStart paired(p);
  Digits block{blockIdx.x};
  const int channel = block.next(p.channels), lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const Image &source = p.source, &results = p.target;
  const int kh = p.y.kernel, kw = p.x.kernel, pair_pitch = kw + 2;
  T* tile = reinterpret_cast<T*>(dynamic_shared) + warp * t.window.plane_pitch;
  // Entry kx + 1 of a row holds taps kx and kx + 1, and the last entry zeros.
  auto* pairs = reinterpret_cast<uint32_t*>(dynamic_shared + kWarps * t.window.plane_pitch * sizeof(T));
  const Divisor by_pitch = Divisor::of_small(pair_pitch);
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < kh * pair_pitch; i += blockDim.x) {
    uint32_t ky = i;
    const int kx = by_pitch.divmod(ky) - 1;
    auto tap = [&](int kx) {
      return unsigned(kx) < unsigned(kw) ? p.flipped_weight<T>(channel, ky * kw + kx) : T(0.f);
    };
    pairs[i] = pair_of(tap(kx), tap(kx + 1));
  }
  const float bias = bias_of<T>(p, channel);
  __syncthreads();

  const Share share(t.tasks, block.rest, p.splits);
#pragma unroll 1
  for (uint32_t index = share.first + warp; index < share.end; index += kWarps) {
    Digits task{index};
    const int x = task.next(t.tiles_across) * Side, y = task.next(t.tiles_down) * Side;
    const int top = y - p.padding(p.y), origin = x - p.padding(p.x), left = max(origin, 0) & ~15;
    __syncwarp();
    const bool is_inside =
        top >= 0 && top + t.window.rows <= source.height && left + t.window.columns <= source.width;
    if (!is_inside && (index < share.first + kWarps || t.tiles_across * t.tiles_down > 1))
      clear_stage(t.window, tile, 1, lane, 32);
    __syncwarp();
    copy_stage(t.window, tile, source, task.rest, 1, channel, top, left, lane, 32);
    await_stage();
    __syncwarp();

    float accumulators[kDown][kAcross][4] = {};
    const int first_ky = max(0, 1 - Side - top), end_ky = min(kh, source.height - top);
#pragma unroll 1
    for (int start = left; start < min(source.width, origin + Side + kw - 1); start += 16) {
      // A band is constant along its diagonals, so neighbouring fragments share their registers.
      int entries[kAcross + 1];
#pragma unroll
      for (int i = 0; i <= kAcross; ++i)
        entries[i] =
            min(unsigned(start + lane % 4 * 2 + 8 - origin - lane / 4 - 8 * i + 1), unsigned(kw + 1));
      const uint32_t rows = shared_address(tile + lane % 16 * t.window.pitch + start - left + lane / 16 * 8);
#pragma unroll 2
      for (int ky = first_ky; ky < end_ky; ++ky) {
        uint32_t band[kAcross + 1];
#pragma unroll
        for (int i = 0; i <= kAcross; ++i) band[i] = pairs[ky * pair_pitch + entries[i]];
#pragma unroll
        for (int m = 0; m < kDown; ++m) {
          const auto pixels = ldmatrix<false>(rows + (ky + 16 * m) * t.window.pitch * sizeof(T));
#pragma unroll
          for (int n = 0; n < kAcross; ++n) mma<T>(accumulators[m][n], pixels, band[n + 1], band[n]);
        }
      }
    }

    bool is_spoilt = false;
    const auto affine = affine_of<T>(p.norm, channel);
    auto result = [&, shift = affine(bias)](float sum) { return sum * affine.scale + shift; };
    T* corner = settled(results.at<T>(task.rest, channel, y, x));
    auto row_of = [&](int i) { return i / (2 * kAcross) * 16 + i % 2 * 8 + lane / 4; };
    auto pair_at = [&](int i) {
      const float* pair = accumulators[i / (2 * kAcross)][i / 2 % kAcross] + i % 2 * 2;
      is_spoilt |= isnan(pair[0] + pair[1]);
      return Vector<float, 2>{result(pair[0]), result(pair[1])};
    };
    if (t.result_vector >= 4 && p.ending.is_empty()) {
      // Neighbouring lanes trade pairs, so that a store writes whole sectors.
#pragma unroll
      for (int i = 0; i < kDown * kAcross * 2; ++i) {
        if (i % 4 >= 2) continue;
        const auto low = narrow<T>(pair_at(i)), high = narrow<T>(pair_at(i + 2));
        const uint32_t near = pair_of(low[0], low[1]), far = pair_of(high[0], high[1]),
                       got = __shfl_xor_sync(kAllLanes, lane % 2 ? near : far, 1);
        const int column = (i / 2 % kAcross + lane % 2) * 8 + lane % 4 / 2 * 4;
        store_if(results.has(y + row_of(i), x + column),
                 reinterpret_cast<uint32_t*>(corner + row_of(i) * results.row + column),
                 Vector<uint32_t, 2>{lane % 2 ? got : near, lane % 2 ? far : got});
      }
    } else {
      with_ending<T>(p.ending, [&](auto put) {
#pragma unroll
        for (int i = 0; i < kDown * kAcross * 2; ++i) {
          const int column = i / 2 % kAcross * 8 + lane % 4 * 2;
          const auto pair = pair_at(i);
          const bool is_present = results.has(y + row_of(i), x + column);
          T* place = corner + row_of(i) * results.row + column;
          if (t.result_vector > 1) {
            put(is_present, place, pair);
          } else {
            put(is_present, place, Vector<float, 1>{pair[0]});
            put(is_present && x + column + 1 < results.width, place + 1, Vector<float, 1>{pair[1]});
          }
        }
      });
    }
    // The zeros outside the band start a pixel that is not finite into NaN for its whole row. Do such a tile
    // again.
    if (!__any_sync(kAllLanes, is_spoilt)) continue;
    __syncwarp();
#pragma unroll 1
    for (int i = lane; i < Side * Side; i += 32) {
      const int row = i / Side, column = i % Side;
      if (!results.has(y + row, x + column)) continue;
      float sum = bias;
      for (int ky = first_ky; ky < end_ky; ++ky) {
#pragma unroll 1
        for (int kx = max(0, -origin - column); kx < min(kw, source.width - origin - column); ++kx) {
          sum += widen(reinterpret_cast<const T*>(pairs + ky * pair_pitch + kx + 1)[0]) *
                 widen(tile[(row + ky) * t.window.pitch + origin + column + kx - left]);
        }
      }
      call_store_ended<T, 1>(p.ending, corner + row * results.row + column, {affine(sum)});
    }
  }
}

// For each row of the kernel, a warp multiplies the transpose of 16 columns of the gradient with 48 of the
// input. The taps are the sums of that product's diagonals.
template <class T>
__global__ __launch_bounds__(kWgradWarps * 32,
                             2) void toeplitz_wgrad_kernel(const __grid_constant__ Conv p,
                                                           const __grid_constant__ Tiling t) {
  constexpr int kOwn = kChunkRows / kWgradWarps, kPairs = kChunkWindow / 16;
  const PairedStart paired(p);
  Digits block{blockIdx.x};
  const int channel = block.next(p.channels), lane = threadIdx.x % 32,
            own_warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  // With few rows of taps, the spare warps share the columns.
  const int row_warps = kWgradWarps / t.sharers, warp = own_warp % row_warps, sharer = own_warp / row_warps;
  const int first_kx = block.next(t.chunks_across) * t.chunk_width,
            first_ky = block.next(t.chunks_down) * kChunkRows;
  const int kw = min(t.chunk_width, p.x.kernel - first_kx), kh = min(kChunkRows, p.y.kernel - first_ky);
  const bool sums_bias = warp == row_warps - 1 && first_kx + first_ky == 0;
  T *grads = reinterpret_cast<T*>(dynamic_shared), *tile = grads + t.planes * t.grads.plane_pitch;

  float accumulators[kOwn][2 * kPairs][4] = {}, bias[4] = {};
  const Share share(t.tasks, block.rest, p.splits);
#pragma unroll 1
  for (uint32_t index = share.first; index < share.end; ++index) {
    Digits task{index};
    const int x = task.next(t.tiles_across) * t.grads.columns, y = task.next(t.tiles_down) * t.side;
    const int64_t sample = int64_t(task.rest) * t.planes;
    const int planes = min(p.batch - sample, int64_t(t.planes));
    const int top = y + first_ky - p.y.padding, left = x + first_kx - p.x.padding - t.slack;
    if (index == share.first || t.tiles_across * t.tiles_down > 1) {
      clear_stage(t.grads, grads, t.planes, threadIdx.x, blockDim.x);
      clear_stage(t.window, tile, t.planes, threadIdx.x, blockDim.x);
      __syncthreads();
    }
    copy_stage(t.grads, grads, p.target, sample, planes, channel, y, x, threadIdx.x, blockDim.x);
    copy_stage(t.window, tile, p.source, sample, planes, channel, top, left, threadIdx.x, blockDim.x);
    await_stage();
    __syncthreads();
#pragma unroll 1
    for (int row = 0; row < min(t.side, p.target.height - y); row += 16) {
#pragma unroll 1
      for (int column = sharer * 16; column < min(t.grads.columns, p.target.width - x);
           column += t.sharers * 16) {
        uint32_t a =
            shared_address(grads + (row + lane / 16 * 8 + lane % 8) * t.grads.pitch + column + (lane & 8));
        uint32_t b =
            shared_address(tile + (row + warp + lane % 16) * t.window.pitch + column + lane / 16 * 8);
        // `multiply(add)` calls `add` with each row of taps and each 16 columns that it wants.
        auto for_planes = [&](auto multiply) {
#pragma unroll 2
          for (int plane = 0; plane < planes;
               ++plane, a += t.grads.plane_pitch * sizeof(T), b += t.window.plane_pitch * sizeof(T)) {
            const auto grad = ldmatrix<true>(a);
            if (sums_bias) mma<T>(bias, grad, pair_of(T(1.f), T(1.f)), pair_of(T(1.f), T(1.f)));
            multiply([&](int own, int pair) {
              const auto pixels =
                  ldmatrix<true>(b + (own * kWgradWarps * t.window.pitch + pair * 16) * sizeof(T));
              mma<T>(accumulators[own][pair * 2], grad, pixels[0], pixels[1]);
              mma<T>(accumulators[own][pair * 2 + 1], grad, pixels[2], pixels[3]);
            });
          }
        };
        // A small kernel needs few of the products, and asking for each would take longer than making them.
        if (kh <= 2 * kWgradWarps && t.slack + kw <= 17 && t.slack + kw > 1 && warp < kh) {
          if (warp + kWgradWarps < kh) {
            for_planes([&](auto add) { add(0, 0), add(0, 1), add(1, 0), add(1, 1); });
          } else {
            for_planes([&](auto add) { add(0, 0), add(0, 1); });
          }
          continue;
        }
        // Products that lie wholly in the padding, or beside the taps, are skipped.
        uint32_t needed = 0;
#pragma unroll
        for (int i = 0; i < kOwn * kPairs; ++i) {
          const int ky = warp + i / kPairs * kWgradWarps, start = i % kPairs * 16;
          const bool has_rows = ky < kh && unsigned(top + row + ky + 15) < unsigned(p.source.height + 15);
          needed |= (has_rows && start < 15 + t.slack + kw &&
                     unsigned(left + column + start + 15) < unsigned(p.source.width + 15))
                    << i;
        }
        if (!needed && !sums_bias) continue;
        for_planes([&](auto add) {
#pragma unroll
          for (int i = 0; i < kOwn * kPairs; ++i) {
            if (needed >> i & 1) add(i / kPairs, i % kPairs);
          }
        });
      }
    }
    __syncthreads();
  }

  float* partials = p.partials_of<float>(block.rest, channel);
  constexpr int kProduct = 16 * kChunkWindow;
  float* product = reinterpret_cast<float*>(dynamic_shared) + own_warp * kProduct;
  // Calls `use(product)` with that of each sharer, in the first of them.
  auto for_sharers = [&](auto use) {
    __syncthreads();
    for (int other = 0; other < t.sharers && sharer == 0; ++other)
      use(product + other * row_warps * kProduct);
    __syncthreads();
  };
#pragma unroll
  for (int own = 0; own < kOwn; ++own) {
    const int ky = warp + own * kWgradWarps;
    if (own * kWgradWarps >= kh) break;
#pragma unroll
    for (int i = 0; i < 2 * kPairs * 4; ++i)
      product[(lane / 4 + i % 4 / 2 * 8) * kChunkWindow + i / 4 * 8 + lane % 4 * 2 + i % 2] =
          accumulators[own][i / 4][i % 4];
    float sum = 0;
    for_sharers([&](const float* terms) {
      for (int i = 0; i < 16 && lane < kw; ++i) sum += terms[i * (kChunkWindow + 1) + t.slack + lane];
    });
    if (sharer == 0 && ky < kh && lane < kw) partials[(first_ky + ky) * p.x.kernel + first_kx + lane] = sum;
  }
  product[lane] = lane % 4 == 0 ? bias[0] + bias[2] : 0.f;
  float total = 0;
  for_sharers([&](const float* terms) { total += terms[lane]; });
  total = warp_sum(total);
  if (sums_bias && sharer == 0 && lane == 0) partials[p.taps()] = total;
}

template <class T>
Error launch_toeplitz(const ToeplitzParams& p, const Target& target) {
  if constexpr (sizeof(T) == 2) {
    if (p.conv.pass == Pass::Wgrad)
      return launch_grid<toeplitz_wgrad_kernel<T>>(target, p.grid, p.conv, p.tiling);
    if (p.tiling.side == 16) return launch_grid<toeplitz_kernel<T, 16>>(target, p.grid, p.conv, p.tiling);
    if (p.tiling.side == 32) return launch_grid<toeplitz_kernel<T, 32>>(target, p.grid, p.conv, p.tiling);
  }
  return no_instantiation();
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(depthwise_toeplitz, ToeplitzParams, launch_toeplitz)

}  // namespace tch_ops::depthwise
