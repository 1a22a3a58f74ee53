//! Expressions over masks, labels and byte images, with a result of the type asked for.

use std::borrow::Borrow;

use tch::{Kind, Tensor};

use super::{Map, MapReduce, list};
use crate::dispatch::{Args, Operator, Value};
use crate::error::require;
use crate::ops::{Builtin, panicking};
use crate::sys::ffi::kind_code;
use crate::{Error, Result};

/// [`f_map`](crate::f_map) of any mix of floating, integer and boolean inputs. It computes in f32, or in f64 if an
/// input or `kind` is that, and gives the floating type `kind`.
///
/// ```
/// use tch::{Kind, Tensor};
/// let (bytes, mask) = (Tensor::from_slice(&[51u8, 255]), Tensor::from_slice(&[true, false]));
/// let y = tch_ops::f_map_dtype("a / 255 * b", &[bytes, mask], Kind::Float)?;
/// assert_eq!(Vec::<f32>::try_from(y)?, [0.2, 0.0]);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_map_dtype<T: Borrow<Tensor>>(expression: &str, inputs: &[T], kind: Kind) -> Result<Tensor> {
    Typed::<false>::call_one(&[expression.into(), list(inputs), i64::from(kind_code(kind)?).into()])
}
panicking!(map_dtype<T: Borrow<Tensor>> = f_map_dtype(expression: &str, inputs: &[T], kind: Kind) -> Tensor);

/// [`f_map_reduce`](crate::f_map_reduce), with the types of [`f_map_dtype`].
///
/// ```
/// use tch::{Kind, Tensor};
/// let (guess, label) = (Tensor::from_slice(&[1i64, 2, 3, 4]), Tensor::from_slice(&[1u8, 2, 3, 0]));
/// let accuracy = tch_ops::f_map_reduce_dtype("a == b", &[guess, label], "mean", &[], false, Kind::Float)?;
/// assert_eq!(accuracy.double_value(&[]), 0.75);
/// # Ok::<(), tch_ops::Error>(())
/// ```
pub fn f_map_reduce_dtype<T: Borrow<Tensor>>(
    expression: &str,
    inputs: &[T],
    reduction: &str,
    dims: &[i64],
    keepdim: bool,
    kind: Kind,
) -> Result<Tensor> {
    let (inputs, code) = (list(inputs), i64::from(kind_code(kind)?).into());
    Typed::<true>::call_one(&[expression.into(), inputs, reduction.into(), dims.into(), keepdim.into(), code])
}
panicking!(map_reduce_dtype<T: Borrow<Tensor>> = f_map_reduce_dtype(expression: &str, inputs: &[T], reduction: &str, dims: &[i64], keepdim: bool, kind: Kind) -> Tensor);

/// The type that the inputs are converted to. Halves are computed in f32 anyway, so the result's type serves if it
/// holds every input exactly.
fn common_kind(inputs: &[Tensor], result: Kind) -> Result<Kind> {
    use Kind::*;
    let mut common = result;
    for (index, input) in inputs.iter().enumerate() {
        let kind = input.f_kind()?;
        let is_real =
            matches!(kind, Bool | Uint8 | Int8 | Int16 | Int | Int64 | Half | BFloat16 | Float | Double);
        let name = format_args!("inputs[{index}]");
        require!(is_real, name, "a floating, integer or boolean type", format_args!("{kind:?}"));
        if kind == Double || common == Double {
            common = Double;
        } else if kind != result && !matches!(kind, Bool | Uint8 | Int8) {
            common = Float;
        }
    }
    Ok(common)
}

pub struct Typed<const REDUCES: bool>;

impl<const REDUCES: bool> Operator for Typed<REDUCES> {
    const SCHEMA: &str = if REDUCES {
        "tch_ops::map_reduce.dtype(str expression, Tensor[] inputs, str reduction, int[]? dims=None, \
         bool keepdim=False, *, ScalarType dtype) -> Tensor"
    } else {
        "tch_ops::map.dtype(str expression, Tensor[] inputs, *, ScalarType dtype) -> Tensor"
    };
    const CPU_SCALARS: bool = true;

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let (inputs, code) = (args.tensors("inputs")?, args.int("dtype")?);
        let result = [Kind::Float, Kind::Double, Kind::Half, Kind::BFloat16]
            .into_iter()
            .find(|&kind| kind_code(kind).is_ok_and(|own| i64::from(own) == code))
            .ok_or_else(|| Error::argument("dtype", "Float, Double, Half or BFloat16", "another type"))?;
        let common = common_kind(inputs, result)?;
        let converted = inputs.iter().map(|input| input.f_to_kind(common)).collect::<Result<_, _>>()?;
        let mut arguments = vec![args.str("expression")?.into(), Value::Tensors(converted)];
        let y = if REDUCES {
            for name in ["reduction", "dims", "keepdim"] {
                arguments.push(args.value(name)?.plain_copy());
            }
            MapReduce::call_one(&arguments)?
        } else {
            Map::call_one(&arguments)?
        };
        Ok(vec![y.f_to_kind(result)?])
    }
}
