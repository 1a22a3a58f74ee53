//! An operator's arguments.

use std::sync::Arc;

use tch::{Device, Tensor};

use super::Dim;
use crate::{Error, Result};

/// An argument or a result of an operator.
#[derive(Debug)]
#[non_exhaustive]
pub enum Value {
    /// An optional argument that is absent.
    None,
    /// `bool`
    Bool(bool),
    /// `int` or `SymInt`
    Int(Dim),
    /// `float`
    Float(f64),
    /// `str`
    Str(String),
    /// `Tensor`
    Tensor(Tensor),
    /// `int[]` or `SymInt[]`
    Ints(Vec<Dim>),
    /// `float[]`
    Floats(Vec<f64>),
    /// `Tensor[]`
    Tensors(Vec<Tensor>),
    /// `bool[]`, which some of libtorch's own operators take.
    Bools(Vec<bool>),
}

impl Value {
    /// The tensors in this value: one, a list's, or none.
    pub fn tensors(&self) -> &[Tensor] {
        match self {
            Value::Tensor(tensor) => std::slice::from_ref(tensor),
            Value::Tensors(tensors) => tensors,
            _ => &[],
        }
    }

    pub(crate) fn into_tensors(self) -> Vec<Tensor> {
        match self {
            Value::Tensor(tensor) => vec![tensor],
            Value::Tensors(tensors) => tensors,
            _ => vec![],
        }
    }

    /// A copy without the tensors.
    pub(crate) fn plain_copy(&self) -> Value {
        match self {
            Value::None | Value::Tensor(_) | Value::Tensors(_) => Value::None,
            Value::Bool(flag) => Value::Bool(*flag),
            Value::Int(dim) => Value::Int(dim.clone()),
            Value::Float(real) => Value::Float(*real),
            Value::Str(text) => Value::Str(text.clone()),
            Value::Ints(dims) => Value::Ints(dims.clone()),
            Value::Floats(reals) => Value::Floats(reals.clone()),
            Value::Bools(flags) => Value::Bools(flags.clone()),
        }
    }

    fn type_name(&self) -> &'static str {
        match self {
            Value::None => "none (undefined, absent, or not saved for backward)",
            Value::Bool(_) => "a bool",
            Value::Int(_) => "an int",
            Value::Float(_) => "a float",
            Value::Str(_) => "a string",
            Value::Tensor(_) => "a tensor",
            Value::Ints(_) => "a list of ints",
            Value::Floats(_) => "a list of floats",
            Value::Tensors(_) => "a list of tensors",
            Value::Bools(_) => "a list of bools",
        }
    }
}

macro_rules! conversions {
    ($($name:ident: $type:ty => $value:expr;)*) => {$(
        impl From<$type> for Value {
            fn from($name: $type) -> Self {
                $value
            }
        }
    )*};
}

conversions! {
    flag: bool => Value::Bool(flag);
    integer: i64 => Value::Int(integer.into());
    dim: Dim => Value::Int(dim);
    real: f64 => Value::Float(real);
    text: &str => Value::Str(text.into());
    tensor: Tensor => Value::Tensor(tensor);
    tensor: &Tensor => Value::Tensor(tensor.shallow_clone());
    integers: &[i64] => Value::Ints(integers.iter().map(|&i| i.into()).collect());
    dims: &[Dim] => Value::Ints(dims.to_vec());
    reals: &[f64] => Value::Floats(reals.to_vec());
    tensors: &[Tensor] => Value::Tensors(tensors.iter().map(Tensor::shallow_clone).collect());
}

impl<const N: usize> From<[i64; N]> for Value {
    fn from(integers: [i64; N]) -> Self {
        integers[..].into()
    }
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Value::None, Into::into)
    }
}

/// The arguments of one call, by the names in the operator's schema.
#[derive(Debug)]
pub struct Args {
    pub(super) names: Arc<[String]>,
    pub(super) values: Vec<Value>,
}

macro_rules! accessors {
    ($($(#[$doc:meta])* $method:ident -> $type:ty, $expected:literal, $pattern:pat => $result:expr;)*) => {$(
        $(#[$doc])*
        pub fn $method(&self, name: &str) -> Result<$type> {
            match self.value(name)? {
                $pattern => Ok($result),
                other => Err(Error::argument(name, $expected, other.type_name())),
            }
        }
    )*};
}

impl Args {
    pub(super) fn position(&self, name: &str) -> Result<usize> {
        let position = self.names.iter().position(|known| known == name);
        position.ok_or_else(|| Error::new(format_args!("the schema has no argument `{name}`")))
    }

    /// Whether the schema has such an argument.
    pub(crate) fn declares(&self, name: &str) -> bool {
        self.names.iter().any(|known| known == name)
    }

    /// An argument of any type.
    pub fn value(&self, name: &str) -> Result<&Value> {
        Ok(&self.values[self.position(name)?])
    }

    /// Whether an optional argument is present.
    pub fn has(&self, name: &str) -> Result<bool> {
        Ok(!matches!(self.value(name)?, Value::None))
    }

    /// A `Tensor?` argument.
    pub fn optional_tensor(&self, name: &str) -> Result<Option<&Tensor>> {
        self.has(name)?.then(|| self.tensor(name)).transpose()
    }

    /// The same, for code that also serves schemas without it.
    pub(crate) fn tensor_if_declared(&self, name: &str) -> Result<Option<&Tensor>> {
        if self.declares(name) { self.optional_tensor(name) } else { Ok(None) }
    }

    accessors! {
        /// A `Tensor` argument.
        tensor -> &Tensor, "a tensor", Value::Tensor(tensor) => tensor;
        /// A `Tensor[]` argument.
        tensors -> &[Tensor], "a list of tensors", Value::Tensors(tensors) => tensors;
        /// An `int` argument.
        int -> i64, "an int", Value::Int(dim) => dim.get()?;
        /// An `int[]` argument. The dispatcher does not check the length of an `int[2]`.
        ints -> Vec<i64>, "a list of ints", Value::Ints(dims) => dims.iter().map(Dim::get).collect::<Result<_>>()?;
        /// A `SymInt` argument.
        dim -> &Dim, "an int", Value::Int(dim) => dim;
        /// A `SymInt[]` argument.
        dims -> &[Dim], "a list of ints", Value::Ints(dims) => dims;
        /// A `float` argument.
        float -> f64, "a float", Value::Float(real) => *real;
        /// A `float[]` argument.
        floats -> &[f64], "a list of floats", Value::Floats(reals) => reals;
        /// A `bool` argument.
        bool -> bool, "a bool", Value::Bool(flag) => *flag;
        /// A `str` argument.
        str -> &str, "a string", Value::Str(text) => text;
    }

    /// A `bool[]` argument, which only libtorch's own operators have.
    pub(crate) fn bools(&self, name: &str) -> Result<&[bool]> {
        match self.value(name)? {
            Value::Bools(flags) => Ok(flags),
            other => Err(Error::argument(name, "a list of bools", other.type_name())),
        }
    }

    /// Every tensor, with the name of its argument.
    pub(crate) fn named_tensors(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        let arguments = self.names.iter().zip(&self.values);
        arguments.flat_map(|(name, value)| value.tensors().iter().map(move |tensor| (name.as_str(), tensor)))
    }

    /// These arguments, for a call of another operator. None of them may be a list of tensors.
    pub(crate) fn copies(&self, names: &[&str]) -> Result<Vec<Value>> {
        let copy = |value: &Value| value.tensors().first().map_or_else(|| value.plain_copy(), Value::from);
        names.iter().map(|name| self.value(name).map(copy)).collect()
    }

    /// Keeps a pointer from reaching a kernel of another device.
    pub(crate) fn check_one_device(&self, cpu_scalars: bool) -> Result<()> {
        // tch calls the Meta device Mps.
        let describe = |device| if device == Device::Mps { "Meta".into() } else { format!("{device:?}") };
        let mut devices = self
            .named_tensors()
            .filter(|(_, tensor)| !(cpu_scalars && tensor.dim() == 0 && tensor.device() == Device::Cpu))
            .map(|(name, tensor)| (name, tensor.device()));
        let Some((first, expected)) = devices.next() else { return Ok(()) };
        devices.find(|&(_, device)| device != expected).map_or(Ok(()), |(name, device)| {
            let expected = format!("the device of `{first}`, {}", describe(expected));
            Err(Error::argument(name, expected, describe(device)))
        })
    }
}
