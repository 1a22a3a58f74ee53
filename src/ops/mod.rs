//! The operators. Each module holds one's public function, schema, check, CPU path and backward pass.

#![forbid(unsafe_code)]

pub(crate) mod batch_norm;
pub(crate) mod conv;
pub(crate) mod conv_nd;
pub(crate) mod im2col;
pub(crate) mod irnn;
pub(crate) mod map;
pub(crate) mod matmul;
pub(crate) mod msd;
pub(crate) mod ncrelu;
pub(crate) mod norms;
pub(crate) mod primitives;
pub(crate) mod shift;

use std::sync::OnceLock;

use tch::Tensor;

use crate::Result;
use crate::dispatch::{Args, Definition, Operator, Value, exactly};
use crate::kernels::inspection;
use crate::sys::ffi::Cast;

/// Once. If another copy of this crate in the process came first, its operators serve.
pub(crate) fn register_all() -> Result<()> {
    static REGISTERED: OnceLock<Result<()>> = OnceLock::new();
    let register = || {
        crate::sys::start()
            .and_then(|()| ALL.iter().try_for_each(|definition| definition().register().map(drop)))
    };
    REGISTERED.get_or_init(register).clone()
}

/// While a card is simulated, the CUDA path runs too, and launches nothing.
fn on_meta<O: Operator>(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
    if inspection::simulated().is_some() { O::cuda(args, outputs) } else { Ok(()) }
}

fn on_cpu<O: Operator>(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
    on_meta::<O>(args, outputs)?;
    O::cpu(args, outputs)
}

/// An operator of this crate.
pub(crate) trait Builtin: Operator {
    fn definition() -> &'static Definition;

    /// Calls it through the dispatcher, with every argument of its schema.
    fn call(arguments: &[Value]) -> Result<Vec<Tensor>> {
        register_all()?;
        let definition = Self::definition();
        definition.handle()?.call_complete(arguments).map_err(|error| error.within(definition.name()))
    }

    fn call_one(arguments: &[Value]) -> Result<Tensor> {
        exactly(Self::call(arguments)?).map(|[output]| output)
    }
}

macro_rules! operators {
    ($($operator:ty $(: $($how:ident($($setting:expr)?)).+)?,)*) => {
        $(impl Builtin for $operator {
            fn definition() -> &'static Definition {
                static DEFINITION: Definition = Definition::of::<$operator>()
                    .with_stages(on_cpu::<$operator>, on_meta::<$operator>)$($(.$how($($setting)?))+)?;
                &DEFINITION
            }
        })*

        const ALL: &[fn() -> &'static Definition] = &[$(<$operator>::definition),*];
    };
}

operators! {
    batch_norm::Train<false>: autocast(Cast::ResidualLikeFirst),
    batch_norm::Train<true>,
    batch_norm::Eval<false>: autocast(Cast::ResidualLikeFirst),
    batch_norm::Eval<true>,
    batch_norm::Gradients<false>,
    batch_norm::Gradients<true>,
    batch_norm::Update,
    batch_norm::BatchNormAct: autocast(Cast::ResidualLikeFirst),
    batch_norm::ActGradients,
    batch_norm::activated::ConvBatchNorm: composite().autocast(Cast::AllButAffineToLow),
    batch_norm::after_conv::AfterConv: autocast(Cast::AllButAffineToLow),
    batch_norm::folded::Folded: autocast(Cast::AllButAffineToLow),
    norms::Norm<false>: composite(),
    norms::Norm<true>: composite(),
    norms::WithStatistics<false>,
    norms::WithStatistics<true>,
    norms::Gradients<false>,
    norms::Gradients<true>,
    norms::after_depthwise::AfterDepthwise,
    im2col::Im2col,
    im2col::Im2colOut,
    im2col::Col2im,
    im2col::Col2imOut,
    conv::Conv2d,
    conv::Depthwise,
    conv::ConvBackward,
    conv_nd::Conv: composite(),
    conv_nd::ConvTranspose: composite(),
    conv_nd::fused::FusedConv,
    conv_nd::stack::Stack,
    conv_nd::stack::Unstack,
    conv_nd::depthwise::DepthwiseNdBackward,
    irnn::Irnn: autocast(Cast::AllLikeFirst),
    irnn::IrnnBackward,
    map::Map: autocast(Cast::AllToWidest),
    map::MapReduce: autocast(Cast::AllToWidest),
    map::dtype::Typed<false>: composite(),
    map::dtype::Typed<true>: composite(),
    map::derivative::Gradient,
    map::derivative::Ties,
    primitives::arithmetic::Relu,
    primitives::arithmetic::Log,
    primitives::arithmetic::Exp,
    primitives::arithmetic::Add: autocast(Cast::AllToWidest),
    primitives::arithmetic::Sub: autocast(Cast::AllToWidest),
    primitives::arithmetic::Mul: autocast(Cast::AllToWidest),
    primitives::arithmetic::Pow: autocast(Cast::AllToWidest),
    primitives::arithmetic::Sum,
    primitives::arithmetic::Amax,
    primitives::movement::Reshape: composite(),
    primitives::movement::Permute,
    primitives::movement::Slice,
    ncrelu::Ncrelu,
    ncrelu::Join,
    ncrelu::Split,
    msd::Conv,
    msd::ConvOut,
    msd::ConvBackward,
    msd::Block,
    msd::BlockBackward,
    matmul::Matmul,
    shift::Shift<false>,
    shift::Shift<true>,
    shift::conv::ShiftConv,
    shift::conv::InputGradient,
    shift::conv::WeightGradient,
}

/// Defines `name`, the panicking twin of `f_name`.
macro_rules! panicking {
    ($name:ident $(<$generic:ident: $bound:path>)? = $fallible:ident($($argument:ident: $type:ty),*) -> $result:ty) => {
        #[doc = concat!("[`", stringify!($fallible), "`], panicking on an error.")]
        #[track_caller]
        pub fn $name $(<$generic: $bound>)? ($($argument: $type),*) -> $result {
            $crate::error::or_panic($fallible($($argument),*))
        }
    };
}
use panicking;
