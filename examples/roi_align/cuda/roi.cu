// RoIAlign (He et al., "Mask R-CNN", 2017). A box is cut into bins, and each bin is the mean of a regular
// grid of bilinear samples. No coordinate is rounded.
//
// Forward, a thread computes one bin. Backward, a thread gathers one pixel's gradient from its image's boxes,
// in their order, so there are no atomics and the bits repeat.
#include <cub/device/device_radix_sort.cuh>
#include <cub/thread/thread_search.cuh>

#include "roi.h"

using tch_ops::Accumulator;

namespace {

// One axis of a box: 0 for its rows, 1 for its columns.
template <class A>
struct Axis {
  __device__ Axis(const Params& p, const A* box, int axis) : pixels(p.pixels[axis]) {
    const A offset = p.aligned ? 0.5 : 0;
    start = box[2 - axis] * A(p.scale) - offset;
    const A length = box[4 - axis] * A(p.scale) - offset - start;
    bin = (p.aligned || length > 1 ? length : 1) / p.bins[axis];
    samples = p.samples > 0 ? p.samples : bin > 0 ? int(fmin(ceil(bin), A(4096))) : 0;
  }

  // Where a sample lies, moved onto the image; or -2, out of every pixel's reach, if it is over a pixel
  // outside.
  __device__ A position(int64_t index, int sample) const {
    const A at = start + index * bin + (sample + A(0.5)) * bin / samples;
    return at >= -1 && at <= pixels ? fmin(fmax(at, A(0)), A(pixels - 1)) : A(-2);
  }

  // A pixel's share in a bin.
  __device__ A share(int64_t index, int64_t pixel) const {
    A sum = 0;
    for (int s = 0; s < samples; ++s) sum += fmax(A(0), 1 - fabs(position(index, s) - pixel)) / samples;
    return sum;
  }

  int64_t pixels;
  A start, bin;
  int samples;
};

// `images` for a box that names none of them.
template <class A>
__device__ int64_t image_of(const Params& p, const A* box) {
  return box[0] >= 0 && box[0] < p.images ? int64_t(box[0]) : p.images;
}

template <class T>
__global__ void pool(Params p) {
  using A = Accumulator<T>;
  const int64_t i = tch_ops::thread_index(), per_plane = p.bins[0] * p.bins[1];
  if (i >= p.count * p.channels * per_plane) return;
  const A* box = static_cast<const A*>(p.boxes) + 5 * (i / per_plane / p.channels);
  const int64_t image = image_of(p, box), width = p.pixels[1];
  const T* plane =
      static_cast<const T*>(p.from) + (image * p.channels + i / per_plane % p.channels) * p.pixels[0] * width;
  const Axis<A> rows(p, box, 0), columns(p, box, 1);
  A sum = 0;
  for (int sy = 0; sy < rows.samples && image < p.images; ++sy) {
    for (int sx = 0; sx < columns.samples; ++sx) {
      const A y = rows.position(i % per_plane / p.bins[1], sy), x = columns.position(i % p.bins[1], sx);
      if (y < 0 || x < 0) continue;
      const int64_t top = y, left = x, bottom = top + (y > top), right = left + (x > left);
      auto along = [&](const T* row) { return A(row[left]) * (1 - (x - left)) + A(row[right]) * (x - left); };
      sum += along(plane + top * width) * (1 - (y - top)) + along(plane + bottom * width) * (y - top);
    }
  }
  static_cast<T*>(p.to)[i] = T(sum / fmax(A(1), A(rows.samples) * columns.samples));
}

template <class A>
__global__ void list_boxes(Params p, int64_t* images, int64_t* numbers) {
  const int64_t i = tch_ops::thread_index();
  if (i >= p.count) return;
  images[i] = image_of(p, static_cast<const A*>(p.boxes) + 5 * i);
  numbers[i] = i;
}

// `images` is sorted, and `numbers` says which box each entry is.
template <class T>
__global__ void gather(Params p, const int64_t* images, const int64_t* numbers) {
  using A = Accumulator<T>;
  const int64_t i = tch_ops::thread_index(), per_plane = p.pixels[0] * p.pixels[1];
  if (i >= p.images * p.channels * per_plane) return;
  const int64_t image = i / per_plane / p.channels, channel = i / per_plane % p.channels;
  A sum = 0;
  for (int64_t k = cub::LowerBound(images, p.count, image); k < p.count && images[k] == image; ++k) {
    const A* box = static_cast<const A*>(p.boxes) + 5 * numbers[k];
    const T* grad =
        static_cast<const T*>(p.from) + (numbers[k] * p.channels + channel) * p.bins[0] * p.bins[1];
    const Axis<A> rows(p, box, 0), columns(p, box, 1);
    for (int64_t r = 0; r < p.bins[0]; ++r) {
      const A share = rows.share(r, i % per_plane / p.pixels[1]);
      for (int64_t c = 0; c < p.bins[1] && share > 0; ++c)
        sum += share * columns.share(c, i % p.pixels[1]) * A(grad[r * p.bins[1] + c]);
    }
  }
  static_cast<T*>(p.to)[i] = T(sum);
}

}  // namespace

void forward(const Params& p, const tch_ops::Call& call) {
  const auto grid = tch_ops::Grid::covering(p.count * p.channels * p.bins[0] * p.bins[1]);
  tch_ops::dispatch(call, [&](auto element) { tch_ops::launch(call, pool<decltype(element)>, grid, p); });
}

void backward(const Params& p, const tch_ops::Call& call) {
  tch_ops::dispatch(call, [&](auto element) {
    using T = decltype(element);
    int64_t *images = call.scratch<int64_t>(4 * p.count), *numbers = images + p.count;
    int64_t *sorted_images = numbers + p.count, *sorted_numbers = sorted_images + p.count;
    tch_ops::launch(call, list_boxes<Accumulator<T>>, tch_ops::Grid::covering(p.count), p, images, numbers);

    // The first call only says how much memory the second needs.
    size_t bytes = 0;
    auto sort = [&](void* memory) {
      tch_ops::check(cub::DeviceRadixSort::SortPairs(memory, bytes, images, sorted_images, numbers,
                                                     sorted_numbers, p.count, 0, 64, call.stream));
    };
    sort(nullptr);
    sort(call.scratch(bytes));

    const auto grid = tch_ops::Grid::covering(p.images * p.channels * p.pixels[0] * p.pixels[1]);
    tch_ops::launch(call, gather<T>, grid, p, sorted_images, sorted_numbers);
  });
}
