//! Schedules the MSD kernels.
//!
//! Layer by layer, a block of depth n would read n²/2 planes. Instead, one kernel feeds a group of slots from
//! all the channels before the group, and small ones then add what the group's own members give each other.
//! The backward pass does the same from the other end.

mod config;
mod launches;
mod stack;
mod views;

use std::ops::Range;

use config::{BlockProblem, Images, RowsProblem};
use launches::Launches;
pub use stack::{Gradients, Layer, LayerStack, Volume};
use tch::{Kind, Tensor};
use views::{Channels, has_contiguous_planes, with_contiguous_planes};

use super::choice::choose;
use super::copy::{copy, slice};
use super::sizes::round_up;
use super::target::{address, scratch};
use crate::Result;
use crate::sys::abi::msd::{DGRAD_CHANNELS, DgradParams, GROUP_SLOTS, LayerParams, Strided};
use crate::tensor::check::accumulator;

pub fn conv(
    stack: &LayerStack,
    volume: Volume,
    x: &Tensor,
    bias: Option<&Tensor>,
    relu: bool,
    output: &mut Tensor,
) -> Result<()> {
    let Some(launches) = Launches::new(stack, volume, None)? else { return Ok(()) };
    let (x, bias) = (with_contiguous_planes(x)?, bias.map(Tensor::f_contiguous).transpose()?);
    let staging =
        (!has_contiguous_planes(output)).then(|| launches.scratch(&output.size(), stack.kind)).transpose()?;
    let params = LayerParams {
        output: Channels::of(staging.as_ref().unwrap_or(output)).from(0),
        relu: relu.into(),
        ..launches.layer_params(0..stack.slots(), Channels::of(&x), 0, bias.as_ref())
    };
    // SAFETY: the operator has checked the shapes of the input, the bias and the output.
    unsafe { launches.layer(params) }?;
    Ok(staging.map_or(Ok(()), |staging| output.f_copy_(&staging))?)
}

/// Room for a block's channels with aligned rows, and its volume, where that pays.
fn with_padded_rows(stack: &LayerStack, volume: Volume, output: &Tensor) -> Result<Option<(Tensor, Volume)>> {
    let problem = RowsProblem { images: Images { kind: stack.kind, volume }, channels: stack.all_channels() };
    let Some(pitch) = (volume.batch > 0).then(|| choose(&problem)).transpose()?.and_then(|rows| rows.pitch)
    else {
        return Ok(None);
    };
    let sizes = [&output.size()[..output.dim() - 1], &[pitch.into()]].concat();
    Ok(Some((scratch(output, &sizes, stack.kind)?, Volume { pitch, ..volume })))
}

fn without_padding(planes: &Tensor, volume: Volume) -> Result<Tensor> {
    Ok(planes.f_narrow(-1, 0, volume.width.into())?)
}

pub fn block(stack: &LayerStack, volume: Volume, x: &Tensor, bias: &Tensor, output: &Tensor) -> Result<()> {
    let Some((padded, volume)) = with_padded_rows(stack, volume, output)? else {
        return fill_block(stack, volume, x, bias, output);
    };
    fill_block(stack, volume, x, bias, &padded)?;
    copy(&without_padding(&padded, volume)?, output)
}

/// `output` has the volume's pitch.
fn fill_block(stack: &LayerStack, volume: Volume, x: &Tensor, bias: &Tensor, output: &Tensor) -> Result<()> {
    without_padding(&output.f_narrow(1, 0, stack.input_channels())?, volume)?.f_copy_(x)?;
    let Some(launches) = Launches::new(stack, volume, None)? else { return Ok(()) };
    let (channels, bias) = (Channels::of(output), bias.f_contiguous()?);
    let sums_per_slot = 3 * volume.batch * i64::from(volume.height) * round_up(volume.pitch.into(), 4);
    let slots = stack
        .layers
        .iter()
        .flat_map(|layer| (0..layer.width).map(|_| (layer.dilation as i32, layer.channels as i32)));
    let config = choose(&BlockProblem { images: launches.images, slots: slots.collect() })?;
    let starts_group = |slot: i64| config.groups.binary_search(&slot).is_ok();
    let buffer = (!config.groups.is_empty())
        .then(|| launches.scratch(&[launches.most_group_splits(), GROUP_SLOTS, sums_per_slot], Kind::Float))
        .transpose()?;
    let sums = address(buffer.as_ref()).cast::<f32>();

    // The slots of the latest group, how many channels it covered, and in how many splits.
    let (mut group, mut covered, mut splits, mut slot) = (0..0, 0, 0, 0);
    while slot < stack.slots() {
        let layer = stack.layer_of(slot);
        if starts_group(slot) {
            (group, covered) = (slot..slot + GROUP_SLOTS, layer.channels);

            // SAFETY: the output holds the covered channels, and `sums` has room for a group.
            splits = unsafe { launches.group(slot, channels.from(0), sums) }?;
        }
        let layer_end = layer.first_slot + layer.width;
        let end =
            (slot + 1..layer_end).find(|&next| next == group.end || starts_group(next)).unwrap_or(layer_end);
        let mut params = launches.layer_params(
            slot..end,
            channels,
            if group.contains(&slot) { covered } else { 0 },
            Some(&bias),
        );
        params.starts_next = (end < stack.slots() && config.groups.is_empty() && volume.z_taps == 1).into();
        if group.contains(&slot) {
            params.splits = splits;
            params.column_sums = sums.wrapping_add(((slot - group.start) * sums_per_slot) as usize);
        }
        // SAFETY: the output has a channel for each slot, and these slots lie all inside or all outside the group.
        unsafe { launches.layer(params) }?;
        slot = end;
    }
    Ok(())
}

pub fn conv_backward(
    stack: &LayerStack,
    volume: Volume,
    grad: &Tensor,
    x: &Tensor,
    output: Option<&Tensor>,
    mut gradients: Gradients,
) -> Result<()> {
    let Some(launches) = Launches::new(stack, volume, Some(&mut gradients))? else { return Ok(()) };
    let errors = match output.map(with_contiguous_planes).transpose()? {
        None => with_contiguous_planes(grad)?,
        Some(output) => {
            let errors = launches.scratch(&grad.size(), stack.kind)?;
            let blank = launches.blank_dgrad(Channels::of(&errors).from(0), stack.slots());
            let (incoming, activations) = (Strided::of(grad, 0), Channels::of(&output).from(0));
            // SAFETY: all three tensors have the output's shape.
            unsafe { launches.dgrad(DgradParams { incoming, activations, first_masked: 0, ..blank }) }?;
            errors
        }
    };
    let (error_planes, x) = (Channels::of(&errors).from(0), with_contiguous_planes(x)?);
    // SAFETY: the errors have a channel per slot, and x and its gradient the channels that the layer reads.
    unsafe {
        if let Some(gradient) = &gradients.x {
            let output = Channels::of(gradient).from(0);
            launches.dgrad(launches.dgrad_params(
                0..stack.slots(),
                0..stack.input_channels(),
                error_planes,
                output,
            ))?;
        }
        launches.parameter_gradients(Channels::of(&x).from(0), error_planes, &gradients)
    }
}

pub fn block_backward(
    stack: &LayerStack,
    volume: Volume,
    grad: &Tensor,
    output: &Tensor,
    mut gradients: Gradients,
) -> Result<()> {
    let (output, volume) = match with_padded_rows(stack, volume, output)? {
        Some((padded, volume)) if slice(output, &vec![0; output.dim()], &padded)? => (padded, volume),
        _ => (with_contiguous_planes(output)?, volume),
    };
    let Some(launches) = Launches::new(stack, volume, Some(&mut gradients))? else { return Ok(()) };
    let (inputs, lowest) = (stack.input_channels(), gradients.lowest_channel(stack));
    let buffer = launches.scratch(&output.size(), stack.kind)?;
    // The sums in waiting may take a quarter of the output's size, which shortens a shallow block's groups.
    let wide = accumulator(stack.kind);
    let room =
        stack.all_channels() * stack.kind.elt_size_in_bytes() as i64 / (4 * wide.elt_size_in_bytes() as i64);
    let group_size = DGRAD_CHANNELS.min(room + 1);
    let waiting = launches.scratch(&[volume.batch, group_size - 1, volume.size()], wide)?;
    let (activations, errors, partial) =
        (Channels::of(&output), Channels::of(&buffer), Channels::of(&waiting));

    for Range { start, mut end } in stack.channel_groups(lowest, group_size).into_iter().rev() {
        let common = stack.first_reader(end - 1);
        // The first launch covers the whole group, with the slots that read all of it. Each finishes the
        // topmost channels that are left: those of one layer, or the inputs.
        let mut opening = true;
        while end > start {
            let reader = stack.first_reader(end - 1);
            let finished =
                (start..end).find(|&channel| stack.first_reader(channel) == reader).unwrap_or(start);
            let (slots, first) =
                if opening { (common..stack.slots(), start) } else { (reader..common, finished) };
            let params = DgradParams {
                incoming: if opening { Strided::of(grad, first) } else { Strided::NONE },
                resumes: (!opening).into(),
                partial: partial.from(first - start),
                activations: activations.from(first),
                first_finished: (finished - first) as i32,
                first_masked: (inputs - first) as i32,
                ..launches.dgrad_params(
                    slots.clone(),
                    first..end,
                    errors.from(inputs + slots.start),
                    errors.from(first),
                )
            };
            // SAFETY: the gradient, the activations and the errors have all channels; the group's last never waits.
            unsafe { launches.dgrad(params) }?;
            (end, opening) = (finished, false);
        }
    }
    drop(waiting);
    if let Some(gradient) = &mut gradients.x {
        gradient.f_copy_(&without_padding(&buffer.f_narrow(1, 0, inputs)?, volume)?)?;
    }
    // SAFETY: the errors of every slot from the lowest wanted one on have been written.
    unsafe { launches.parameter_gradients(activations.from(0), errors.from(inputs), &gradients) }
}
