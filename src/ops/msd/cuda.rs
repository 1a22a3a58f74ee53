//! Schedules the MSD kernels.
//!
//! Layer by layer, a block of depth n would read n²/2 planes. Instead, one kernel feeds a group of slots from
//! all the channels before the group, and small ones then add what the group's own members give each other.
//! The backward pass does the same from the other end.

use std::ops::Range;
use std::ptr;

use tch::{Kind, Tensor};

use super::params::{
    self, Channels, CorrelateParams, GATHER_CHANNELS, GROUP_SLOTS, GatherParams, GroupParams, LayerParams,
    Layers, MAX_HALO, PackParams, RECORD_CHANNELS, RECORD_SIZE, Records, Slot, Strided, SumParams, Weights,
};
use super::plan::{Gradients, Layer, Plan, Volume};
use crate::Result;
use crate::cuda::launch::{PROCESSORS, Target, address, ceil_div};
use crate::ops::check::accumulator;
use crate::ops::wanted;

/// With fewer channels before it, a group's stored sums cost more than the reads they save.
const MIN_GROUP_CHANNELS: i64 = 10;

fn has_contiguous_planes(tensor: &Tensor) -> bool {
    if tensor.is_contiguous() {
        return true;
    }
    let axes = tensor.size().into_iter().zip(tensor.stride()).skip(2).rev();
    axes.into_iter()
        .try_fold(1, |expected, (size, stride)| (size == 1 || stride == expected).then_some(expected * size))
        .is_some()
}

fn with_contiguous_planes(tensor: &Tensor) -> Result<Tensor> {
    Ok(if has_contiguous_planes(tensor) { tensor.shallow_clone() } else { tensor.f_contiguous()? })
}

/// One call's launches, with the weights in one dense array of the accumulator type.
struct Launches<'a> {
    plan: &'a Plan<'a>,
    volume: Volume,
    target: Target,
    packed: Weights,
    table: *mut Slot,
    /// Owns `packed` and `table`.
    buffers: Vec<Tensor>,
}

impl<'a> Launches<'a> {
    /// `None` for an empty batch. A backward pass gives its `gradients`.
    fn new(plan: &'a Plan, gradients: Option<&mut Gradients>) -> Result<Option<Self>> {
        let (volume, first) = (plan.volume()?, plan.layers[0].weight);
        if volume.batch == 0 {
            wanted::zero(
                gradients.into_iter().flat_map(|all| all.weights.iter_mut().chain([&mut all.bias])),
            )?;
            return Ok(None);
        }
        let slot_stride = plan.layers[plan.layers.len() - 1].channels * volume.taps();
        let buffers =
            plan.layers.iter().map(|layer| layer.weight.f_contiguous()).collect::<Result<Vec<_>, _>>()?;
        let packed = Weights { data: buffers[0].data_ptr(), slot_stride };
        let mut this =
            Self { plan, volume, target: Target::of(first)?, packed, table: ptr::null_mut(), buffers };
        if plan.layers.len() == 1 && gradients.is_none() && plan.kind == accumulator(plan.kind) {
            return Ok(Some(this));
        }

        let list = this.list(|index| Some(&this.buffers[index]), gradients.as_deref());
        let weights = this.scratch(&[plan.slots(), slot_stride], accumulator(plan.kind))?;
        let table = this.scratch(&[plan.slots(), 2], Kind::Int)?;
        (this.packed.data, this.table) = (weights.data_ptr(), table.data_ptr().cast());
        this.buffers.extend([weights, table]);
        for list in Layers::chunks(&list, volume) {
            // SAFETY: the plan has checked each weight's shape, and both buffers have a row per slot.
            unsafe { PackParams { list, weights: this.packed, table: this.table }.launch(&this.target) }?;
        }
        Ok(Some(this))
    }

    fn scratch(&self, shape: &[i64], kind: Kind) -> Result<Tensor> {
        Ok(Tensor::f_empty(shape, (kind, self.plan.layers[0].weight.device()))?)
    }

    fn list<'t>(
        &self,
        weight: impl Fn(usize) -> Option<&'t Tensor>,
        gradients: Option<&Gradients>,
    ) -> Vec<params::Layer> {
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
            params::Layer { weight: address(weight(index)), first_slot, width, channels, slot }
        };
        self.plan.layers.iter().enumerate().map(describe).collect()
    }

    fn weights(&self, slot: i64, channel: i64) -> Weights {
        let offset = (slot * self.packed.slot_stride + channel * self.volume.taps()) as usize;
        let bytes = offset * accumulator(self.plan.kind).elt_size_in_bytes();
        Weights { data: self.packed.data.wrapping_byte_add(bytes), ..self.packed }
    }

    fn layer_of(&self, slot: i64) -> &Layer<'a> {
        &self.plan.layers[self.plan.layers.partition_point(|layer| layer.first_slot <= slot) - 1]
    }

    /// Computes some slots of one layer, from its channels that start at `first_channel`.
    fn layer_params(
        &self,
        slots: Range<i64>,
        input: Channels,
        first_channel: i64,
        bias: Option<&Tensor>,
    ) -> LayerParams {
        let layer = self.layer_of(slots.start);
        let bias_offset =
            if bias.is_some() { slots.start as usize * self.plan.kind.elt_size_in_bytes() } else { 0 };
        LayerParams {
            volume: self.volume,
            input: input.from(first_channel),
            output: input.from(self.plan.input_channels() + slots.start),
            weights: self.weights(slots.start, first_channel),
            sums: ptr::null_mut(),
            bias: address(bias).wrapping_byte_add(bias_offset),
            channels: (layer.channels - first_channel) as i32,
            slots: (slots.end - slots.start) as i32,
            dilation: layer.dilation as i32,
            relu: 1,
        }
    }

    /// The dilations of the group that starts at this slot, if one should. Groups are counted from the end.
    fn group_at(&self, slot: i64) -> Option<[i32; GROUP_SLOTS]> {
        let volume = &self.volume;
        let suits = self.plan.kind != Kind::Double && volume.z_taps == 1 && volume.size() <= i32::MAX.into();
        let starts = (self.plan.slots() - slot) % GROUP_SLOTS as i64 == 0
            && self.layer_of(slot).channels >= MIN_GROUP_CHANNELS;
        let dilations = (suits && starts)
            .then(|| std::array::from_fn(|i| self.layer_of(slot + i as i64).dilation as i32))?;
        dilations.iter().all(|&dilation| i64::from(dilation) <= MAX_HALO).then_some(dilations)
    }

    /// The first slot that reads this channel of a block.
    fn first_reader(&self, channel: i64) -> i64 {
        let index = self.plan.layers.partition_point(|layer| layer.channels <= channel);
        self.plan.layers.get(index).map_or(self.plan.slots(), |layer| layer.first_slot)
    }

    /// Gathers the gradients of `channels` from the errors of `slots`.
    fn gather_params(
        &self,
        slots: Range<i64>,
        channels: Range<i64>,
        errors: params::Planes,
        output: params::Planes,
    ) -> GatherParams {
        let layers = self.plan.layers.iter().filter(|layer| slots.contains(&layer.first_slot));
        GatherParams {
            errors,
            weights: self.weights(slots.start, channels.start),
            table: self.table.wrapping_add(slots.start as usize),
            slots: (slots.end - slots.start) as i32,
            max_dilation: layers.map(|layer| layer.dilation as i32).max().unwrap_or(0),
            ..GatherParams::blank(self.volume, output, channels.end - channels.start)
        }
    }

    /// # Safety
    /// `input` holds the channels that the last layer reads, and `errors` each slot that has a gradient wanted.
    unsafe fn parameter_gradients(
        &self,
        input: params::Planes,
        errors: params::Planes,
        gradients: &Gradients,
    ) -> Result<()> {
        if !gradients.has_parameters() {
            return Ok(());
        }
        let (volume, z_taps) = (self.volume, i64::from(self.volume.z_taps));
        let list = self.list(|index| gradients.weights[index].as_ref(), Some(gradients));
        let channels = self.plan.layers[list.len() - 1].channels;
        let (slices, groups) = (self.plan.slots() * z_taps, ceil_div(channels, RECORD_CHANNELS));
        let warps_per_slice = if slices <= 3 || self.plan.kind == Kind::Double { 8 } else { 1 };

        // One block fits a multiprocessor. Several waves even out unequal blocks, if each still has much to do.
        let groups_of =
            |layer: &params::Layer| ceil_div(layer.slot.gradient_channels.into(), RECORD_CHANNELS);
        let warps: i64 = list.iter().map(|layer| i64::from(layer.width) * z_taps * groups_of(layer)).sum();
        let blocks_per_tile = ceil_div(warps * warps_per_slice, 8).max(groups);
        let (across, down) = (
            ceil_div(volume.width.into(), 32),
            volume.batch * i64::from(volume.depth) * ceil_div(volume.height.into(), 8),
        );
        let waves = (across * down * blocks_per_tile / (PROCESSORS * 16 * warps_per_slice)).clamp(1, 16);
        // Each column of tiles is cut into ranges. A cap on their length keeps the f32 sums accurate.
        let ranges = across
            * (PROCESSORS * waves / (blocks_per_tile * across))
                .clamp(ceil_div(down, 1024), ceil_div(down, 4));

        let parts = ranges * warps_per_slice;
        let buffer = self.scratch(&[parts, slices, groups, RECORD_SIZE], accumulator(self.plan.kind))?;
        let records = Records {
            data: buffer.data_ptr(),
            parts: parts as i32,
            slices: slices as i32,
            groups: groups as i32,
        };
        let (channels, warps_per_slice, table) = (channels as i32, warps_per_slice as i32, self.table);
        // SAFETY: the caller vouches for the planes; the records and gradients were allocated for this plan.
        unsafe {
            CorrelateParams { volume, input, errors, table, records, channels, warps_per_slice }
                .launch(&self.target)?;
            let bias = address(gradients.bias.as_ref());
            Layers::chunks(&list, volume)
                .try_for_each(|list| SumParams { list, records, bias }.launch(&self.target))
        }
    }
}

pub fn conv(plan: &Plan, x: &Tensor, bias: Option<&Tensor>, relu: bool, output: &mut Tensor) -> Result<()> {
    let Some(launches) = Launches::new(plan, None)? else { return Ok(()) };
    let (x, bias) = (with_contiguous_planes(x)?, bias.map(Tensor::f_contiguous).transpose()?);
    let staging =
        (!has_contiguous_planes(output)).then(|| launches.scratch(&output.size(), plan.kind)).transpose()?;
    let params = LayerParams {
        output: Channels::of(staging.as_ref().unwrap_or(output)).from(0),
        relu: relu.into(),
        ..launches.layer_params(0..plan.slots(), Channels::of(&x), 0, bias.as_ref())
    };
    // SAFETY: the plan has checked the shapes of the input, the bias and the output.
    unsafe { params.launch(&launches.target) }?;
    Ok(staging.map_or(Ok(()), |staging| output.f_copy_(&staging))?)
}

pub fn block(plan: &Plan, x: &Tensor, bias: &Tensor, output: &Tensor) -> Result<()> {
    output.f_narrow(1, 0, plan.input_channels())?.f_copy_(x)?;
    let Some(launches) = Launches::new(plan, None)? else { return Ok(()) };
    let (volume, channels, bias) = (launches.volume, Channels::of(output), bias.f_contiguous()?);
    let sums_per_slot = 3 * volume.batch * i64::from(volume.height) * ceil_div(volume.width.into(), 4) * 4;
    let is_grouped = (0..plan.slots()).any(|slot| launches.group_at(slot).is_some());
    let buffer = is_grouped
        .then(|| launches.scratch(&[GROUP_SLOTS as i64, sums_per_slot], Kind::Float))
        .transpose()?;
    let sums = address(buffer.as_ref()).cast::<f32>();

    // The slots of the latest group, and how many channels it covered.
    let (mut group, mut covered, mut slot) = (0..0, 0, 0);
    while slot < plan.slots() {
        let layer = launches.layer_of(slot);
        if let Some(dilations) = launches.group_at(slot) {
            (group, covered) = (slot..slot + GROUP_SLOTS as i64, layer.channels);
            let (input, weights) = (channels.from(0), launches.weights(slot, 0));
            // SAFETY: the output holds the covered channels, and `sums` has room for a group.
            unsafe {
                GroupParams { volume, input, weights, sums, channels: covered as i32, dilations }
                    .launch(&launches.target)
            }?;
        }
        let layer_end = layer.first_slot + layer.width;
        let end = (slot + 1..layer_end)
            .find(|&next| next == group.end || launches.group_at(next).is_some())
            .unwrap_or(layer_end);
        let mut params = launches.layer_params(
            slot..end,
            channels,
            if group.contains(&slot) { covered } else { 0 },
            Some(&bias),
        );
        if group.contains(&slot) {
            params.sums = sums.wrapping_add(((slot - group.start) * sums_per_slot) as usize);
        }
        // SAFETY: the output has a channel for each slot, and these slots lie all inside or all outside the group.
        unsafe { params.launch(&launches.target) }?;
        slot = end;
    }
    Ok(())
}

pub fn conv_backward(
    plan: &Plan,
    grad: &Tensor,
    x: &Tensor,
    output: Option<&Tensor>,
    mut gradients: Gradients,
) -> Result<()> {
    let Some(launches) = Launches::new(plan, Some(&mut gradients))? else { return Ok(()) };
    let errors = match output.map(with_contiguous_planes).transpose()? {
        None => with_contiguous_planes(grad)?,
        Some(output) => {
            let errors = launches.scratch(&grad.size(), plan.kind)?;
            let blank = GatherParams::blank(launches.volume, Channels::of(&errors).from(0), plan.slots());
            let (incoming, activations) = (Strided::of(grad, 0), Channels::of(&output).from(0));
            // SAFETY: all three tensors have the output's shape.
            unsafe {
                GatherParams { incoming, activations, first_masked: 0, ..blank }.launch(&launches.target)
            }?;
            errors
        }
    };
    let (error_planes, x) = (Channels::of(&errors).from(0), with_contiguous_planes(x)?);
    // SAFETY: the errors have a channel per slot, and x and its gradient the channels that the layer reads.
    unsafe {
        if let Some(gradient) = &gradients.x {
            let output = Channels::of(gradient).from(0);
            launches
                .gather_params(0..plan.slots(), 0..plan.input_channels(), error_planes, output)
                .launch(&launches.target)?;
        }
        launches.parameter_gradients(Channels::of(&x).from(0), error_planes, &gradients)
    }
}

pub fn block_backward(plan: &Plan, grad: &Tensor, output: &Tensor, mut gradients: Gradients) -> Result<()> {
    let Some(launches) = Launches::new(plan, Some(&mut gradients))? else { return Ok(()) };
    let (inputs, lowest, volume) = (plan.input_channels(), gradients.lowest_channel(plan), launches.volume);
    let output = with_contiguous_planes(output)?;
    let buffer = launches.scratch(&output.size(), plan.kind)?;
    // The sums in waiting may take a quarter of the output's size, which shortens a shallow block's groups.
    let wide = accumulator(plan.kind);
    let room =
        plan.all_channels() * plan.kind.elt_size_in_bytes() as i64 / (4 * wide.elt_size_in_bytes() as i64);
    let group_size = GATHER_CHANNELS.min(room + 1);
    let waiting = launches.scratch(&[volume.batch, group_size - 1, volume.size()], wide)?;
    let (activations, errors, partial) =
        (Channels::of(&output), Channels::of(&buffer), Channels::of(&waiting));

    for start in
        (0..ceil_div(plan.all_channels() - lowest, group_size)).rev().map(|group| lowest + group * group_size)
    {
        let mut end = plan.all_channels().min(start + group_size);
        let common = launches.first_reader(end - 1);
        // The first launch covers the whole group, with the slots that read all of it. Each finishes the
        // topmost channels that are left: those of one layer, or the inputs.
        let mut opening = true;
        while end > start {
            let reader = launches.first_reader(end - 1);
            let finished =
                (start..end).find(|&channel| launches.first_reader(channel) == reader).unwrap_or(start);
            let (slots, first) =
                if opening { (common..plan.slots(), start) } else { (reader..common, finished) };
            let params = GatherParams {
                incoming: if opening { Strided::of(grad, first) } else { Strided::NONE },
                resumes: (!opening).into(),
                partial: partial.from(first - start),
                activations: activations.from(first),
                first_finished: (finished - first) as i32,
                first_masked: (inputs - first) as i32,
                ..launches.gather_params(
                    slots.clone(),
                    first..end,
                    errors.from(inputs + slots.start),
                    errors.from(first),
                )
            };
            // SAFETY: the gradient, the activations and the errors have all channels; the group's last never waits.
            unsafe { params.launch(&launches.target) }?;
            (end, opening) = (finished, false);
        }
    }
    drop(waiting);
    if let Some(gradient) = &mut gradients.x {
        gradient.f_copy_(&buffer.f_narrow(1, 0, inputs)?)?;
    }
    // SAFETY: the errors of every slot from the lowest wanted one on have been written.
    unsafe { launches.parameter_gradients(activations.from(0), errors.from(inputs), &gradients) }
}
