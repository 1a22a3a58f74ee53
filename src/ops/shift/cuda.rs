//! The shift convolution on CUDA: `planes.cu` and `patches.cu` of `csrc/ops/shift` where they apply, and otherwise a
//! product that gathers single elements.

use std::ffi::c_void;

use tch::Tensor;

use super::Moves;
use crate::Result;
use crate::cuda::launch::{Divisor, PROCESSORS, address, ceil_div, kernel};
use crate::ops::conv::dense::Convolution;
use crate::ops::conv::plan::Plan;
use crate::ops::layout::Layout;
use crate::ops::product::{Finish, Index, Output, Parts, Shifts, has_hopper_kernel};

/// The kernels keep a table of the channels in shared memory.
const MAX_CHANNELS: i64 = 2048;

#[repr(C)]
struct PlanesParams {
    x: *mut c_void,
    y: *mut c_void,
    weight: *mut c_void,
    bias: *mut c_void,
    distances: *const i64,
    across: Divisor,
    down: Divisor,
    sizes: [i32; 4],
    parts: i32,
}
kernel!(shift_planes, PlanesParams);

#[repr(C)]
struct PatchesParams {
    x: *mut c_void,
    y: *mut c_void,
    weight: *mut c_void,
    finish: Finish,
    distances: *const i64,
    sizes: [i32; 5],
    parts: i32,
}
kernel!(shift_patches, PatchesParams);

enum Kernel {
    Planes,
    Patches,
}

pub struct Launches<'a> {
    plan: &'a Plan<'a>,
    shifts: Shifts,
    conv: Convolution,
}

impl<'a> Launches<'a> {
    /// The shifts are dense, and int64.
    pub fn new(plan: &'a Plan, moves: Moves<'a>) -> Result<Self> {
        let shifts = Shifts { distances: moves.shifts.data_ptr().cast(), border: moves.border };
        Ok(Self { conv: Convolution::new(plan, Some(shifts))?, plan, shifts })
    }

    fn kernel(&self, tensors: [&Tensor; 3]) -> Result<Option<Kernel>> {
        let (conv, pack) = (&self.conv, self.conv.machine.pack());
        let ([batch, channels, height, width], widest) =
            (conv.input_sizes(), conv.channels.max(conv.filters));
        let is_plain = conv.machine.has_tensor_cores()
            && (self.shifts.border, self.plan.window.stride, channels % pack) == ([0; 2], [1; 2], 0)
            && tensors.iter().all(|tensor| tensor.data_ptr().addr().is_multiple_of(16))
            && widest <= MAX_CHANNELS
            && height * width < (1 << 29) / widest
            && batch * height * width < 1 << 27;
        Ok(match conv.layout {
            _ if !is_plain => None,
            Layout::Contiguous => (width % pack == 0).then_some(Kernel::Planes),
            Layout::ChannelsLast => (pack == 8 && conv.filters % 8 == 0 && has_hopper_kernel(&conv.machine)?)
                .then_some(Kernel::Patches),
        })
    }

    /// The 8 filters that a warp of `planes.cu` has several times.
    fn columns(&self) -> i64 {
        if self.conv.filters <= 16 { 2 } else { 8 }
    }

    /// # Safety
    /// The three are dense with the plan's sizes. With `parts`, the last is that many partial sums.
    unsafe fn launch(
        &self,
        kernel: Kernel,
        [x, y, weight]: [*mut c_void; 3],
        bias: Option<&Tensor>,
        parts: i64,
    ) -> Result<()> {
        let (Self { conv, shifts: Shifts { distances, .. }, .. }, pack) = (self, self.conv.machine.pack());
        let (distances, bias, parts, [batch, channels, height, width]) =
            (*distances, address(bias), parts as i32, conv.input_sizes());
        match kernel {
            Kernel::Planes => {
                let [across, down] = [width / pack, height].map(Divisor::new);
                let sizes = [batch * height * width / pack, channels, conv.filters, self.columns()]
                    .map(|size| size as i32);
                // SAFETY: the caller vouches for the tensors, and `kernel` has checked the rest.
                unsafe {
                    PlanesParams { x, y, weight, bias, distances, across, down, sizes, parts }
                        .launch(&conv.machine.target)
                }
            }
            Kernel::Patches => {
                let finish = Finish { bias, bias_strides: [0, 1, 0], relu: 0 };
                let sizes = [batch, height, width, channels, conv.filters].map(|size| size as i32);
                // SAFETY: as above.
                unsafe {
                    PatchesParams { x, y, weight, finish, distances, sizes, parts }
                        .launch(&conv.machine.target)
                }
            }
        }
    }

    pub fn forward(&self, bias: Option<&Tensor>, y: &Tensor) -> Result<()> {
        let (x, weight) = (self.conv.layout.arranged(self.plan.x)?, self.plan.weight.f_contiguous()?);
        let Some(kernel) = self.kernel([&x, y, &weight])? else {
            return self.conv.forward(&x, &weight, bias, false, y);
        };
        let bias = bias.map(Tensor::f_contiguous).transpose()?;
        // SAFETY: all are dense, with the plan's sizes.
        unsafe { self.launch(kernel, [&x, y, &weight].map(Tensor::data_ptr), bias.as_ref(), 0) }
    }

    /// `gradient` is contiguous.
    pub fn weight_gradient(&self, grad: &Tensor, gradient: &Tensor) -> Result<()> {
        let (conv, x, grad) =
            (&self.conv, self.conv.layout.arranged(self.plan.x)?, self.conv.layout.arranged(grad)?);
        let Some(kernel) = self.kernel([&x, &grad, gradient])? else {
            return conv.backward([&grad, &x, self.plan.weight], None, Some(gradient));
        };
        let (filters, channels) = (Index::plain(conv.filters, conv.channels), Index::plain(conv.channels, 1));
        // The tile of channels and filters, and how many of them a multiprocessor has at once.
        let (rows, columns, tile, resident) = match kernel {
            Kernel::Planes => {
                (filters, channels, [32, 8 * self.columns()], if self.columns() == 2 { 12 } else { 8 })
            }
            Kernel::Patches => (channels, filters, [128, 256], 1),
        };
        let tiles = ceil_div(conv.channels, tile[0]) * ceil_div(conv.filters, tile[1]);
        let parts = (PROCESSORS * resident / tiles).min(x.numel() as i64 / conv.channels / 256).max(1);
        let sums = Parts::new(
            parts,
            [1; 2],
            Output { data: gradient.data_ptr(), rows, columns, batch: [0; 2] },
            &conv.machine,
        )?;
        // SAFETY: all are dense, with the plan's sizes, and the partial sums were allocated for them.
        unsafe {
            self.launch(kernel, [x.data_ptr(), grad.data_ptr(), sums.data()], None, parts)?;
            sums.add_up(Finish::NOTHING, 1, &conv.machine)
        }
    }
}
