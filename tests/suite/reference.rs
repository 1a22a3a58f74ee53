//! What each operator computes, written with tch's built-ins. Autograd through these gives the gradients.
//! The tests run them in f64; the benchmark times them.

use tch::Tensor;
use tch_ops::{Activation, BatchNormOptions, ConvOptions, ConvTransposeOptions, Window};

fn pad_symmetric(x: &Tensor, width: i64) -> Tensor {
    (2..x.dim() as i64).fold(x.shallow_clone(), |x, axis| {
        let edge = |start| x.narrow(axis, start, width).flip(axis);
        Tensor::cat(&[edge(0), x.shallow_clone(), edge(-width)], axis)
    })
}

fn dilated(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, dilation: i64) -> Tensor {
    match x.dim() {
        4 => x.conv2d(weight, bias, [1; 2], [0; 2], [dilation; 2], 1),
        _ => x.conv3d(weight, bias, [1; 3], [0; 3], [dilation; 3], 1),
    }
}

pub fn msd_conv(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, dilation: i64, relu: bool) -> Tensor {
    let y = dilated(&pad_symmetric(x, dilation), weight, bias, dilation);
    if relu { y.relu() } else { y }
}

/// Each channel is padded once, by the largest dilation.
///
/// In half precision, one rounding that falls the other way moves later ReLUs across zero. So, given the
/// `stored` result of a block, each layer is computed from the stored channels before it, and is checked by itself.
pub fn msd_block(
    x: &Tensor,
    weights: &[Tensor],
    bias: &Tensor,
    dilations: &[i64],
    stored: Option<&Tensor>,
) -> Tensor {
    let margin = *dilations.iter().max().unwrap();
    let biases = bias.split_with_sizes(weights.iter().map(|weight| weight.size()[0]).collect::<Vec<_>>(), 0);
    let (mut channels, mut padded) = (vec![x.shallow_clone()], pad_symmetric(x, margin));
    for ((weight, bias), &dilation) in weights.iter().zip(&biases).zip(dilations) {
        let crop = |y: Tensor, axis: usize| y.narrow(axis as i64, margin - dilation, x.size()[axis]);
        let y = (2..x.dim()).fold(dilated(&padded, weight, Some(bias), dilation), crop).relu();
        let as_stored =
            stored.map(|stored| (stored.narrow(1, weight.size()[1], weight.size()[0]) - &y).detach() + &y);
        padded = Tensor::cat(&[padded, pad_symmetric(as_stored.as_ref().unwrap_or(&y), margin)], 1);
        channels.push(y);
    }
    Tensor::cat(&channels, 1)
}

pub fn ncrelu(x: &Tensor) -> Tensor {
    Tensor::cat(&[x.masked_fill(&x.lt(0), 0), x.masked_fill(&x.ge(0), 0)], 1)
}

/// The pixels that one tap of the kernel meets, as a view of the padded image.
fn tap_view(padded: &Tensor, tap: [i64; 2], kernel: [i64; 2], window: Window) -> Tensor {
    (0..2).fold(padded.shallow_clone(), |view, i| {
        let (axis, step) = (padded.dim() - 2 + i, window.dilation[i]);
        let end = padded.size()[axis] - (kernel[i] - 1 - tap[i]) * step;
        view.slice(axis as i64, tap[i] * step, end, window.stride[i])
    })
}

pub fn im2col(x: &Tensor, kernel: [i64; 2], window: Window) -> Tensor {
    let [rows, columns] = window.padding;
    let padded = x.constant_pad_nd([columns, columns, rows, rows]);
    let row = |p| {
        Tensor::stack(
            &(0..kernel[1]).map(|q| tap_view(&padded, [p, q], kernel, window)).collect::<Vec<_>>(),
            -3,
        )
    };
    Tensor::stack(&(0..kernel[0]).map(row).collect::<Vec<_>>(), -4)
}

pub fn col2im(col: &Tensor, size: Option<[i64; 2]>, window: Window) -> Tensor {
    let shape = col.size();
    let (planes, &[kh, kw, ho, wo]) = shape.split_last_chunk().unwrap();
    let reach = |i: usize| ([ho, wo][i] - 1) * window.stride[i] + window.dilation[i] * ([kh, kw][i] - 1) + 1;
    let size = size.unwrap_or([0, 1].map(|i| reach(i) - 2 * window.padding[i]));
    let padded = col.new_zeros(
        [planes, &[0, 1].map(|i| size[i] + 2 * window.padding[i])].concat(),
        (col.kind(), col.device()),
    );
    for tap in 0..kh * kw {
        let _ = tap_view(&padded, [tap / kw, tap % kw], [kh, kw], window)
            .g_add_(&col.select(-4, tap / kw).select(-3, tap % kw));
    }
    padded.narrow(-2, window.padding[0], size[0]).narrow(-1, window.padding[1], size[1])
}

pub fn irnn(x: &Tensor, weight: &Tensor, bias: &Tensor) -> Tensor {
    let scan = |(direction, (axis, reverse)): (i64, (i64, bool))| {
        let [weight, bias] = [weight, bias].map(|parameter| parameter.get(direction).unsqueeze(1));
        let mut states = x.unbind(axis);
        let mut order: Vec<_> = states.iter_mut().collect();
        if reverse {
            order.reverse();
        }
        // The unused product gives the parameters of a line of one pixel their gradient of zero.
        let lone = (order.len() == 1).then(|| (&weight + &bias) * 0.0);
        *order[0] = lone.map_or_else(|| order[0].relu(), |zero| (zero + &*order[0]).relu());
        (1..order.len()).for_each(|t| *order[t] = (&weight * &*order[t - 1] + &bias + &*order[t]).relu());
        Tensor::stack(&states, axis)
    };
    Tensor::cat(&(0..).zip([(2, true), (3, false), (2, false), (3, true)]).map(scan).collect::<Vec<_>>(), 1)
}

pub fn batch_norm(
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    options: BatchNormOptions,
) -> [Tensor; 3] {
    let rows = x.movedim(options.channel_dim, 0).flatten(1, -1);
    let mean = rows.mean_dim(1, false, None);
    let var = (rows - mean.unsqueeze(1)).square().mean_dim(1, false, None);
    [batch_norm_eval(x, weight, bias, &mean, &var, options), mean.detach(), var.detach()]
}

pub fn batch_norm_eval(
    x: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    mean: &Tensor,
    var: &Tensor,
    options: BatchNormOptions,
) -> Tensor {
    let y = (x.movedim(options.channel_dim, -1) - mean) / (var + options.eps).sqrt();
    let y = weight.into_iter().fold(y, |y, weight| y * weight);
    let y = bias.into_iter().fold(y, |y, bias| y + bias).movedim(-1, options.channel_dim);
    let y = options.residual.into_iter().fold(y, |y, residual| y + residual);
    if options.relu { y.relu() } else { y }
}

/// One product per tap, since the CPU path is libtorch's convolution.
pub fn conv2d(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, window: Window, groups: i64) -> Tensor {
    let (_, _, kh, kw) = weight.size4().unwrap();
    let [rows, columns] = window.padding;
    let padded =
        x.constant_pad_nd([columns, columns, rows, rows]).unflatten(1, [groups, x.size()[1] / groups]);
    let product = |tap: i64| {
        let pixels = tap_view(&padded, [tap / kw, tap % kw], [kh, kw], window);
        let filters = weight.select(3, tap % kw).select(2, tap / kw).unflatten(0, [groups, -1]);
        Tensor::einsum("ngchw,goc->ngohw", &[pixels, filters], None::<i64>)
    };
    let y = (1..kh * kw).fold(product(0), |sum, tap| sum + product(tap)).flatten(1, 2);
    bias.into_iter().fold(y, |y, bias| y + bias.view([-1, 1, 1]))
}

/// Of a convolution of any rank. Each list has one number for each axis.
#[derive(Clone, Debug)]
pub struct Geometry {
    pub kernel: Vec<i64>,
    pub stride: Vec<i64>,
    pub padding: Vec<i64>,
    pub dilation: Vec<i64>,
    pub output_padding: Vec<i64>,
    pub groups: i64,
}

impl Geometry {
    pub fn options(&self) -> ConvOptions {
        let Self { stride, padding, dilation, groups, .. } = self;
        ConvOptions::default().stride(stride).padding(padding).dilation(dilation).groups(*groups)
    }

    pub fn transposed_options(&self) -> ConvTransposeOptions {
        let Self { stride, padding, dilation, output_padding, groups, .. } = self;
        let options = ConvTransposeOptions::default().stride(stride).padding(padding).dilation(dilation);
        options.output_padding(output_padding).groups(*groups)
    }

    pub fn reach(&self, axis: usize) -> i64 {
        self.dilation[axis] * (self.kernel[axis] - 1) + 1
    }

    pub fn output_sides(&self, sides: &[i64]) -> Vec<i64> {
        (0..sides.len())
            .map(|i| (sides[i] + 2 * self.padding[i] - self.reach(i)) / self.stride[i] + 1)
            .collect()
    }

    /// For each tap, its weights as `[groups, a, b]`, and the view of `padded` `[N, groups, c, …]` that it meets in
    /// `windows` windows along each axis.
    fn taps(&self, weight: &Tensor, padded: &Tensor, windows: &[i64]) -> Vec<(Tensor, Tensor)> {
        let all = vec![(weight.unflatten(0, [self.groups, -1]), padded.shallow_clone())];
        (0..windows.len()).fold(all, |taps, axis| {
            let (step, stride) = (self.dilation[axis], self.stride[axis]);
            let tap = |(weight, view): &(Tensor, Tensor), p: i64| {
                let end = p * step + (windows[axis] - 1) * stride + 1;
                (weight.select(3, p), view.slice(3 + axis as i64, p * step, end, stride))
            };
            taps.iter().flat_map(|so_far| (0..self.kernel[axis]).map(move |p| tap(so_far, p))).collect()
        })
    }
}

fn with_bias(y: Tensor, bias: Option<&Tensor>) -> Tensor {
    bias.into_iter().fold(y, |y, bias| (y.movedim(1, -1) + bias).movedim(-1, 1))
}

pub fn conv(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, geometry: &Geometry) -> Tensor {
    let pads: Vec<_> = geometry.padding.iter().rev().flat_map(|&padding| [padding; 2]).collect();
    let padded = x.constant_pad_nd(pads).unflatten(1, [geometry.groups, x.size()[1] / geometry.groups]);
    let taps = geometry.taps(weight, &padded, &geometry.output_sides(&x.size()[2..]));
    let products =
        taps.iter().map(|(weight, view)| Tensor::einsum("ngc...,goc->ngo...", &[view, weight], None::<i64>));
    with_bias(products.sum::<Tensor>().flatten(1, 2), bias)
}

pub fn conv_transpose(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, geometry: &Geometry) -> Tensor {
    let (shape, groups) = (x.size(), geometry.groups);
    let sides: Vec<_> = (0..shape.len() - 2)
        .map(|i| (shape[2 + i] - 1) * geometry.stride[i] + geometry.reach(i) + geometry.output_padding[i])
        .collect();
    let y = x.new_zeros([&[shape[0], groups, weight.size()[1]], &sides[..]].concat(), (x.kind(), x.device()));
    // Autograd follows writes through views that were taken beforehand only if it knew their base.
    let y = y.set_requires_grad(true) * 1;
    let x = x.unflatten(1, [groups, shape[1] / groups]);
    for (weight, mut view) in geometry.taps(weight, &y, &shape[2..]) {
        let _ = view.g_add_(&Tensor::einsum("ngc...,gco->ngo...", &[&x, &weight], None::<i64>));
    }
    let crop =
        |y: Tensor, i: usize| y.narrow(2 + i as i64, geometry.padding[i], sides[i] - 2 * geometry.padding[i]);
    with_bias((0..sides.len()).fold(y.flatten(1, 2), crop), bias)
}

pub fn activate(y: &Tensor, residual: Option<&Tensor>, activation: Activation) -> Tensor {
    let y = residual.map_or_else(|| y.shallow_clone(), |residual| y + residual);
    match activation {
        Activation::None => y,
        Activation::Relu => y.relu(),
        Activation::Relu6 => y.relu6(),
        Activation::Silu => y.silu(),
        Activation::Gelu => y.gelu("none"),
        Activation::Hardswish => y.hardswish(),
        other => panic!("no reference for {other}"),
    }
}

pub fn layer_norm(x: &Tensor, weight: Option<&Tensor>, bias: Option<&Tensor>, eps: f64, dim: i64) -> Tensor {
    let rows = x.movedim(dim, -1);
    rows.layer_norm(&rows.size()[x.dim() - 1..], weight, bias, eps, false).movedim(-1, dim)
}

pub fn matmul(a: &Tensor, b: &Tensor) -> Tensor {
    let left = if a.dim() == 1 { "k" } else { "...ik" };
    let right = if b.dim() == 1 { "k" } else { "...kj" };
    let result = [if a.dim() == 1 { "" } else { "i" }, if b.dim() == 1 { "" } else { "j" }].concat();
    Tensor::einsum(&format!("{left},{right}->...{result}"), &[a, b], None::<i64>)
}

/// Each channel is a window of its padded plane.
pub fn shift(x: &Tensor, shifts: &Tensor, keep_border: Option<[i64; 2]>) -> Tensor {
    let (batch, _, height, width) = x.size4().unwrap();
    let moved = |(plane, channel): (&Tensor, i64)| {
        let [dy, dx] = [0, 1].map(|axis| shifts.int64_value(&[channel, axis]));
        slice(plane, &[0, dy, dx], &[batch, dy + height, dx + width])
    };
    let y = Tensor::stack(&x.unbind(1).iter().zip(0..).map(moved).collect::<Vec<_>>(), 1);
    let [rows, columns] = keep_border.unwrap_or([0, 0]);
    let is_inner = |size, margin| {
        Tensor::from_slice(&(0..size).map(|i| i >= margin && i < size - margin).collect::<Vec<_>>())
    };
    y.where_self(&is_inner(height, rows).unsqueeze(1).logical_and(&is_inner(width, columns)), x)
}

pub fn reduce(x: &Tensor, reduction: &str, dims: &[i64], keepdim: bool) -> Tensor {
    match reduction {
        "sum" => x.sum_dim_intlist(dims, keepdim, None),
        "mean" => x.mean_dim(dims, keepdim, None),
        "max" => x.amax(dims, keepdim),
        _ => x.amin(dims, keepdim),
    }
}

pub fn slice(x: &Tensor, starts: &[i64], stops: &[i64]) -> Tensor {
    (0..x.dim()).fold(x.shallow_clone(), |x, axis| {
        let (before, after) = ((-starts[axis]).max(0), (stops[axis] - x.size()[axis]).max(0));
        let padded = x.constant_pad_nd([vec![0; 2 * (x.dim() - 1 - axis)], vec![before, after]].concat());
        padded.narrow(axis as i64, starts[axis] + before, stops[axis] - starts[axis])
    })
}
