//! RoIAlign as the operator `example::roi_align`, with torchvision's conventions. `docs/cuda-files.md` walks through it.

mod cpu;

use std::sync::LazyLock;

use tch::{Kind, Tensor};
use tch_ops::dispatch::{
    Args, BackwardKernel, Handle, KernelPass, Operator, empty, register_with_backward, shape,
};
use tch_ops::{Error, Result};

tch_ops::include_kernels!();

/// How boxes are laid over the features.
#[derive(Debug, Clone, Copy)]
pub struct Pooling {
    /// The rows and columns of bins.
    pub size: [i64; 2],
    /// From the boxes' coordinates to the features'.
    pub scale: f64,
    /// The samples along each side of a bin. With 0 or less, one for each pixel, up to 4,096.
    pub samples: i64,
    /// Whether pixel centres lie at half coordinates.
    pub aligned: bool,
}

impl Pooling {
    fn of(args: &Args) -> Result<Self> {
        let (size, samples) = (args.ints("size")?, args.int("samples")?);
        let &[rows @ (1..), columns @ (1..)] = &size[..] else {
            return Err(Error::argument("size", "two numbers from 1", format_args!("{size:?}")));
        };
        if samples > 4096 {
            return Err(Error::argument("samples", "at most 4096", samples));
        }
        Ok(Self {
            size: [rows, columns],
            scale: args.float("scale")?,
            samples,
            aligned: args.bool("aligned")?,
        })
    }
}

/// `[N, C, H, W]` features and `[K, 5]` boxes (image, left, top, right, bottom) give `[K, C, rows, columns]`.
///
/// A box of an image that is not there gives zeros, since an error would have to wait for the GPU. The boxes get no
/// gradient.
pub fn roi_align(x: &Tensor, boxes: &Tensor, pooling: Pooling) -> Result<Tensor> {
    let Pooling { size, scale, samples, aligned } = pooling;
    let operator = OPERATOR.as_ref().map_err(Clone::clone)?;
    operator.call_for_tensor(&[
        x.into(),
        boxes.into(),
        size.into(),
        scale.into(),
        samples.into(),
        aligned.into(),
    ])
}

static OPERATOR: LazyLock<Result<Handle>> = LazyLock::new(register_with_backward::<RoiAlign>);

/// Registers the operator when the library is loaded, for Python and for TorchScript models.
// SAFETY: the loader calls what is in this section as C functions, after libtorch has set itself up.
#[unsafe(link_section = ".init_array")]
#[used]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        if let Err(error) = &*OPERATOR {
            eprintln!("{error}");
        }
    }
    on_load
};

fn accumulator(x: &Tensor) -> Kind {
    if x.kind() == Kind::Double { Kind::Double } else { Kind::Float }
}

type Launcher = unsafe fn(&Tensor, &roi::Params) -> Result<()>;

/// Of `from` and `to`, one has the shape of `x` and the other that of the bins. `to` is contiguous.
fn launch(launcher: Launcher, args: &Args, from: &Tensor, to: &Tensor) -> Result<()> {
    let (x, pooling) = (args.tensor("x")?, Pooling::of(args)?);
    let (images, channels, height, width) = x.size4()?;
    let (from, boxes) =
        (from.f_contiguous()?, args.tensor("boxes")?.f_to_kind(accumulator(x))?.f_contiguous()?);
    let params = roi::Params {
        from: from.data_ptr(),
        to: to.data_ptr(),
        boxes: boxes.data_ptr(),
        count: boxes.size()[0],
        images,
        channels,
        pixels: [height, width],
        bins: pooling.size,
        scale: pooling.scale,
        samples: pooling.samples.max(0) as i32,
        aligned: pooling.aligned,
    };
    // SAFETY: the three tensors are contiguous, on the device of `x`, and of the types and sizes that `roi.h` says.
    unsafe { launcher(x, &params) }
}

struct RoiAlign;

impl Operator for RoiAlign {
    const SCHEMA: &str = "example::roi_align(Tensor x, Tensor boxes, int[2] size, float scale=1., int samples=-1, \
                          bool aligned=False) -> Tensor";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let (x, boxes) = (args.tensor("x")?, args.tensor("boxes")?);
        let (features, list, [rows, columns]) = (shape(x)?, shape(boxes)?, Pooling::of(args)?.size);
        if features.len() != 4 || features[2].equals(0)? || features[3].equals(0)? || !x.is_floating_point() {
            return Err(Error::argument(
                "x",
                "floating [N, C, H, W] with pixels",
                format_args!("{features:?}"),
            ));
        }
        if list.len() != 2 || !list[1].equals(5)? {
            return Err(Error::argument("boxes", "the shape [K, 5]", format_args!("{list:?}")));
        }
        Ok(vec![empty(x, &[list[0].clone(), features[1].clone(), rows.into(), columns.into()], x.f_kind()?)?])
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        cpu::forward(args, &outputs[0])
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        launch(roi::forward, args, args.tensor("x")?, &outputs[0])
    }
}

impl BackwardKernel for RoiAlign {
    fn backward_cpu(pass: &KernelPass) -> Result<()> {
        let Some(dx) = pass.gradient("x")? else { return Ok(()) };
        cpu::backward(pass.args(), pass.grad(0)?, dx)
    }

    fn backward_cuda(pass: &KernelPass) -> Result<()> {
        let Some(dx) = pass.gradient("x")? else { return Ok(()) };
        launch(roi::backward, pass.args(), pass.grad(0)?, dx)
    }
}
