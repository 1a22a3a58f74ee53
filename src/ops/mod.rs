//! The operators. Each module holds one's public function, schema, check, CPU path, launches and backward pass.

pub(crate) mod batch_norm;
mod check;
pub(crate) mod columns;
pub(crate) mod conv;
mod host;
pub(crate) mod irnn;
mod layout;
pub(crate) mod map;
pub(crate) mod matmul;
pub(crate) mod msd;
pub(crate) mod ncrelu;
mod out;
pub(crate) mod primitives;
mod product;
pub(crate) mod shift;
mod wanted;
pub(crate) mod window;

use tch::Tensor;

use crate::Result;
use crate::dispatch::{Definition, Operator, Value, exactly};

/// An operator of this crate.
trait Builtin: Operator {
    fn definition() -> &'static Definition;

    /// Calls it through the dispatcher, with every argument of its schema.
    fn call(arguments: &[Value]) -> Result<Vec<Tensor>> {
        crate::f_init()?;
        let definition = Self::definition();
        definition.handle()?.call_complete(arguments).map_err(|error| error.within(definition.name()))
    }

    fn call_one(arguments: &[Value]) -> Result<Tensor> {
        exactly(Self::call(arguments)?).map(|[output]| output)
    }
}

macro_rules! operators {
    ($($operator:ty $(: $how:ident)?,)*) => {
        $(impl Builtin for $operator {
            fn definition() -> &'static Definition {
                static DEFINITION: Definition = Definition::of::<$operator>()$(.$how())?;
                &DEFINITION
            }
        })*

        pub(crate) const ALL: &[fn() -> &'static Definition] = &[$(<$operator>::definition),*];
    };
}

operators! {
    batch_norm::Train<false>,
    batch_norm::Train<true>,
    batch_norm::Eval<false>,
    batch_norm::Eval<true>,
    batch_norm::Gradients<false>,
    batch_norm::Gradients<true>,
    batch_norm::Update,
    columns::Im2col,
    columns::Im2colOut,
    columns::Col2im,
    columns::Col2imOut,
    conv::Conv2d,
    conv::Depthwise,
    conv::ConvBackward,
    irnn::Irnn,
    irnn::IrnnBackward,
    map::Map,
    map::MapReduce,
    map::derivative::Gradient,
    map::derivative::Ties,
    primitives::arithmetic::Relu,
    primitives::arithmetic::Log,
    primitives::arithmetic::Exp,
    primitives::arithmetic::Add,
    primitives::arithmetic::Sub,
    primitives::arithmetic::Mul,
    primitives::arithmetic::Pow,
    primitives::arithmetic::Sum,
    primitives::arithmetic::Amax,
    primitives::movement::Reshape: composite,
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
