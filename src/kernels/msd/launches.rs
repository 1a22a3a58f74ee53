//! The launches that an MSD call is made of.

use std::ops::Range;
use std::ptr;

use tch::{Kind, Tensor};

use super::config::{DgradProblem, GroupProblem, Images, LayerProblem, WgradProblem};
use super::views::Channels;
use super::{Gradients, Layer, LayerStack, Volume};
use crate::Result;
use crate::kernels::choice::choose;
use crate::kernels::sizes::{TUNED_SMS, ceil_div, partial_sum_sharers, small};
use crate::kernels::target::{Target, address, scratch};
use crate::sys::abi::msd::{
    self as abi, DgradParams, GroupParams, LIST_LENGTH, LayerParams, Layers, Loads, MAX_HALO, PackParams,
    Planes, RECORD_CHANNELS, RECORD_SIZE, Records, Slot, SumParams, Weights, WgradParams,
};
use crate::tensor::check::accumulator;
use crate::tensor::wanted;

/// As many at a time as a kernel's arguments hold.
fn lists(layers: &[abi::Layer], taps: i64) -> impl Iterator<Item = Layers> {
    layers.chunks(LIST_LENGTH as usize).map(move |chunk| Layers {
        layers: std::array::from_fn(|i| chunk.get(i).copied().unwrap_or_default()),
        count: chunk.len() as i32,
        taps: taps as i32,
        largest: chunk
            .iter()
            .map(|layer| i64::from(layer.width) * (i64::from(layer.channels) * taps + 1))
            .max()
            .unwrap_or(0),
    })
}

/// One call's launches, with the weights in one dense array of the accumulator type.
pub struct Launches<'a> {
    stack: &'a LayerStack<'a>,
    pub images: Images,
    target: Target,
    packed: Weights,
    table: *mut Slot,
    /// Owns `packed` and `table`.
    buffers: Vec<Tensor>,
}

impl<'a> Launches<'a> {
    /// `None` for an empty batch. A backward pass gives its `gradients`.
    pub fn new(
        stack: &'a LayerStack,
        volume: Volume,
        gradients: Option<&mut Gradients>,
    ) -> Result<Option<Self>> {
        let (images, first) = (Images { kind: stack.kind, volume }, stack.layers[0].weight);
        if volume.batch == 0 {
            wanted::zero(
                gradients.into_iter().flat_map(|all| all.weights.iter_mut().chain([&mut all.bias])),
            )?;
            return Ok(None);
        }
        let slot_stride = stack.layers[stack.layers.len() - 1].channels * volume.taps();
        let buffers =
            stack.layers.iter().map(|layer| layer.weight.f_contiguous()).collect::<Result<Vec<_>, _>>()?;
        let packed = Weights { data: buffers[0].data_ptr(), slot_stride };
        let mut this =
            Self { stack, images, target: Target::of(first)?, packed, table: ptr::null_mut(), buffers };
        if stack.layers.len() == 1 && gradients.is_none() && stack.kind == accumulator(stack.kind) {
            return Ok(Some(this));
        }

        let list = this.list(|index| Some(&this.buffers[index]), gradients.as_deref());
        let weights = this.scratch(&[stack.slots(), slot_stride], accumulator(stack.kind))?;
        let table = this.scratch(&[stack.slots(), 2], Kind::Int)?;
        (this.packed.data, this.table) = (weights.data_ptr(), table.data_ptr().cast());
        this.buffers.extend([weights, table]);
        for list in lists(&list, volume.taps()) {
            // SAFETY: the operator has checked each weight's shape, and both buffers have a row per slot.
            unsafe { PackParams { list, weights: this.packed, table: this.table }.launch(&this.target) }?;
        }
        Ok(Some(this))
    }

    pub fn scratch(&self, shape: &[i64], kind: Kind) -> Result<Tensor> {
        scratch(self.stack.layers[0].weight, shape, kind)
    }

    fn list<'t>(
        &self,
        weight: impl Fn(usize) -> Option<&'t Tensor>,
        gradients: Option<&Gradients>,
    ) -> Vec<abi::Layer> {
        let describe = |(index, layer): (usize, &Layer)| {
            // The bias's gradient is summed along with the first channels'.
            let wanted = |all: &Gradients| {
                if all.weights[index].is_some() { layer.channels } else { all.bias.is_some().into() }
            };
            let slot = Slot {
                dilation: layer.dilation as i32,
                gradient_channels: gradients.map_or(0, wanted) as i32,
            };
            let [first_slot, width, channels] =
                [layer.first_slot, layer.width, layer.channels].map(|n| n as i32);
            abi::Layer { weight: address(weight(index)), first_slot, width, channels, slot }
        };
        self.stack.layers.iter().enumerate().map(describe).collect()
    }

    fn weights(&self, slot: i64, channel: i64) -> Weights {
        let offset = (slot * self.packed.slot_stride + channel * self.images.volume.taps()) as usize;
        let bytes = offset * accumulator(self.stack.kind).elt_size_in_bytes();
        Weights { data: self.packed.data.wrapping_byte_add(bytes), ..self.packed }
    }

    /// Computes some slots of one layer, from its channels that start at `first_channel`.
    pub fn layer_params(
        &self,
        slots: Range<i64>,
        input: Channels,
        first_channel: i64,
        bias: Option<&Tensor>,
    ) -> LayerParams {
        let layer = self.stack.layer_of(slots.start);
        let bias_offset =
            if bias.is_some() { slots.start as usize * self.stack.kind.elt_size_in_bytes() } else { 0 };
        LayerParams {
            volume: self.images.volume,
            input: input.from(first_channel),
            output: input.from(self.stack.input_channels() + slots.start),
            weights: self.weights(slots.start, first_channel),

            bias: address(bias).wrapping_byte_add(bias_offset),
            channels: (layer.channels - first_channel) as i32,
            slots: (slots.end - slots.start) as i32,
            dilation: layer.dilation as i32,
            relu: 1,
            ..Default::default()
        }
    }

    /// # Safety
    /// The planes and the column sums have room for what the parameters name.
    pub unsafe fn layer(&self, params: LayerParams) -> Result<()> {
        let config = choose(&LayerProblem {
            images: self.images,
            slots: params.slots,
            dilation: params.dilation,
            row_vector: self.row_vector(&params.input).min(self.row_vector(&params.output)),
            is_grouped: params.splits > 0,
        })?;
        // SAFETY: the caller vouches for the memory.
        unsafe { LayerParams { chains: config.chains, loads: config.loads, ..params }.launch(&self.target) }
    }

    /// Among how many blocks a group splits the channels of a tile, so that two are on each SM.
    pub fn most_group_splits(&self) -> i64 {
        (2 * TUNED_SMS / self.images.tiles()).clamp(1, 4)
    }

    /// Feeds the group that starts at `slot` from the channels that its first layer reads, and counts its splits.
    ///
    /// # Safety
    /// `input` holds those channels, and `column_sums` has room for the most splits of a group.
    pub unsafe fn group(&self, slot: i64, input: Planes, column_sums: *mut f32) -> Result<i32> {
        let dilations = std::array::from_fn(|i| self.stack.layer_of(slot + i as i64).dilation as i32);
        let (halo, channels) =
            (dilations.into_iter().max().unwrap_or(0), self.stack.layer_of(slot).channels as i32);
        let loads =
            choose(&GroupProblem { images: self.images, halo, row_vector: self.row_vector(&input) })?.0;
        let (volume, weights) = (self.images.volume, self.weights(slot, 0));
        // On the tensor cores a block fills its SM, and a channel is far less work.
        let (sharers, fewest) = if loads == Loads::Mma { (2, 32) } else { (1, 8) };
        let splits = (self.most_group_splits() / sharers).min(i64::from(channels) / fewest).max(1);
        let split_channels = ceil_div(channels.into(), splits) as i32;
        let params = GroupParams {
            volume,
            input,
            weights,
            column_sums,
            channels,
            split_channels,
            dilations,
            halo,
            loads,
        };
        // SAFETY: the caller vouches for the memory.
        unsafe { params.launch(&self.target) }
            .map(|()| ceil_div(channels.into(), split_channels.into()) as i32)
    }

    fn row_vector(&self, planes: &Planes) -> i64 {
        planes.row_vector(&self.images.volume, self.images.kind)
    }

    /// Writes zeros to `channels` channels of `output`.
    pub fn blank_dgrad(&self, output: Planes, channels: i64) -> DgradParams {
        DgradParams {
            volume: self.images.volume,
            output,
            channels: channels as i32,
            first_masked: i32::MAX,
            ..Default::default()
        }
    }

    /// # Safety
    /// Each of the planes has the channels that the parameters name.
    pub unsafe fn dgrad(&self, params: DgradParams) -> Result<()> {
        let (fits_halo, row_vector) =
            (i64::from(params.max_dilation) <= MAX_HALO, self.row_vector(&params.errors));
        let config =
            choose(&DgradProblem { images: self.images, channels: params.channels, fits_halo, row_vector })?;
        // SAFETY: the caller vouches for the memory.
        unsafe {
            DgradParams { block_channels: config.channels, loads: config.loads, ..params }
                .launch(&self.target)
        }
    }

    /// Gathers the gradients of `channels` from the errors of `slots`.
    pub fn dgrad_params(
        &self,
        slots: Range<i64>,
        channels: Range<i64>,
        errors: Planes,
        output: Planes,
    ) -> DgradParams {
        let layers = self.stack.layers.iter().filter(|layer| slots.contains(&layer.first_slot));
        DgradParams {
            errors,
            weights: self.weights(slots.start, channels.start),
            table: self.table.wrapping_add(slots.start as usize),
            slots: (slots.end - slots.start) as i32,
            max_dilation: layers.map(|layer| layer.dilation as i32).max().unwrap_or(0),
            ..self.blank_dgrad(output, channels.end - channels.start)
        }
    }

    /// # Safety
    /// `input` holds the channels that the last layer reads, and `errors` each slot that has a gradient wanted.
    pub unsafe fn parameter_gradients(
        &self,
        input: Planes,
        errors: Planes,
        gradients: &Gradients,
    ) -> Result<()> {
        if !gradients.has_parameters() {
            return Ok(());
        }
        let (volume, z_taps) = (self.images.volume, i64::from(self.images.volume.z_taps));
        let list = self.list(|index| gradients.weights[index].as_ref(), Some(gradients));
        let channels = self.stack.layers[list.len() - 1].channels;
        let (slices, groups) = (self.stack.slots() * z_taps, ceil_div(channels, RECORD_CHANNELS));
        let groups_of = |layer: &abi::Layer| ceil_div(layer.slot.gradient_channels.into(), RECORD_CHANNELS);
        let records = list.iter().map(|layer| i64::from(layer.width) * z_taps * groups_of(layer)).sum();
        let config = choose(&WgradProblem { images: self.images, slices, groups, records })?;
        let buffer =
            self.scratch(&[config.splits, slices, groups, RECORD_SIZE], accumulator(self.stack.kind))?;
        let [splits, slices, groups, channels, warps_per_slice] =
            small([config.splits, slices, groups, channels, config.warps_per_slice]);
        let records = Records { data: buffer.data_ptr(), splits, slices, groups };
        let (is_aligned, uses_mma) = ((self.row_vector(&input) >= 4).into(), config.uses_mma.into());
        let (table, bias) = (self.table, address(gradients.bias.as_ref()));
        // SAFETY: the caller vouches for the planes; the records and gradients were allocated for these layers.
        unsafe {
            WgradParams {
                volume,
                input,
                errors,
                table,
                records,
                channels,
                warps_per_slice,
                is_aligned,
                uses_mma,
            }
            .launch(&self.target)?;
            lists(&list, volume.taps()).try_for_each(|list| {
                let sharers = partial_sum_sharers(i64::from(list.count) * list.largest, config.splits);
                SumParams { list, records, bias, sharers }.launch(&self.target)
            })
        }
    }
}
