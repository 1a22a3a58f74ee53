// The image is [plane][row][column], and the columns are [plane][ky][kx][output row][output column].
#pragma once

#include "abi/index.h"
#include "abi/launch.h"

namespace tch_ops::im2col {

struct Im2colParams {
  void *image, *columns;
  int64_t planes;
  Axis y, x;
  // Rows of the kernel that lie `phases` apart read the same image rows, one output row later each. Such a
  // set, a *phase*, reads `rows` of them.
  int32_t phases, rows;
  int32_t planes_ahead;  // how far a thread prefetches
  int32_t vector;
};
TCH_OPS_LAUNCHER(im2col, Im2colParams);

struct Col2imParams {
  void *image, *columns;
  int64_t planes;
  Axis y, x;
  int32_t tap_rows, tap_columns;  // how many a thread loads before it adds the first
};
TCH_OPS_LAUNCHER(col2im, Col2imParams);

// Here the image is [sample][outer][slice][inner][run], and the stack
// [sample][window][outer][inner][tap][run].
struct StackParams {
  void *image, *stack;
  int64_t samples, outer, inner, run;
  Axis axis;
  int32_t vector, is_adjoint;
};
TCH_OPS_LAUNCHER(stack, StackParams);

}  // namespace tch_ops::im2col
