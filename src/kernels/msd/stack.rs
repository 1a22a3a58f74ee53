//! The layers of an MSD call. A *slot* is one output channel of one layer.

use std::ops::Range;

use tch::{Kind, Tensor};

pub use crate::sys::abi::msd::Volume;

impl Volume {
    pub fn size(&self) -> i64 {
        i64::from(self.depth) * i64::from(self.height) * i64::from(self.pitch)
    }

    pub fn taps(&self) -> i64 {
        9 * i64::from(self.z_taps)
    }
}

pub struct Layer<'a> {
    pub weight: &'a Tensor,
    pub first_slot: i64,
    pub width: i64,
    /// How many channels it reads.
    pub channels: i64,
    pub dilation: i64,
}

/// A block's layers, or the one of a convolution.
pub struct LayerStack<'a> {
    pub kind: Kind,
    pub layers: Vec<Layer<'a>>,
}

impl<'a> LayerStack<'a> {
    pub fn slots(&self) -> i64 {
        self.layers.last().map_or(0, |layer| layer.first_slot + layer.width)
    }

    pub fn input_channels(&self) -> i64 {
        self.layers[0].channels
    }

    pub fn all_channels(&self) -> i64 {
        self.input_channels() + self.slots()
    }

    pub(super) fn layer_of(&self, slot: i64) -> &Layer<'a> {
        &self.layers[self.layers.partition_point(|layer| layer.first_slot <= slot) - 1]
    }

    /// The first slot that reads this channel of a block.
    pub(super) fn first_reader(&self, channel: i64) -> i64 {
        let index = self.layers.partition_point(|layer| layer.channels <= channel);
        self.layers.get(index).map_or(self.slots(), |layer| layer.first_slot)
    }

    /// Cuts a block's channels from `lowest` on into groups of up to `size`. Each piece of a layer takes a launch, so a
    /// group ends before a layer that it would cut, if whole layers can fill the next.
    pub(super) fn channel_groups(&self, lowest: i64, size: i64) -> Vec<Range<i64>> {
        let after = |start: i64| {
            let end = self.all_channels().min(start + size);
            let slot = Some(end - self.input_channels()).filter(|slot| (0..self.slots()).contains(slot));
            let cut = slot.map(|slot| self.layer_of(slot)).filter(|layer| size % layer.width == 0);
            (start < end).then(|| start..cut.map_or(end, |layer| layer.channels))
        };
        std::iter::successors(after(lowest), |group| after(group.end)).collect()
    }
}

/// The gradients that a backward pass was asked for.
pub struct Gradients {
    pub x: Option<Tensor>,
    pub bias: Option<Tensor>,
    pub weights: Vec<Option<Tensor>>,
}

impl Gradients {
    pub fn has_parameters(&self) -> bool {
        self.bias.is_some() || self.weights.iter().any(Option::is_some)
    }

    /// The lowest channel of a block whose gradient some wanted one depends on.
    pub fn lowest_channel(&self, stack: &LayerStack) -> i64 {
        let first_layer = self.weights.iter().position(|weight| weight.is_some() || self.bias.is_some());
        let lowest = first_layer.map_or(stack.all_channels(), |index| stack.layers[index].channels);
        if self.x.is_some() { 0 } else { lowest }
    }
}
