// Any other kernel at stride 1 in half precision, on tensor cores.
#include "common/mma.cuh"
#include "common/reduce.cuh"
#include "ops/depthwise/staging.cuh"

namespace tch_ops::depthwise {
namespace {

constexpr int kWarps = 4, kWeightWarps = 8, kMostShared = 96 * 1024;

struct Tiling {
  Stage window, grads;
  int height, width, planes, tiles_across, tiles_down, parts, result_pack;
  uint32_t tasks;
};

// Each row of the kernel is a banded matrix that multiplies the image's rows from the right. A block has one
// channel, and each warp a tile of `Side` x `Side` results.
template <class T, int Side>
__global__ __launch_bounds__(kWarps * 32, 5) void toeplitz_kernel(const __grid_constant__ Params p,
                                                                  const __grid_constant__ Tiling t) {
  constexpr int kDown = Side / 16, kAcross = Side / 8;
  const Turn turn(p);
  Digits block{blockIdx.x};
  const int channel = block.next(p.channels), lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const Image &source = p.source, &results = p.target;
  const int kh = p.y.kernel, kw = p.x.kernel, pair_pitch = kw + 2;
  T* tile = reinterpret_cast<T*>(dynamic_shared) + warp * t.window.plane_pitch;
  // Entry kx + 1 of a row holds taps kx and kx + 1, and the last entry zeros.
  auto* pairs = reinterpret_cast<uint32_t*>(dynamic_shared + kWarps * t.window.plane_pitch * sizeof(T));
  const SmallDivisor by_pitch(pair_pitch);
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < kh * pair_pitch; i += blockDim.x) {
    uint32_t ky = i;
    const int kx = by_pitch.split(ky) - 1;
    auto tap = [&](int kx) {
      return unsigned(kx) < unsigned(kw) ? p.flipped_weight<T>(channel, ky * kw + kx) : T(0.f);
    };
    pairs[i] = pair_of(tap(kx), tap(kx + 1));
  }
  const float bias = p.bias_of<T>(channel);
  __syncthreads();

  const Share share(t.tasks, block.rest, t.parts);
#pragma unroll 1
  for (uint32_t index = share.first + warp; index < share.end; index += kWarps) {
    Digits task{index};
    const int x = task.next(t.tiles_across) * Side, y = task.next(t.tiles_down) * Side;
    const int top = y - p.padding(p.y), origin = x - p.padding(p.x), left = max(origin, 0) & ~15;
    __syncwarp();
    if (index < share.first + kWarps || t.tiles_across * t.tiles_down > 1) t.window.clear(tile, 1, lane, 32);
    __syncwarp();
    t.window.copy(tile, source, task.rest, 1, channel, top, left, lane, 32);
    await_stage();
    __syncwarp();

    float sums[kDown][kAcross][4] = {};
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
          const auto pixels = load_matrices<false>(rows + (ky + 16 * m) * t.window.pitch * sizeof(T));
#pragma unroll
          for (int n = 0; n < kAcross; ++n) multiply_add<T>(sums[m][n], pixels, band[n + 1], band[n]);
        }
      }
    }

    bool is_spoilt = false;
    T* corner = settled(results.at<T>(task.rest, channel, y, x));
#pragma unroll
    for (int i = 0; i < kDown * kAcross * 2; ++i) {
      const int row = i / (2 * kAcross) * 16 + i % 2 * 8 + lane / 4,
                column = i / 2 % kAcross * 8 + lane % 4 * 2;
      const float* pair = sums[i / (2 * kAcross)][i / 2 % kAcross] + i % 2 * 2;
      is_spoilt |= isnan(pair[0] + pair[1]);
      const auto values = narrow<T>(Pack<float, 2>{pair[0] + bias, pair[1] + bias});
      if (!results.has(y + row, x + column)) continue;
      T* place = corner + row * results.row + column * results.column;
      if (t.result_pack > 1) {
        store(place, values);
      } else {
        place[0] = values[0];
        if (x + column + 1 < results.width) place[results.column] = values[1];
      }
    }
    // The zeros outside the band turn a pixel that is not finite into NaN for its whole row. Do such a tile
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
      corner[row * results.row + column * results.column] = T(sum);
    }
  }
}

// The taps that one block of the weight gradient has. Its window starts `slack` columns early, on a multiple
// of 8.
struct Chunks {
  static constexpr int kRows = 32, kWindow = 48;
  int down, across, width, slack;
};

// For each row of the kernel, a warp multiplies the transpose of 16 columns of the gradient with 48 of the
// input. The taps are the sums of that product's diagonals.
template <class T>
__global__ __launch_bounds__(kWeightWarps * 32,
                             2) void toeplitz_weights_kernel(const __grid_constant__ Params p,
                                                             const __grid_constant__ Tiling t,
                                                             Chunks chunks) {
  constexpr int kOwn = Chunks::kRows / kWeightWarps, kPairs = Chunks::kWindow / 16;
  const Turn turn(p);
  Digits block{blockIdx.x};
  const int channel = block.next(p.channels), lane = threadIdx.x % 32,
            warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  const int first_kx = block.next(chunks.across) * chunks.width,
            first_ky = block.next(chunks.down) * Chunks::kRows;
  const int kw = min(chunks.width, p.x.kernel - first_kx), kh = min(Chunks::kRows, p.y.kernel - first_ky);
  const bool sums_bias = warp == kWeightWarps - 1 && first_kx + first_ky == 0;
  T *grads = reinterpret_cast<T*>(dynamic_shared), *tile = grads + t.planes * t.grads.plane_pitch;

  float sums[kOwn][2 * kPairs][4] = {}, bias[4] = {};
  const Share share(t.tasks, block.rest, t.parts);
#pragma unroll 1
  for (uint32_t index = share.first; index < share.end; ++index) {
    Digits task{index};
    const int x = task.next(t.tiles_across) * t.width, y = task.next(t.tiles_down) * t.height;
    const int64_t sample = int64_t(task.rest) * t.planes;
    const int planes = min(p.batch - sample, int64_t(t.planes));
    const int top = y + first_ky - p.y.padding, left = x + first_kx - p.x.padding - chunks.slack;
    if (index == share.first || t.tiles_across * t.tiles_down > 1) {
      t.grads.clear(grads, t.planes, threadIdx.x, blockDim.x);
      t.window.clear(tile, t.planes, threadIdx.x, blockDim.x);
      __syncthreads();
    }
    t.grads.copy(grads, p.target, sample, planes, channel, y, x, threadIdx.x, blockDim.x);
    t.window.copy(tile, p.source, sample, planes, channel, top, left, threadIdx.x, blockDim.x);
    await_stage();
    __syncthreads();
#pragma unroll 1
    for (int row = 0; row < min(t.height, p.target.height - y); row += 16) {
#pragma unroll 1
      for (int column = 0; column < min(t.width, p.target.width - x); column += 16) {
        uint32_t a =
            shared_address(grads + (row + lane / 16 * 8 + lane % 8) * t.grads.pitch + column + (lane & 8));
        uint32_t b =
            shared_address(tile + (row + warp + lane % 16) * t.window.pitch + column + lane / 16 * 8);
        // Products that lie wholly in the padding, or beside the taps, are skipped.
        uint32_t needed = 0;
#pragma unroll
        for (int i = 0; i < kOwn * kPairs; ++i) {
          const int ky = warp + i / kPairs * kWeightWarps, start = i % kPairs * 16;
          const bool has_rows = ky < kh && unsigned(top + row + ky + 15) < unsigned(p.source.height + 15);
          needed |= (has_rows && start < 15 + chunks.slack + kw &&
                     unsigned(left + column + start + 15) < unsigned(p.source.width + 15))
                    << i;
        }
#pragma unroll 1
        for (int plane = 0; plane < planes;
             ++plane, a += t.grads.plane_pitch * sizeof(T), b += t.window.plane_pitch * sizeof(T)) {
          const auto grad = load_matrices<true>(a);
          if (sums_bias) multiply_add<T>(bias, grad, pair_of(T(1.f), T(1.f)), pair_of(T(1.f), T(1.f)));
#pragma unroll
          for (int i = 0; i < kOwn * kPairs; ++i) {
            if (!(needed >> i & 1)) continue;
            const auto pixels = load_matrices<true>(
                b + (i / kPairs * kWeightWarps * t.window.pitch + i % kPairs * 16) * sizeof(T));
            multiply_add<T>(sums[i / kPairs][i % kPairs * 2], grad, pixels[0], pixels[1]);
            multiply_add<T>(sums[i / kPairs][i % kPairs * 2 + 1], grad, pixels[2], pixels[3]);
          }
        }
      }
    }
    __syncthreads();
  }

  float* partials = p.partials_of<float>(block.rest, channel);
  float* product = reinterpret_cast<float*>(dynamic_shared) + warp * 16 * Chunks::kWindow;
#pragma unroll
  for (int own = 0; own < kOwn; ++own) {
    const int ky = warp + own * kWeightWarps;
    if (ky >= kh) break;
#pragma unroll
    for (int i = 0; i < 2 * kPairs * 4; ++i)
      product[(lane / 4 + i % 4 / 2 * 8) * Chunks::kWindow + i / 4 * 8 + lane % 4 * 2 + i % 2] =
          sums[own][i / 4][i % 4];
    __syncwarp();
    if (lane < kw) {
      float sum = 0;
      for (int i = 0; i < 16; ++i) sum += product[i * (Chunks::kWindow + 1) + chunks.slack + lane];
      partials[(first_ky + ky) * p.x.kernel + first_kx + lane] = sum;
    }
    __syncwarp();
  }
  if (!sums_bias) return;
  const float total = warp_sum(lane % 4 == 0 ? bias[0] + bias[2] : 0.f);
  if (lane == 0) partials[p.taps()] = total;
}

// Eight more columns keep the rows of a matrix on different banks.
Stage stage_of(int rows, int columns, int pack) {
  return {rows, columns, columns + 8, rows * (columns + 8), pack};
}

}  // namespace

template <class T>
Attempt try_toeplitz(const Params& p, const Target& target, int& parts) {
  const Image& results = p.target;
  if (std::max(p.y.kernel, p.x.kernel) > 256) return {};
  const int side = std::min(results.height, results.width) <= 16 ? 16 : 32;
  Tiling t{};
  t.height = t.width = side, t.planes = 1;
  Chunks chunks{};
  size_t shared;
  if (p.pass == Pass::WeightGradient) {
    chunks.slack = (8 - p.x.padding % 8) % 8;
    chunks.width = p.x.kernel + chunks.slack <= 32 ? p.x.kernel : 24;
    chunks.down = ceil_div(p.y.kernel, Chunks::kRows), chunks.across = ceil_div(p.x.kernel, chunks.width);
    t.grads = stage_of(side, side, p.target.pack<T>());
    t.window = stage_of(side + std::min(p.y.kernel, +Chunks::kRows) - 1,
                        side + round_up(chunks.width + chunks.slack - 1, 16), p.source.pack<T>());
    const int plane_bytes = (t.grads.plane_pitch + t.window.plane_pitch) * sizeof(T);
    t.planes = even_piece(p.batch, kMostShared / plane_bytes);
    shared = std::max<size_t>(t.planes * plane_bytes, kWeightWarps * 16 * Chunks::kWindow * sizeof(float));
  } else {
    t.window =
        stage_of(side + p.y.kernel - 1, round_up(std::min(p.source.width, side + p.x.kernel - 1 + 15), 16),
                 p.source.pack<T>());
    t.result_pack = results.pack<T>();
    shared = kWarps * t.window.plane_pitch * sizeof(T) + p.y.kernel * (p.x.kernel + 2) * sizeof(uint32_t);
  }
  t.tiles_down = ceil_div(results.height, side), t.tiles_across = ceil_div(results.width, side);
  const int64_t tasks = ceil_div(p.batch, t.planes) * t.tiles_down * t.tiles_across;
  if (shared > kMostShared || tasks > INT32_MAX) return {};
  t.tasks = tasks;

  if (p.pass == Pass::WeightGradient) {
    const int64_t groups = int64_t(p.channels) * chunks.down * chunks.across;
    parts = t.parts = p.parts(tasks, groups, 2 * kProcessors, 4);
    return launch<toeplitz_weights_kernel<T>>(target, groups * parts, kWeightWarps * 32, shared, p, t,
                                              chunks);
  }
  t.parts = p.parts(ceil_div(tasks, kWarps), p.channels, 5 * kProcessors, 6);
  const int64_t blocks = int64_t(p.channels) * t.parts;
  return side == 16 ? launch<toeplitz_kernel<T, 16>>(target, blocks, kWarps * 32, shared, p, t)
                    : launch<toeplitz_kernel<T, 32>>(target, blocks, kWarps * 32, shared, p, t);
}

template Attempt try_toeplitz<__half>(const Params&, const Target&, int&);
template Attempt try_toeplitz<__nv_bfloat16>(const Params&, const Target&, int&);

}  // namespace tch_ops::depthwise
