// Both passes of batch norm take two sums over each channel, finish them, and then map each element.
// This file walks the data and adds up; forward.cu and backward.cu each give a `Pass` with the formulas:
// what is `given` of a channel, its `sum`, how to `finish` that into the `Constants` of the `map`, and how to
// read those back once `finished`.
#pragma once

#include "common/async_copy.cuh"
#include "common/launch.cuh"
#include "common/reduce.cuh"

namespace tch_ops::batch_norm {

// The data is [outer][channels][inner].
// By *planes*, a block has a part of one channel. By *columns*, each thread keeps to a few of the
// channels * inner columns, and the parts take turns at the rows.
struct Split {
  int64_t outer, channels, inner;
  // [part][channel or column], or [channel][part] if resident. Null if one block has a whole channel, or
  // nothing is summed.
  double2* partials;
  double inverse_count;
  int32_t parts, by_columns;
  int32_t may_wait;  // whether the partial sums start as zeros, so that resident blocks can wait for them

  __host__ __device__ int64_t columns() const { return channels * inner; }
  // By planes, the packs of one part.
  __host__ __device__ int64_t share(int pack) const {
    return round_up(ceil_div(outer * inner / pack, parts), 32);
  }
};

// One value per channel, of the data's type or of its accumulator's. It may be absent.
struct PerChannel {
  void* data;
  int32_t is_wide;

  template <class T>
  __device__ Acc<T> get(int64_t channel, Acc<T> fallback = 0) const {
    if (!data) return fallback;
    return is_wide ? static_cast<const Acc<T>*>(data)[channel] : widen(static_cast<const T*>(data)[channel]);
  }

  template <class T>
  __device__ void set(int64_t channel, Acc<T> value) const {
    if (data && is_wide) static_cast<Acc<T>*>(data)[channel] = value;
    if (data && !is_wide) static_cast<T*>(data)[channel] = T(value);
  }
};

// y = (x - mean) * scale + bias. The backward pass repeats it bit for bit, to find where the ReLU passed.
template <class A>
struct Line {
  A mean, scale, bias;

  __device__ A operator()(A x) const { return fma(x - mean, scale, bias); }
};

struct Normalisation {
  PerChannel weight, bias, mean, var;
  double eps, ceiling;  // the ReLU's, or NaN, which no value reaches

  template <class A>
  __device__ A inverse_deviation(A variance) const {
    return rsqrt(variance + A(eps));
  }

  template <class T>
  __device__ Line<Acc<T>> line(int64_t channel) const {
    return {mean.get<T>(channel), weight.get<T>(channel, 1) * inverse_deviation(var.get<T>(channel)),
            bias.get<T>(channel)};
  }
};

constexpr int kPlaneThreads = 512, kColumnThreads = 256, kResidentThreads = 256;

// `Resident` goes by planes, and keeps its part in shared memory between the sums and the map.
enum class Mode { Planes, Resident, Columns };

// The packs of one thread. They hold one channel by planes, and N by columns.
template <int N, Mode mode>
struct Walk {
  static constexpr bool Columns = mode == Mode::Columns;
  static constexpr int kLanes = Columns ? N : 1;
  int64_t place, step, first_column, jump;
  int count, part, slot_size, to_row_end, row_step, row_size;

  __device__ Walk(const Split& s, Digits block, bool backwards) {
    if constexpr (Columns) {
      first_column = (int64_t(block.next(gridDim.x / s.parts)) * blockDim.x + threadIdx.x) * N;
      part = block.rest;
      const int64_t row = int64_t(part) * blockDim.y + threadIdx.y, rows = int64_t(s.parts) * blockDim.y;
      count = first_column < s.columns() ? (s.outer - row + rows - 1) / rows : 0;
      place = row * s.columns() + first_column, step = rows * s.columns();
      if (backwards) place += (count - 1) * step, step = -step;
    } else {
      part = block.next(s.parts), first_column = block.rest;
      const int64_t row_packs = s.inner / N, packs = s.outer * row_packs, share = s.share(N);
      slot_size = share;
      const int64_t first = share * part + threadIdx.x;
      count = (min(packs, share * (part + 1)) - first + blockDim.x - 1) / blockDim.x;
      const int64_t position = first % row_packs, longest = INT32_MAX;  // no part is that long
      to_row_end = min(row_packs - position, longest), row_size = min(row_packs, longest),
      row_step = blockDim.x % row_packs;
      place = first / row_packs * s.columns() + first_column * s.inner + position * N;
      step = blockDim.x / row_packs * s.columns() + row_step * N, jump = s.columns() - s.inner;
    }
  }

  __device__ int64_t channel(const Split& s, int lane) const {
    if (!Columns) return first_column;
    const int64_t column = min(first_column + lane, s.columns() - 1);
    return s.inner == 1 ? column : column / s.inner;
  }

  template <class T>
  __device__ T* kept(int slot, int index) const {
    return reinterpret_cast<T*>(dynamic_shared) + (slot * slot_size + index * blockDim.x + threadIdx.x) * N;
  }

  // This thread's pack number `index` of a tensor that a resident block keeps in `slot`.
  template <class T>
  __device__ Pack<T, N> read(int slot, const void* tensor, int64_t place, int index) const {
    return load<N>(mode == Mode::Resident ? kept<T>(slot, index) : static_cast<const T*>(tensor) + place);
  }

  template <class T>
  __device__ __forceinline__ void keep(int slot, const void* tensor) const {
    each<4>(
        [&](int64_t place, int index) {
          return copy_async<N>(kept<T>(slot, index), static_cast<const T*>(tensor) + place), 0;
        },
        [](int64_t, int, int) {});
  }

  // Reads `Ahead` packs before it uses the first: `use(place, index, read(place, index))`.
  template <int Ahead, class Read, class Use>
  __device__ __forceinline__ void each(Read&& read, Use&& use) const {
    int64_t next = place;
    int left_in_row = to_row_end, index = 0;
    auto batch = [&](auto size, int present) {
      int64_t places[size()];
      decltype(read(0, 0)) packs[size()];
#pragma unroll
      for (int i = 0; i < size(); ++i) {
        places[i] = next, next += step;
        if (!Columns && (left_in_row -= row_step) <= 0) left_in_row += row_size, next += jump;
        if (i < present) packs[i] = read(places[i], index + i);
      }
#pragma unroll
      for (int i = 0; i < size(); ++i) {
        if (i < present) use(places[i], index + i, packs[i]);
      }
      index += size();
    };
    // In shared memory instructions count, and in global memory round trips.
    if constexpr (mode == Mode::Resident) {
#pragma unroll 1
      while (index + Ahead <= count) batch(Int<Ahead>(), Ahead);
#pragma unroll 1
      while (index < count) batch(Int<1>(), 1);
    } else {
#pragma unroll 1
      while (index < count) batch(Int<Ahead>(), count - index);
    }
  }
};

__device__ inline void operator+=(double2& sum, double2 more) { sum.x += more.x, sum.y += more.y; }

// Every thread gets the block's sum. Calls that follow each other alternate `turn`, and so need no second
// barrier.
__device__ inline double2 block_sum(double2 sum, int turn = 0) {
  __shared__ double2 warps[2][kPlaneThreads / 32];
  sum = {warp_sum(sum.x), warp_sum(sum.y)};
  if (threadIdx.x % 32 == 0) warps[turn][threadIdx.x / 32] = sum;
  __syncthreads();
  sum = threadIdx.x % 16 < blockDim.x / 32 ? warps[turn][threadIdx.x % 16] : double2{};
  return {warp_sum<16>(sum.x), warp_sum<16>(sum.y)};
}

// With both `sums` and `maps`, a block has a whole channel, and reads it the second time from its cache.
// A launch that only maps runs backwards, from the data that L2 still holds.
template <class Pass, int N, bool Columns>
__global__ __launch_bounds__(Columns ? kColumnThreads : kPlaneThreads,
                             2) void pass_kernel(const __grid_constant__ Pass pass, bool sums, bool maps) {
  await_previous_kernel();
  const Split& s = pass.p.split;
  const Walk<N, Columns ? Mode::Columns : Mode::Planes> walk(
      s, {sums ? blockIdx.x : gridDim.x - 1 - blockIdx.x}, !sums);
  typename Pass::Constants constants[walk.kLanes];
  if (sums) {
    typename Pass::Given given[walk.kLanes];
    double2 own[walk.kLanes];
#pragma unroll
    for (int i = 0; i < walk.kLanes; ++i) given[i] = pass.given(walk.channel(s, i));
    pass.sum(walk, given, own);
    if constexpr (Columns) {
      __shared__ double2 all[N][kColumnThreads];
#pragma unroll
      for (int i = 0; i < N; ++i) all[i][threadIdx.y * blockDim.x + threadIdx.x] = own[i];
      __syncthreads();
      for (int i = threadIdx.y; i < N && walk.first_column < s.columns(); i += blockDim.y) {
        double2 total{};
        for (int row = 0; row < blockDim.y; ++row) total += all[i][row * blockDim.x + threadIdx.x];
        s.partials[walk.part * s.columns() + walk.first_column + i] = total;
      }
      return;
    } else {
      const double2 total = block_sum(own[0]);
      if (threadIdx.x == 0 && s.partials) s.partials[walk.part * s.channels + walk.first_column] = total;
      if (!s.partials) constants[0] = pass.finish(walk.first_column, given[0], total, threadIdx.x == 0);
    }
  } else {
#pragma unroll
    for (int i = 0; i < walk.kLanes; ++i) constants[i] = pass.finished(walk.channel(s, i));
  }
  if (maps) pass.map(walk, constants);
}

// A sum travels between running blocks as its inverted bits, so that zero can mean "not yet".
__device__ inline void publish(double& place, double value) {
  *reinterpret_cast<volatile uint64_t*>(&place) = max(~uint64_t(__double_as_longlong(value)), uint64_t(1));
}

__device__ inline double2 receive(const double2& place) {
  const auto* words = reinterpret_cast<const volatile uint64_t*>(&place);
  uint64_t x, y;
  do x = words[0], y = words[1];
  while (x == 0 || y == 0);
  return {__longlong_as_double(~x), __longlong_as_double(~y)};
}

// Reads the data once. A channel's parts wait for each other, so with several all blocks must be running
// together. They take the parts in order, and there are at least as many blocks as a channel has parts. A
// load queues behind the other blocks' data, so nothing but the partial sums is read between the two halves.
template <class Pass, int N>
__global__ __launch_bounds__(kResidentThreads, 2) void resident_kernel(const __grid_constant__ Pass pass) {
  await_previous_kernel();
  const Split& s = pass.p.split;
  for (uint32_t task = blockIdx.x; task < s.channels * s.parts; task += gridDim.x) {
    const Walk<N, Mode::Resident> walk(s, {task}, false);
    const int64_t channel = walk.first_column;
    pass.keep(walk);
    commit_copies();
    const auto given = pass.given(channel);
    await_copies<0>();
    double2 total;
    pass.sum(walk, &given, &total);
    total = block_sum(total);
    if (s.parts > 1) {
      double2* partials = s.partials + channel * s.parts;
      if (threadIdx.x == 0) publish(partials[walk.part].x, total.x), publish(partials[walk.part].y, total.y);
      total = {};
      for (int part = threadIdx.x; part < s.parts; part += blockDim.x) total += receive(partials[part]);
      total = block_sum(total, 1);
    }
    const auto constants = pass.finish(channel, given, total, threadIdx.x == 0 && walk.part == 0);
    pass.map(walk, &constants);
  }
}

// A block adds up the partial sums of one channel.
template <class Pass>
__global__ void finish_kernel(const __grid_constant__ Pass pass) {
  await_previous_kernel();
  const Split& s = pass.p.split;
  const int per_part = s.by_columns ? s.inner : 1;
  const auto given = pass.given(blockIdx.x);
  double2 sum{};
  for (int i = threadIdx.x; i < s.parts * per_part; i += blockDim.x) {
    sum += s.partials[(i / per_part * s.channels + blockIdx.x) * per_part + i % per_part];
  }
  pass.finish(blockIdx.x, given, block_sum(sum), threadIdx.x == 0);
}

// `tensors` are all that have the data's shape.
template <class T, class Pass>
Error launch_pass(const Pass& pass, bool sums, bool maps, std::initializer_list<const void*> tensors,
                  const Target& target) {
  const Split& s = pass.p.split;
  auto run = [&](bool sums, bool maps) {
    return with_widest_pack<T>(alignment_of<T>(tensors, s.by_columns ? s.columns() : s.inner), [&](auto n) {
      if (s.by_columns) {
        const int64_t packs = s.columns() / n(), blocks = ceil_div(packs, 32),
                      width = ceil_div(packs, blocks);
        return launch<pass_kernel<Pass, n(), true>>(target, blocks * s.parts,
                                                    dim3(width, kColumnThreads / width), 0, pass, sums, maps);
      }
      const int threads =
          std::min<int64_t>(kPlaneThreads, round_up(ceil_div(s.outer * s.inner / n(), 4 * s.parts), 32));
      return launch<pass_kernel<Pass, n(), false>>(target, s.channels * s.parts, threads, 0, pass, sums,
                                                   maps);
    });
  };
  bool is_resident = false;
  if (sums && maps && !s.by_columns && (s.parts == 1 || s.may_wait)) {
    Error error = with_widest_pack<T>(alignment_of<T>(tensors, s.inner), [&](auto n) -> Error {
      if constexpr (n() > 1) {
        const int threads =
            std::min<int64_t>(Pass::kKept * s.share(n()) * n() * sizeof(T) > 56 * 1024 ? kResidentThreads
                                                                                       : kResidentThreads / 2,
                              round_up(ceil_div(s.share(n()), 4), 32));
        const size_t shared = Pass::kKept * s.share(n()) * n() * sizeof(T);
        const int64_t room = resident_blocks<resident_kernel<Pass, n()>>(target, threads, shared),
                      tasks = s.channels * s.parts;
        if (!(is_resident = room >= s.parts && tasks <= INT32_MAX)) return nullptr;
        if (s.parts == 1) return launch<resident_kernel<Pass, n()>>(target, tasks, threads, shared, pass);
        return launch<resident_kernel<Pass, n()>, Start::Together>(
            target, std::min(tasks, room / s.parts * s.parts), threads, shared, pass);
      }
      return nullptr;
    });
    if (is_resident) return error;
  }
  if (!sums || !s.partials) return run(sums, maps);
  if (Error error = run(true, false)) return error;
  const int threads = std::min<int64_t>(288, round_up(s.parts * (s.by_columns ? s.inner : 1), 32));
  if (Error error = launch<finish_kernel<Pass>>(target, s.channels, threads, 0, pass)) return error;
  return maps ? run(false, true) : nullptr;
}

}  // namespace tch_ops::batch_norm
