// What Rust and CUDA both see. The build derives the Rust module `roi` from it.
#pragma once

#include <tch_ops.cuh>

// All tensors are contiguous.
struct Params {
  const void* from;   // the features, or in the backward pass the gradient of the bins
  void* to;           // the bins, or the gradient of the features
  const void* boxes;  // [count, 5] in the accumulator's type: image, left, top, right, bottom
  int64_t count, images, channels;
  int64_t pixels[2], bins[2];  // rows, columns
  double scale;
  int32_t samples;
  bool aligned;
};

void forward(const Params&, const tch_ops::Call&);
void backward(const Params&, const tch_ops::Call&);
