//! Splits the work for the kernels of `csrc/ops/batch_norm`, which describe each field.

use std::ffi::c_void;
use std::ptr;

use tch::{Kind, Tensor};

use super::operators::{Forward, Reverse};
use super::plan::Settings;
use crate::Result;
use crate::cuda::launch::{PROCESSORS, Target, address, ceil_div, kernel};
use crate::dispatch::empty;
use crate::ops::check::accumulator;

#[repr(C)]
struct Split {
    sizes: [i64; 3],
    partials: *mut c_void,
    inverse_count: f64,
    parts: i32,
    by_columns: i32,
    may_wait: i32,
}

#[repr(C)]
struct PerChannel {
    data: *mut c_void,
    is_wide: i32,
}

impl PerChannel {
    fn of(tensor: Option<&Tensor>) -> Self {
        Self {
            data: address(tensor),
            is_wide: tensor.map(Tensor::kind).is_some_and(|kind| kind == accumulator(kind)).into(),
        }
    }
}

#[repr(C)]
struct Common {
    split: Split,
    per_channel: [PerChannel; 4],
    eps: f64,
    ceiling: f64,
}

#[repr(C)]
struct ForwardParams {
    common: Common,
    x: *mut c_void,
    residual: *mut c_void,
    output: *mut c_void,
    training: i32,
    relu: i32,
}
kernel!(batch_norm_forward, ForwardParams);

#[repr(C)]
struct BackwardParams {
    common: Common,
    grad: *mut c_void,
    x: *mut c_void,
    output: *mut c_void,
    masked_grad: *mut c_void,
    x_gradient: *mut c_void,
    gradients: [PerChannel; 4],
    corrections: *mut c_void,
    relu: i32,
    sums: i32,
}
kernel!(batch_norm_backward, BackwardParams);

#[repr(C)]
struct UpdateParams {
    statistics: [PerChannel; 4],
    channels: i64,
    momentum: f64,
    unbiasing: f64,
}
kernel!(batch_norm_update, UpdateParams);

/// Whether to go by columns, and into how many parts. A pass would like to keep `kept` tensors on chip.
fn divide([outer, channels, inner]: [i64; 3], element_bytes: i64, kept: i64) -> (bool, i64) {
    let (run, channel_bytes) = (inner * element_bytes, outer * inner * element_bytes);
    // Columns serve runs that are too short or too ragged for wide loads.
    if outer >= 16 && (run < 128 || (run < 4096 && inner % 4 != 0)) {
        let across = ceil_div(channels * run, 512);
        let rows_per_step = 256 / ceil_div(channels * run, 16).min(32);
        // Two blocks fit a multiprocessor. A thread's f32 sums stay short, and the partial sums below the input.
        let parts = (2 * PROCESSORS / across).max(outer / (rows_per_step * 4096));
        return (true, parts.clamp(1, ceil_div(outer, 8 * rows_per_step).min(outer / 16)));
    }
    // Two parts fit a multiprocessor's shared memory on Hopper, and one on every card.
    let most = 98 << 10;
    let part_bytes = (kept * channel_bytes * channels / (4 * PROCESSORS)).clamp(16 << 10, most);
    let whole = if channels >= PROCESSORS { most } else { 32 << 10 };
    (false, if kept * channel_bytes <= whole { 1 } else { ceil_div(kept * channel_bytes, part_bytes) })
}

impl Common {
    /// Also returns the tensors that own its memory, the last of which starts with room for `spare` pairs of f64.
    fn new(
        settings: &Settings,
        x: &Tensor,
        per_channel: [Option<&Tensor>; 4],
        sums: bool,
        kept: i64,
        spare: i64,
    ) -> Result<(Self, [Option<Tensor>; 5])> {
        let sizes @ [outer, channels, inner] = settings.sizes;
        let (by_columns, parts) = divide(sizes, x.f_kind()?.elt_size_in_bytes() as i64, kept);
        let mut owners = [const { None }; 5];
        for (owner, tensor) in owners.iter_mut().zip(per_channel) {
            *owner = tensor.filter(|tensor| !tensor.is_contiguous()).map(Tensor::f_contiguous).transpose()?;
        }
        let (may_wait, has_partials) =
            (!by_columns && parts <= 2 * PROCESSORS, sums && (by_columns || parts > 1));
        let pairs =
            spare + if has_partials { parts * channels * if by_columns { inner } else { 1 } } else { 0 };
        owners[4] = (pairs > 0).then(|| empty(x, &[(2 * pairs).into()], Kind::Double)).transpose()?;
        if let Some(scratch) = owners[4].as_mut().filter(|_| has_partials && may_wait) {
            let _ = scratch.f_zero_()?;
        }
        let split = Split {
            sizes,
            partials: if has_partials {
                address(owners[4].as_ref()).wrapping_byte_add(16 * spare as usize)
            } else {
                ptr::null_mut()
            },
            inverse_count: 1.0 / (outer * inner) as f64,
            parts: parts as i32,
            by_columns: by_columns.into(),
            may_wait: may_wait.into(),
        };
        let per_channel = std::array::from_fn(|i| PerChannel::of(owners[i].as_ref().or(per_channel[i])));
        Ok((Self { split, per_channel, eps: settings.eps, ceiling: settings.ceiling }, owners))
    }
}

pub fn forward(settings: &Settings, pass: &Forward) -> Result<()> {
    let x = settings.layout.arranged(pass.x)?;
    let residual = pass.residual.map(|residual| settings.layout.arranged(residual)).transpose()?;
    let (common, _owners) = Common::new(settings, &x, pass.per_channel, pass.training, 1, 0)?;
    let params = ForwardParams {
        common,
        x: x.data_ptr(),
        residual: address(residual.as_ref()),
        output: pass.output.data_ptr(),
        training: pass.training.into(),
        relu: settings.relu.into(),
    };
    // SAFETY: the plan has checked all shapes and types, and all tensors are dense in its layout.
    unsafe { params.launch(&Target::of(&x)?) }
}

pub fn backward(settings: &Settings, pass: Reverse) -> Result<()> {
    let (x, grad) = (settings.layout.arranged(pass.x)?, settings.layout.arranged(pass.grad)?);
    let output = pass.output.map(|output| settings.layout.arranged(output)).transpose()?;
    let sums = pass.training || output.is_some() || pass.per_channel_gradients.iter().any(Option::is_some);
    let (common, [_weight, _bias, _mean, _var, scratch]) = Common::new(
        settings,
        &x,
        pass.per_channel,
        sums,
        2,
        if pass.training { settings.sizes[1] } else { 0 },
    )?;
    let params = BackwardParams {
        common,
        grad: grad.data_ptr(),
        x: x.data_ptr(),
        output: address(output.as_ref()),
        // If nobody wants it, it waits where the input's gradient will replace it.
        masked_grad: address(output.as_ref().and(pass.masked_grad.as_ref().or(pass.x_gradient.as_ref()))),
        x_gradient: address(pass.x_gradient.as_ref()),
        gradients: pass.per_channel_gradients.each_ref().map(|gradient| PerChannel::of(gradient.as_ref())),
        corrections: address(scratch.as_ref().filter(|_| pass.training)),
        relu: settings.relu.into(),
        sums: sums.into(),
    };
    // SAFETY: the plan has checked all shapes and types, and all tensors are dense in its layout.
    unsafe { params.launch(&Target::of(&x)?) }
}

pub fn update(
    running: [&Tensor; 2],
    batch: [&Tensor; 2],
    x: &Tensor,
    momentum: f64,
    unbiasing: f64,
) -> Result<()> {
    let (mean, var) = (batch[0].f_contiguous()?, batch[1].f_contiguous()?);
    let statistics = [running[0], running[1], &mean, &var].map(|tensor| PerChannel::of(Some(tensor)));
    // SAFETY: all four are contiguous, and their lengths and types were checked.
    unsafe {
        UpdateParams { statistics, channels: mean.numel() as i64, momentum, unbiasing }
            .launch(&Target::of(x)?)
    }
}
