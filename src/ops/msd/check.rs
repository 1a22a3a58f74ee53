//! The check and shape rule of the MSD operators, for every device. A *slot* is one output channel of one layer.

use std::ops::Deref;

use tch::Tensor;

use crate::dispatch::{Args, Dim, Dims, empty, sizes};
use crate::error::require;
use crate::kernels::msd::{Gradients, Layer, LayerStack, Volume};
use crate::tensor::check::{self, Name};
use crate::{Error, Result};

/// The kernels keep coordinates and channel numbers, and small multiples of them, in 32 bits.
const MAX_EXTENT: i64 = 1 << 27;

pub struct MsdCall<'a> {
    stack: LayerStack<'a>,
    shape: Dims,
}

impl<'a> Deref for MsdCall<'a> {
    type Target = LayerStack<'a>;

    fn deref(&self) -> &LayerStack<'a> {
        &self.stack
    }
}

impl<'a> MsdCall<'a> {
    pub fn of_conv(args: &'a Args) -> Result<Self> {
        let mut call = Self::without_layers("x", args.tensor("x")?)?;
        call.add_layer(args.tensor("weight")?, args.int("dilation")?, None)?;
        Ok(call)
    }

    pub fn of_block(args: &'a Args) -> Result<Self> {
        Self::without_layers("x", args.tensor("x")?)?.with_layers(args)
    }

    /// For the backward pass, which has the block's output but not its input.
    pub fn of_block_output(args: &'a Args) -> Result<Self> {
        let mut call = Self::without_layers("output", args.tensor("output")?)?;
        let first = args.tensors("weights")?.first().map(sizes).transpose()?;
        let inputs = first.and_then(|shape| shape.get(1).cloned()).unwrap_or(0.into());
        let got = std::mem::replace(&mut call.shape[1], inputs);
        let call = call.with_layers(args)?;
        let expected = call.all_channels();
        require!(got.equals(expected)?, "output", "{expected} channels", got);
        Ok(call)
    }

    fn without_layers(name: &str, tensor: &Tensor) -> Result<Self> {
        let (kind, shape) = check::floating_shape(name, tensor, 4..=5, "[N, C, H, W] or [N, C, D, H, W]")?;
        require!(!shape[1].is_below(1)?, name, "at least one channel", format_args!("the shape {shape:?}"));
        Ok(Self { stack: LayerStack { kind, layers: vec![] }, shape })
    }

    fn with_layers(mut self, args: &'a Args) -> Result<Self> {
        let (weights, dilations) = (args.tensors("weights")?, args.ints("dilations")?);
        let depth = weights.len();
        require!(depth > 0, "weights", "at least one layer", "none");
        require!(
            dilations.len() == depth,
            "dilations",
            "one for each of the {depth} weights",
            dilations.len()
        );
        for (index, (weight, dilation)) in weights.iter().zip(dilations).enumerate() {
            self.add_layer(weight, dilation, Some(index))?;
        }
        Ok(self)
    }

    fn add_layer(&mut self, weight: &'a Tensor, dilation: i64, index: Option<usize>) -> Result<()> {
        let name = |one| Name { one, index };
        let (first_slot, got) = (self.slots(), sizes(weight)?);
        let channels = (&self.shape[1] + first_slot).get()?;
        let width = got.first().map_or(Ok(1), Dim::get)?.max(1);
        let expected = [width, channels, 3, 3, 3].map(Dim::from);
        check::has_kind_and_shape(name("weight"), weight, self.kind, &expected[..self.shape.len()])?;
        let total = channels.saturating_add(width);
        require!(total <= MAX_EXTENT, name("weight"), "at most {MAX_EXTENT} channels in all", total);

        let sides = &self.shape[2..];
        for side in sides {
            require!(
                dilation >= 1 && !side.is_below(dilation)?,
                name("dilation"),
                "1 up to the smallest of the sizes {sides:?}",
                dilation
            );
        }
        self.stack.layers.push(Layer { weight, first_slot, width, channels, dilation });
        Ok(())
    }

    pub fn shape_with(&self, channels: i64) -> Dims {
        let mut shape = self.shape.clone();
        shape[1] = channels.into();
        shape
    }

    pub fn volume(&self) -> Result<Volume> {
        let side = |axis: usize| match self.shape[axis].get()? {
            size @ ..=MAX_EXTENT => Ok(size as i32),
            size => Err(Error::argument("x", format_args!("sides of at most {MAX_EXTENT}"), size)),
        };
        let rank = self.shape.len();
        let (depth, z_taps) = if rank == 5 { (side(2)?, 3) } else { (1, 1) };
        Ok(Volume {
            batch: self.shape[0].get()?,
            depth,
            height: side(rank - 2)?,
            width: side(rank - 1)?,
            z_taps,
            pitch: side(rank - 1)?,
        })
    }
}

pub fn allocate_gradients(call: &MsdCall, args: &Args) -> Result<Vec<Tensor>> {
    let (grad, wanted, count) = (args.tensor("grad")?, args.ints("wanted")?, call.layers.len() + 2);
    require!(wanted.len() == count, "wanted", "{count} flags", wanted.len());
    let shapes = [Ok(call.shape.clone()), Ok(Dims::from_elem(call.slots().into(), 1))];
    let shapes = shapes.into_iter().chain(call.layers.iter().map(|layer| sizes(layer.weight)));
    shapes
        .zip(wanted)
        .filter(|&(_, flag)| flag != 0)
        .map(|(shape, _)| empty(grad, &shape?, call.kind))
        .collect()
}

pub fn gradients_among(outputs: &[Tensor], args: &Args) -> Result<Gradients> {
    Ok(spread_gradients(outputs, args.ints("wanted")?.into_iter().map(|flag| flag != 0)))
}

pub fn spread_gradients(tensors: &[Tensor], wanted: impl IntoIterator<Item = bool>) -> Gradients {
    let mut tensors = tensors.iter().map(Tensor::shallow_clone);
    let mut all = wanted.into_iter().map(|wanted| if wanted { tensors.next() } else { None });
    Gradients { x: all.next().flatten(), bias: all.next().flatten(), weights: all.collect() }
}
