// Gathers the gradient of some channels from the errors of the slots that read them. All the channels meet
// the same nine samples of a slot, so up to eight of them share each load.
//
// Tile:   32 x 32 pixels of 1, 2 or 8 channels.
// Loads:  All threads stage one slot's errors, with the halo of its dilation, and its weights, by cp.async.
//         Beyond the widest halo, each thread loads its own errors from global memory.
// Math:   FFMA. A thread has eight pixels of one column.
// Shared: Three stages.
// Bound:  FFMA with eight channels, and memory with fewer.
#include "kernels/msd/msd.cuh"

namespace tch_ops::msd {

namespace {

// A thread has eight pixels of one column.
constexpr int kTile = 32, kThreads = 128, kRows = 8, kPitch = kTile + 2 * kMaxHalo, kStages = 3;
constexpr int kWeightBytes = 384, kRowsPerPass = kThreads / (kPitch / 4), kPasses = kPitch / kRowsPerPass;
static_assert(kThreads / 32 * kRows == kTile);

template <class T>
__host__ __device__ int stage_bytes(int halo) {
  return kWeightBytes + (kTile + 2 * halo) * kPitch * sizeof(T);
}

// Adds one slot. `errors(r, below, column)` reads so far below the thread's r-th pixel, in a column of the
// image.
template <bool NearEdge, int Channels, class Errors>
__device__ __forceinline__ void add_slot(float (&accumulators)[Channels][kRows], Errors&& errors,
                                         const float* taps, int x, int y, int d, const Volume& v) {
#pragma unroll
  for (int side = 0; side < 3; ++side) {
    const int column = x + (side - 1) * d, mirrored = mirror(column, v.width);
    const int kx = unsigned(column) < unsigned(v.width) ? 2 - side : side;
    Vector<float, Channels> w[3];
#pragma unroll
    for (int ky = 0; ky < 3; ++ky) w[ky] = load<Channels>(taps + (ky * 3 + kx) * Channels);

#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float first = errors(r, d, mirrored), middle = errors(r, 0, mirrored), last = errors(r, -d, mirrored);
      if constexpr (NearEdge) fold_mirrored(first, last, y + r + d >= v.height, y + r < d);
#pragma unroll
      for (int c = 0; c < Channels; ++c) {
        accumulators[c][r] =
            fmaf(w[2][c], last, fmaf(w[1][c], middle, fmaf(w[0][c], first, accumulators[c][r])));
      }
    }
  }
}

template <class T, int Channels, int ZTaps, bool Aligned, bool Far = false>
__global__ __launch_bounds__(kThreads,
                             Channels == 1 ? 5 : 3) void dgrad_kernel(const __grid_constant__ DgradParams p) {
  static_assert(9 * Channels * 4 <= kWeightBytes && 9 * Channels <= kThreads);
  const Volume& v = p.volume;
  Digits block{blockIdx.x};
  const int first_channel = block.next(ceil_div(p.channels, Channels)) * Channels;
  const int left = block.next(ceil_div(v.width, kTile)) * kTile,
            top = block.next(ceil_div(v.height, kTile)) * kTile;
  const int z = block.next(v.depth), halo = min(p.max_dilation, kMaxHalo), bytes = stage_bytes<T>(halo);
  const int x = min(left + int(threadIdx.x % 32), v.width - 1), row = threadIdx.x / 32 * kRows, y = top + row;
  const int64_t sample = block.rest, slice_start = z * v.slice_size();

  // A thread copies four pixels from every eighth row of the widest halo, if the dilation reaches them.
  const int own_row = threadIdx.x / (kPitch / 4), own_column = threadIdx.x % (kPitch / 4) * 4;
  const int column = left - kMaxHalo + own_column;
  const int column_reach =
      column < 0 || column >= v.width ? INT32_MAX : max(left - column - 3, column - left - kTile + 1);
  uint32_t sources[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    sources[pass] =
        settled(mirror(top - kMaxHalo + own_row + pass * kRowsPerPass, v.height) * v.pitch + column);
  }
  const int own_target = kWeightBytes + ((own_row + halo - kMaxHalo) * kPitch + own_column) * int(sizeof(T));
  const int weight_channel = first_channel + threadIdx.x % Channels;
  const T* errors = p.errors.at<T>(sample, 0);
  const float* weights = static_cast<const float*>(p.weights.data) + int64_t(weight_channel) * 9 * ZTaps +
                         threadIdx.x / Channels;

  await_previous_kernel();

  // A step is one slice of one slot.
  const int steps = p.slots * ZTaps;
  auto dilation_of = [&](unsigned step) { return step < steps ? p.table[step / ZTaps].dilation : 0; };
  auto errors_of = [&](unsigned step, int d) {
    const int slice = z + (int(step % ZTaps) - ZTaps / 2) * d;
    return settled(errors + step / ZTaps * p.errors.channel_stride +
                   (ZTaps == 1 ? 0 : mirror(slice, v.depth) * v.slice_size()));
  };
  auto fetch = [&](unsigned step, int d) {
    if (step < steps) {
      char* stage = dynamic_shared + step % kStages * bytes;
      const unsigned slot = step / ZTaps;
      const int side = step % ZTaps, slice = z + (side - ZTaps / 2) * d;
      const T* source = errors_of(step, d);
      if (column_reach <= d && d <= kMaxHalo) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          const int r = pass * kRowsPerPass - kMaxHalo;
          if (r < 0 ? r + own_row >= -d : r < kTile || r + own_row < kTile + d) {
            cp_async_some<4, Aligned>(reinterpret_cast<T*>(stage + own_target) + pass * kRowsPerPass * kPitch,
                                      source + sources[pass], Aligned ? 4 : v.width - column);
          }
        }
      }
      if (threadIdx.x < 9 * Channels) {
        const int kz = ZTaps == 1 ? 0 : unsigned(slice) < unsigned(v.depth) ? 2 - side : side;
        cp_async<1>(reinterpret_cast<float*>(stage) + threadIdx.x,
                    weights + slot * p.weights.slot_stride + kz * 9, weight_channel < p.channels);
      }
    }
    cp_async_commit();
  };
  // The dilations of this step and the next two, read ahead of their use.
  static_assert(kStages == 3);
  int dilations[3] = {dilation_of(0), dilation_of(1), dilation_of(2)};
  fetch(0, dilations[0]);
  fetch(1, dilations[1]);

  float accumulators[Channels][kRows] = {};
  T activations[kRows];
  auto row_offset = [&](int r) { return uint32_t(min(y + r, v.height - 1) * v.pitch + x); };
  auto partial = [&](int channel) { return settled(p.partial.at<float>(sample, channel) + slice_start); };
  auto load_activations = [&](int channel) {
    const bool masked = channel >= max(p.first_masked, p.first_finished);
    const T* plane = settled(p.activations.at<T>(sample, channel) + slice_start);
#pragma unroll
    for (int r = 0; r < kRows; ++r) activations[r] = masked ? plane[row_offset(r)] : T(1.f);
  };
#pragma unroll
  for (int c = 0; c < Channels; ++c) {
    const int channel = min(first_channel + c, p.channels - 1);
    if (p.incoming.data) {
      const T* column = settled(p.incoming.at<T>(sample, channel, z, y, x));
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        accumulators[c][r] = y + r < v.height ? widen(column[r * p.incoming.strides[3]]) : 0.f;
    } else if (p.resumes) {
      const float* plane = partial(channel);
#pragma unroll
      for (int r = 0; r < kRows; ++r) accumulators[c][r] = plane[row_offset(r)];
    }
  }
  if constexpr (Channels == 1) load_activations(first_channel);

#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const int d = dilations[0], later = dilation_of(step + 3);
    cp_async_wait<kStages - 2>();
    __syncthreads();
    fetch(step + 2, dilations[2]);
    const char* stage = dynamic_shared + unsigned(step) % kStages * bytes;
    const T* tile =
        reinterpret_cast<const T*>(stage + kWeightBytes) + (halo + row) * kPitch + kMaxHalo - left;
    const float* taps = reinterpret_cast<const float*>(stage);
    auto staged = [&](int r, int below, int column) {
      return widen((tile + column + below * kPitch)[r * kPitch]);
    };
    if (Far && d > kMaxHalo) {
      const T* plane = errors_of(step, d);
      auto distant = [&](int r, int below, int column) {
        return widen(plane[uint32_t(mirror(y + r + below, v.height) * v.pitch + column)]);
      };
      add_slot<true>(accumulators, distant, taps, x, y, d, v);
    } else if (y >= d && y + kRows + d <= v.height) {
      add_slot<false>(accumulators, staged, taps, x, y, d, v);
    } else if (y < v.height) {
      add_slot<true>(accumulators, staged, taps, x, y, d, v);
    }
    dilations[0] = dilations[1], dilations[1] = dilations[2], dilations[2] = later;
  }

  if (left + threadIdx.x % 32 >= v.width) return;
#pragma unroll
  for (int c = 0; c < Channels; ++c) {
    const int channel = first_channel + c;
    if (channel >= p.channels) break;
    if (channel < p.first_finished) {
      float* plane = partial(channel);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (y + r < v.height) plane[row_offset(r)] = accumulators[c][r];
      }
    } else {
      if constexpr (Channels > 1) load_activations(channel);
      T* plane = settled(p.output.at<T>(sample, channel) + slice_start);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        T error = T(widen(activations[r]) <= 0 ? 0.f : accumulators[c][r]);
        if (y + r < v.height) plane[row_offset(r)] = error;
      }
    }
  }
}

// For f64, huge slices, and in 3D dilations beyond a tile's halo.
template <class T>
__global__ void plain_dgrad_kernel(const __grid_constant__ DgradParams p) {
  await_previous_kernel();
  using A = Acc<T>;
  const Volume& v = p.volume;
  const int64_t index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x, plane = index / v.size();
  const int64_t sample = plane / p.channels, channel = plane % p.channels, pixel = index % v.size();
  if (sample >= v.batch) return;
  const int z = pixel / v.slice_size(), y = pixel / v.pitch % v.height, x = pixel % v.pitch;
  if (x >= v.width) return;

  A sum = p.incoming.data ? widen(*p.incoming.at<T>(sample, channel, z, y, x))
          : p.resumes     ? p.partial.at<A>(sample, channel)[pixel]
                          : 0;
  for (int slot = 0; slot < p.slots; ++slot) {
    const int d = p.table[slot].dilation;
    const A* w = static_cast<const A*>(p.weights.data) + slot * p.weights.slot_stride + channel * v.taps();
    for (int sides = 0; sides < v.taps(); ++sides) {
      int64_t source = 0;
      int tap = 0;
      auto along = [&](int at, int size, int pitch, int side, int taps) {
        at += (side - taps / 2) * d;
        source = source * pitch + mirror(at, size);
        tap = tap * 3 + (unsigned(at) < unsigned(size) ? taps - 1 - side : side);
      };
      along(z, v.depth, 0, sides / 9, v.z_taps);
      along(y, v.height, v.height, sides / 3 % 3, 3);
      along(x, v.width, v.pitch, sides % 3, 3);
      sum += w[tap] * widen(p.errors.at<T>(sample, slot)[source]);
    }
  }
  if (channel < p.first_finished) {
    p.partial.at<A>(sample, channel)[pixel] = sum;
  } else {
    bool blocked = channel >= p.first_masked && widen(p.activations.at<T>(sample, channel)[pixel]) <= 0;
    p.output.at<T>(sample, channel)[pixel] = T(blocked ? A(0) : sum);
  }
}

template <class T, int Channels>
Error launch_tiles(const DgradParams& p, const Target& target) {
  const Volume& v = p.volume;
  int64_t blocks = v.batch * v.depth * ceil_div(v.height, kTile) * ceil_div(v.width, kTile) *
                   ceil_div(p.channels, Channels);
  size_t shared = std::min(kStages, p.slots * v.z_taps) * stage_bytes<T>(std::min(p.max_dilation, kMaxHalo));
  if (p.max_dilation > kMaxHalo) {
    if (v.z_taps != 1) return no_instantiation();
    return with_flag(p.loads == Loads::Vector, [&](auto aligned) {
      return launch<dgrad_kernel<T, Channels, 1, aligned(), true>>(target, blocks, kThreads, shared, p);
    });
  }
  return with_flag(p.loads == Loads::Vector, [&](auto aligned) {
    return v.z_taps == 1
               ? launch<dgrad_kernel<T, Channels, 1, aligned()>>(target, blocks, kThreads, shared, p)
               : launch<dgrad_kernel<T, Channels, 3, aligned()>>(target, blocks, kThreads, shared, p);
  });
}

template <class T>
Error launch_dgrad(const DgradParams& p, const Target& target) {
  if constexpr (!is_double<T>) {
    if (p.block_channels == 1) return launch_tiles<T, 1>(p, target);
    if (p.block_channels == 2) return launch_tiles<T, 2>(p, target);
    if (p.block_channels == kDgradChannels) return launch_tiles<T, kDgradChannels>(p, target);
  }
  if (p.block_channels != 0) return no_instantiation();
  const int64_t pixels = p.volume.batch * p.volume.size() * p.channels;
  return launch<plain_dgrad_kernel<T>>(target, ceil_div(pixels, 256), 256, 0, p);
}

}  // namespace

TCH_OPS_DEFINE_LAUNCHER(msd_dgrad, DgradParams, launch_dgrad)

}  // namespace tch_ops::msd
