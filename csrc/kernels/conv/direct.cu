// The direct convolution and its dgrad, for few channels or filters in a group. In dgrad, each of the pixels
// between two strides is a *phase*, with filters of its own. A first launch packs the weights as mma
// fragments.
//
// Tile:   Up to 512 output pixels (M) and 128 filters (N) of up to four bundles. K is a slab's chunks times
//         the taps.
// Loads:  All threads stage the patch under the tile once, and every tap reads it. Weights come straight from
//         L1.
// Math:   Eight warps with mma.sync, each with 64 pixels and 8, 16 or 32 filters.
// Shared: Two stages of the patch, up to 44 KB each, and tables of offsets. At the end, any sums.
// Bound:  ldmatrix, since each fragment of pixels meets few filters; for a stem, the stores.
#include "epilogue/ending.cuh"
#include "epilogue/moments.cuh"
#include "kernels/conv/patch.cuh"

namespace tch_ops::conv {

namespace {

constexpr int kMTiles = kWarpPixels / 16, kNoFilter = 1 << 30;

struct Filter {
  int group, within, y, x;  // y is `kNoFilter` if it only fills a tile

  __device__ Filter(const DirectParams& p, int bundle, int index) {
    const Division& d = p.division;
    Digits digits{uint32_t(index)};
    within = digits.next(d.group_filters), group = bundle * d.bundle_groups + digits.next(d.bundle_groups);
    x = digits.next(p.phases[1]), y = group < d.groups && digits.rest < p.phases[0] ? digits.rest : kNoFilter;
  }

  __device__ int channel(const DirectParams& p) const { return group * p.division.group_filters + within; }

  template <class T>
  __device__ float bias(const DirectParams& p) const {
    return p.bias && y != kNoFilter ? widen(static_cast<const T*>(p.bias)[channel(p)]) : 0;
  }

  // Those of its first channel, or null if the tap does not belong to its phase.
  template <class T>
  __device__ const T* weights(const DirectParams& p, int tap) const {
    const int row = p.first_tap[0] + y - tap / p.division.taps[1] * p.tap_pace[0],
              column = p.first_tap[1] + x - tap % p.division.taps[1] * p.tap_pace[1];
    if (unsigned(row) >= p.kernel[0] || unsigned(column) >= p.kernel[1]) return nullptr;
    return static_cast<const T*>(p.weight) + group * p.group_stride + within * p.filter_stride +
           row * p.tap_strides[0] + column * p.tap_strides[1];
  }
};

// A K tile is two units.
__host__ __device__ int k_tiles_of(const DirectParams& p) { return ceil_div(p.division.units(p.patch), 2); }

// Filters are dealt so that those of one lane's accumulators are neighbours.
template <class T>
__global__ void pack_kernel(const __grid_constant__ DirectParams p) {
  // In this order, since the convolution reads its image before it waits.
  await_previous_kernel();
  let_next_kernel_start();
  const Division& d = p.division;
  const int together = min(p.n_tiles, 2);
  Digits index{uint32_t(thread_index())};
  const int second = index.next(2), low = index.next(together), lane = index.next(32),
            column = index.next(p.n_tiles / together) * together + low;
  uint32_t tap = index.next(k_tiles_of(p)) * 2 + second;
  const bool exists = tap < d.units(p.patch);
  const int chunk = index.next(d.slabs) * p.patch.chunks.divisor + p.patch.chunks.divmod(tap),
            tile = index.next(d.filter_tiles);
  if (index.rest >= d.bundles) return;
  const Filter filter(p, index.rest, (tile * 4 + lane / 8) * 2 * p.n_tiles + column * 2 + lane / 4 % 2);
  const T* weights = exists && filter.y != kNoFilter ? filter.weights<T>(p, tap) : nullptr;
  constexpr int kEach = kChunk<T> / 4;
  Vector<T, kEach> values;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int channel =
        chunk * kChunk<T> + lane % 4 * kEach + i - filter.group % d.bundle_groups * d.group_channels;
    values[i] =
        weights && unsigned(channel) < d.group_channels ? weights[channel * p.channel_stride] : T(0.f);
  }
  uint32_t word;
  memcpy(&word, &values, 4);
  static_cast<uint32_t*>(p.packed)[thread_index()] = round_to_tf32<T>(word);
}

// A filling zero times an infinity or NaN spoils a sum that never read it. So such sums are made again,
// plainly.
template <class T>
__device__ __noinline__ void redo_output(const DirectParams& p, int bundle, int filter_index, Pixel pixel) {
  const Division& d = p.division;
  const Filter filter(p, bundle, filter_index);
  const int y = pixel.y * p.phases[0] + filter.y, x = pixel.x * p.phases[1] + filter.x;
  if (!p.out.has(pixel.n, y, x)) return;
  float sum = filter.bias<T>(p);
#pragma unroll 1
  for (int tap = 0; tap < d.taps[0] * d.taps[1]; ++tap) {
    const int row = pixel.y * p.patch.stride_y + p.patch.origin[0] + tap / d.taps[1] * d.tap_steps[0],
              column =
                  pixel.x * p.patch.stride_x.divisor + p.patch.origin[1] + tap % d.taps[1] * d.tap_steps[1];
    const T* weights = filter.weights<T>(p, tap);
    const bool is_inside = p.patch.image.has(pixel.n, row, column);
#pragma unroll 1
    for (int c = 0; weights && c < d.group_channels; ++c) {
      const float value =
          is_inside ? widen(*p.patch.image.at<T>(pixel.n, filter.group * d.group_channels + c, row, column))
                    : 0;
      sum += value * widen(weights[c * p.channel_stride]);
    }
  }
  call_store_ended<T, 1>(p.ending, p.out.at<T>(pixel.n, filter.channel(p), y, x),
                         {affine_of<T>(p.norm, filter.channel(p))(sum)});
}

// What a pixel of the tile, or a filter, adds to an output's address and to its coordinates. Those are packed
// as three fields of 10 bits, so that one subtraction compares them all with their limits.
struct alignas(8) Destination {
  static constexpr uint32_t kGuards = 512 << 20 | 512 << 10 | 512, kNowhere = 256 << 20;

  uint32_t offset, coordinates;

  __device__ static uint32_t packed(int n, int y, int x) { return n << 20 | y << 10 | x; }

  __device__ static uint32_t limits(const Image& out, const Pixel& corner) {
    return kGuards | packed(min(out.samples - 1 - corner.n, 255), min(out.height - 1 - corner.y, 511),
                            min(out.width - 1 - corner.x, 511));
  }

  __device__ bool is_within(uint32_t limits, const Destination& other) const {
    return (~(limits - coordinates - other.coordinates) & kGuards) == 0;
  }
};

// Batch norm's sums over a warp's pixels, of the results as they are stored. `present` has a bit for each of
// this lane's pixels. Lane l gets those of the filter l / 4 among its own.
template <class T, int NTiles>
__device__ __forceinline__ double2 tile_sums(const float (&accumulators)[kMTiles][NTiles][4],
                                             uint32_t present) {
  const int count = __reduce_add_sync(kAllLanes, __popc(present)) / 4;
  auto over_pixels = [&](auto&& term) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 2 * kMTiles; ++i) {
      if (present & 1 << i) sum += term(i);
    }
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    return sum;
  };
  // The values are all in registers, so their mean can be the origin.
  const float share = quick_inverse(max(count, 1));
  Moments<1> own;
#pragma unroll
  for (int j = 0; j < 2 * NTiles; ++j) {
    auto value = [&](int i) {
      const float* pair = accumulators[i / 2][j / 2] + i % 2 * 2;
      return widen(narrow<T, 2>({pair[0], pair[1]}))[j % 2];
    };
    const float mean = over_pixels(value) * share;
    const float squares = over_pixels([&](int i) { return (value(i) - mean) * (value(i) - mean); });
    if (threadIdx.x % 32 / 4 == j) own.origins[0] = mean, own.squares[0] = squares;
  }
  return own.totals(0, count);
}

// A warp has 64 pixels and one filter tile. Blocks stay for many tiles, and stage the next while they
// multiply. `Measures` takes batch norm's sums in place of an ending; the registers do not hold both.
template <class T, int NTiles, bool Measures>
__global__ __launch_bounds__(kThreads, 2) void direct_kernel(const __grid_constant__ DirectParams p) {
  constexpr int kOwn = 2 * NTiles, kTogether = NTiles < 2 ? 2 : 4;
  __shared__ int unit_offsets[kMaxUnits + 2];
  __shared__ Destination pixels[kMaxPixels], filters[kWarps][4 * kOwn];
  __shared__ float biases[kWarps][4 * kOwn];
  __shared__ Affine<float> affines[kWarps][4 * kOwn];
  constexpr int kTableBytes =
      sizeof(unit_offsets) + sizeof(pixels) + sizeof(filters) + sizeof(biases) + sizeof(affines);
  static_assert(round_up(kTableBytes, 128) + 2 * kMaxStageBytes <= kLeastSharedBytes);
  const Division& d = p.division;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0),
            k_tiles = k_tiles_of(p);
  Digits block{blockIdx.x}, warps{uint32_t(warp)};
  const int tile_of_filters =
      block.next(d.filter_sets()) * d.block_filter_tiles + warps.next(d.block_filter_tiles);
  const int first_bundle = block.next(d.bundle_sets()) * d.block_bundles,
            own_bundle = warps.next(d.block_bundles), bundle = first_bundle + own_bundle;
  const int first_pixel = warps.rest * kWarpPixels, first_filter = (tile_of_filters * 4 + lane % 4) * kOwn;
  const uint32_t job_blocks = gridDim.x / (d.filter_sets() * d.bundle_sets());
  const bool is_active = bundle < d.bundles && tile_of_filters < d.filter_tiles &&
                         p.tiling.within(first_pixel).n < p.tiling.samples;

  for (int unit = threadIdx.x; unit < 2 * k_tiles + 2; unit += kThreads)
    unit_offsets[unit] = d.unit_offset(p.patch, unit);
  for (int index = threadIdx.x; index < kMaxPixels; index += kThreads) {
    const Pixel pixel = p.tiling.within(index);
    const int y = pixel.y * p.phases[0], x = pixel.x * p.phases[1];
    pixels[index] = {uint32_t(pixel.n) * p.out.sample + y * p.out.row + x * p.out.column,
                     pixel.n < p.tiling.samples ? Destination::packed(pixel.n, y, x) : Destination::kNowhere};
  }
  if (lane < 4 * kOwn) {
    const Filter filter(p, bundle, tile_of_filters * 4 * kOwn + lane);
    filters[warp][lane] = filter.y == kNoFilter
                              ? Destination{0, Destination::kNowhere}
                              : Destination{uint32_t(filter.channel(p) * p.out.channel +
                                                     filter.y * p.out.row + filter.x * p.out.column),
                                            Destination::packed(0, filter.y, filter.x)};
  }
  const Strip strip = own_strip<T>(p.patch, first_bundle);
  uint32_t rows[kMTiles];
#pragma unroll
  for (int i = 0; i < kMTiles; ++i) {
    rows[i] = shared_address(dynamic_shared) + own_bundle * p.patch.chunks.divisor * p.patch.plane_bytes +
              p.patch.offset(p.tiling.within(first_pixel + i * 16 + lane % 16));
  }
  // The packing lets this kernel start only once all before it has ended. So the bias and the first patch
  // load while it runs.
  if (lane < 4 * kOwn) {
    const Filter filter(p, bundle, tile_of_filters * 4 * kOwn + lane);
    biases[warp][lane] = filter.bias<T>(p);
    affines[warp][lane] = affine_of<T>(p.norm, filter.y == kNoFilter ? 0 : filter.channel(p));
  }

  const uint32_t* packed =
      static_cast<const uint32_t*>(p.packed) +
      int64_t(bundle * d.filter_tiles + tile_of_filters) * d.slabs * k_tiles * 32 * kOwn + lane * kTogether;
  float accumulators[kMTiles][NTiles][4];
  auto main_loop = [&](int slab, int buffer) {
    using Weights = Vector<uint32_t, kTogether>[kOwn / kTogether];
    const uint32_t* next = settled(packed + slab * k_tiles * 32 * kOwn);
    const int* next_offset = unit_offsets + lane / 16;
    int offset = *next_offset;
    auto fetch = [&](Weights& weights) {
#pragma unroll
      for (auto& vector : weights) vector = load<kTogether>(next), next += 32 * kTogether;
    };
    auto multiply = [&](const Weights& weights) {
      Vector<uint32_t, 4> pixels[kMTiles];
#pragma unroll
      for (int i = 0; i < kMTiles; ++i) pixels[i] = ldmatrix<false>(rows[i] + buffer + offset);
      offset = *(next_offset += 2);
#pragma unroll
      for (int i = 0; i < kMTiles * NTiles; ++i) {
        const uint32_t* pair = &weights[i % NTiles / 2][i % NTiles % 2 * 2];
        mma<T>(accumulators[i / NTiles][i % NTiles], pixels[i / NTiles], pair[0], pair[1]);
      }
    };
    // The weights are fetched a K tile ahead, and so one past their end.
    Weights even, odd;
    fetch(even);
#pragma unroll 1
    for (int left = k_tiles; left > 1; left -= 2) fetch(odd), multiply(even), fetch(even), multiply(odd);
    if (k_tiles % 2) multiply(even);
  };

  double2 sums{};
  auto epilogue = [&](const Pixel& tile_corner) {
    float* all = &accumulators[0][0][0];
    float poison = 0;
    // A measured bundle has one group, so only an infinity turns into NaN, as its whole channel then does.
    if (!Measures && p.has_filler) {
#pragma unroll
      for (int i = 0; i < 2 * kMTiles * kOwn; ++i) poison += all[i] * 0;
    }
    if (!Measures && p.norm.is_present()) {
#pragma unroll
      for (int i = 0; i < kMTiles * NTiles * 4; ++i)
        all[i] = affines[warp][lane % 4 * kOwn + i / 4 % NTiles * 2 + i % 2](all[i]);
    }
    if (!Measures && p.ending.is_plain() && p.ending.activation == Activation::Relu) {
#pragma unroll
      for (int i = 0; i < 2 * kMTiles * kOwn; ++i) all[i] = relu(all[i]);
    }
    const Pixel corner{tile_corner.n, tile_corner.y * p.phases[0], tile_corner.x * p.phases[1]};
    const uint32_t limits = Destination::limits(p.out, corner);
    T* first = settled(p.out.at<T>(corner.n, 0, corner.y, corner.x));
    Destination own_pixels[2 * kMTiles];
#pragma unroll
    for (int i = 0; i < 2 * kMTiles; ++i) own_pixels[i] = pixels[first_pixel + i * 8 + lane / 4];
    auto store_runs = [&](auto length, bool is_plain) {
#pragma unroll
      for (int start = 0; start < kOwn; start += length) {
        const Destination filter = filters[warp][lane % 4 * kOwn + start];
        T* plane = settled(first + filter.offset);
#pragma unroll
        for (int i = 0; i < 2 * kMTiles; ++i) {
          Vector<float, length()> values;
#pragma unroll
          for (int j = start; j < start + length; ++j)
            values[j - start] = accumulators[i / 2][j / 2][i % 2 * 2 + j % 2];
          if (!own_pixels[i].is_within(limits, filter)) continue;
          T* place = plane + own_pixels[i].offset;
          is_plain ? store(place, narrow<T>(values)) : call_store_ended(p.ending, place, values);
        }
      }
    };
    if (Measures || p.ending.is_plain()) {
      p.stores_vectors ? store_runs(Int<kOwn>(), true) : store_runs(Int<1>(), true);
    } else {
      p.stores_vectors ? store_runs(Int<kOwn>(), false) : store_runs(Int<1>(), false);
    }
    if constexpr (Measures) {
      uint32_t present = 0;
#pragma unroll
      for (int i = 0; i < 2 * kMTiles; ++i) present |= own_pixels[i].is_within(limits, {}) << i;
      const double2 more = tile_sums<T>(accumulators, present);
      sums.x += more.x, sums.y += more.y;
    }
    if (poison == 0) return;
#pragma unroll 1
    for (int i = 0; i < 2 * kMTiles * kOwn; ++i) {
      const Pixel pixel = p.tiling.within(first_pixel + i / kOwn * 8 + lane / 4);
      if (pixel.n < p.tiling.samples)
        redo_output<T>(p, bundle, first_filter + i % kOwn,
                       {tile_corner.n + pixel.n, tile_corner.y + pixel.y, tile_corner.x + pixel.x});
    }
  };

  // The first round only stages.
  uint32_t tile = 0, next_tile = block.rest;
  int slab = -1, next_slab = 0, buffer = p.patch.bytes();
#pragma unroll 1
  while (tile < p.tiling.tiles) {
    cp_async_wait<0>();
    __syncthreads();
    if (next_tile < p.tiling.tiles) {
      stage<T>(p.patch, dynamic_shared + p.patch.bytes() - buffer, strip, p.tiling.corner(next_tile),
               next_slab * p.patch.chunks.divisor);
    }
    cp_async_commit();
    if (slab < 0) await_previous_kernel();
    if (is_active && slab >= 0) {
      if (slab == 0) {
#pragma unroll
        for (int i = 0; i < kMTiles * NTiles * 4; ++i)
          accumulators[i / 4 / NTiles][i / 4 % NTiles][i % 4] =
              biases[warp][lane % 4 * kOwn + i / 4 % NTiles * 2 + i % 2];
      }
      main_loop(slab, buffer);
      if (slab == d.slabs - 1) epilogue(p.tiling.corner(tile));
    }
    tile = next_tile, slab = next_slab, buffer = p.patch.bytes() - buffer;
    if (++next_slab == d.slabs) next_slab = 0, next_tile += job_blocks;
  }
  if (!Measures) return;
  double2* totals = reinterpret_cast<double2*>(dynamic_shared) + threadIdx.x;
  __syncthreads();
  *totals = sums;
  __syncthreads();
  const Filter filter(p, bundle, first_filter + lane / 4);
  if (first_pixel > 0 || lane / 4 >= kOwn || filter.y == kNoFilter) return;
  // Warps so far apart have the same filters.
  const int apart = d.block_filter_tiles * d.block_bundles;
  static_cast<double2*>(p.sums)[int64_t(block.rest) * p.out.channels + filter.channel(p)] =
      total_over(kWarps / apart, 0, [&](int sharer) { return totals + sharer * apart * 32; });
}

template <class T, int NTiles>
Error launch_tiles(const DirectParams& p, const Target& target) {
  const int64_t jobs = int64_t(p.division.filter_sets()) * p.division.bundle_sets();
  if (p.sums) {
    const size_t shared = std::max<size_t>(2 * p.patch.bytes(), kThreads * sizeof(double2));
    if constexpr (sizeof(T) == 2)
      return launch<direct_kernel<T, NTiles, true>>(target, jobs * p.splits, kThreads, shared, p);
    return no_instantiation();
  }
  constexpr auto kKernel = direct_kernel<T, NTiles, false>;
  const int resident = instantiation<kKernel>.resident_blocks(target, kThreads, 2 * p.patch.bytes());
  return launch<kKernel>(target, jobs * std::clamp<int64_t>(resident / jobs, 1, p.tiling.tiles), kThreads,
                         2 * p.patch.bytes(), p);
}

template <class T>
Error launch_direct(const DirectParams& p, const Target& target) {
  if constexpr (!is_double<T>) {
    const Division& d = p.division;
    const int64_t words = int64_t(d.bundles) * d.filter_tiles * d.slabs * k_tiles_of(p) * 64 * p.n_tiles;
    if (Error error = launch<pack_kernel<T>>(target, ceil_div(words, 128), 128, 0, p)) return error;
    if (p.n_tiles == 1) return launch_tiles<T, 1>(p, target);
    if (p.n_tiles == 2) return launch_tiles<T, 2>(p, target);
    if (p.n_tiles == 4) return launch_tiles<T, 4>(p, target);
  }
  return no_instantiation();
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(conv_direct, DirectParams, launch_direct)

}  // namespace tch_ops::conv
