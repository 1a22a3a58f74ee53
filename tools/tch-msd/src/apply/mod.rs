//! Streams a stack through a network: some threads read, one computes, and one writes.

mod tiles;

use std::collections::VecDeque;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;

use anyhow::{Context, Result, ensure};
use tch::{Device, Kind, Tensor};
use tch_ops::cuda::{Event, Stream, Tf32};
use tiles::{Budget, spans};

use crate::network::Network;
use crate::process;
use crate::stack::{Element, Format, Stack, Writer};

/// Runs a trained MSD network. A 2D network takes each slice by itself, and a 3D one all of them as a volume.
/// A segmentation model writes each pixel's label.
#[derive(clap::Parser)]
pub struct Options {
    /// A .safetensors file, from `tch-msd train` or scripts/convert_checkpoint.py
    checkpoint: PathBuf,
    /// A TIFF, PNG or JPEG, or a folder of them
    input: PathBuf,
    /// A file or, for a folder, a folder. TIFFs get unscaled 32-bit floats, and other formats 8 bits
    output: PathBuf,
    /// The dilations that a converted network was trained with [default: 1 to 10]
    #[arg(long, value_delimiter = ',')]
    dilations: Option<Vec<i64>>,
    /// Give a converted network integers as they are, and not as 0..1
    #[arg(long)]
    unscaled: bool,
    /// Stay on the CPU even if there is a GPU
    #[arg(long)]
    cpu: bool,
    /// The gigabytes that a tile may take on the device [default: what is free]
    #[arg(long, value_name = "GB")]
    memory: Option<f64>,
}

/// How a TIFF holds a segmentation.
#[derive(Clone, Copy, PartialEq)]
pub enum Labels {
    Integers,
    Floats,
}

/// Slices between two threads. More would not hide more of their waits.
const QUEUE: usize = 2;
/// One thread decodes and converts a slice more slowly than a GPU computes it.
const READERS_FOR_A_GPU: usize = 4;
/// A 3D network's slices on the host, if its reach leaves a choice.
const WINDOW_BYTES: i64 = 1 << 28;

/// A slice on the host, and on a GPU the event after which it has arrived there.
type Computed = (Tensor, Option<Event>);

/// The slices that are in reach, as they come from the readers, which take them round robin.
struct Window {
    slices: VecDeque<Tensor>,
    first: usize,
    readers: Vec<Receiver<Result<Tensor>>>,
}

impl Window {
    /// Ranges never move back.
    fn hold(&mut self, range: Range<usize>) -> Result<&[Tensor]> {
        self.slices.drain(..range.start - self.first);
        self.first = range.start;
        while self.slices.len() < range.len() {
            let reader = &self.readers[(self.first + self.slices.len()) % self.readers.len()];
            self.slices.push_back(reader.recv()??);
        }
        Ok(self.slices.make_contiguous())
    }
}

struct Computer<'a> {
    network: &'a Network,
    input: &'a Stack,
    device: Device,
    budget: Budget,
    writer: SyncSender<Computed>,
}

impl Computer<'_> {
    /// The results for the slices `core` of `slices`, tile by tile. A 2D network takes the slices as its channels.
    fn block(&self, slices: &[&Tensor], (first, count): (i64, i64), cores: [i64; 2]) -> Result<()> {
        let ((_, height, width), reach) = (slices[0].size3()?, self.network.reach());
        let shape = [self.network.result_channels(), count, height, width];
        let mut tiles = vec![];
        for (rows, columns) in spans(height, cores[0], reach)
            .flat_map(|rows| spans(width, cores[1], reach).map(move |c| (rows, c)))
        {
            process::go_on()?;
            let part = |slice: &&Tensor| {
                let part =
                    slice.narrow(1, rows.read.0, rows.read.1).narrow(2, columns.read.0, columns.read.1);
                part.f_to_device_(self.device, Kind::Float, true, false)
            };
            let parts = slices.iter().map(part).collect::<Result<Vec<_>, _>>()?;
            let y = match self.network.is_3d() {
                true => self.network.forward(&Tensor::f_stack(&parts, 1)?)?.narrow(1, first, count),
                false => self.network.forward(&Tensor::f_cat(&parts, 0)?)?.unsqueeze(1),
            };
            let core = y.narrow(2, rows.core.0 - rows.read.0, rows.core.1).narrow(
                3,
                columns.core.0 - columns.read.0,
                columns.core.1,
            );
            // Only a whole block's copy is left to run behind the host's back.
            let is_whole = core.size() == shape;
            let core = core.f_to_device_(Device::Cpu, Kind::Float, is_whole, !is_whole)?;
            if is_whole {
                return self.send(&core);
            }
            if tiles.is_empty() {
                tiles.push(Tensor::f_empty(shape, tch::kind::FLOAT_CPU)?);
            }
            tiles[0]
                .narrow(2, rows.core.0, rows.core.1)
                .narrow(3, columns.core.0, columns.core.1)
                .f_copy_(&core)?;
        }
        self.send(&tiles[0])
    }

    fn send(&self, block: &Tensor) -> Result<()> {
        for slice in block.unbind(1) {
            let arrived =
                self.device.is_cuda().then(|| Event::record(Stream::current(self.device)?)).transpose()?;
            self.writer.send((slice, arrived)).ok().context("the writer has stopped")?;
        }
        Ok(())
    }

    fn slices(&self, volume: Range<usize>, window: &mut Window) -> Result<()> {
        let side = self.network.slab() / 2;
        for slice in volume.clone() {
            let cores = self.budget.cores(&self.input.size(slice), self.network)?;
            // Past the volume's ends, the last slice repeats.
            let within = |slice: usize| slice.saturating_sub(side).clamp(volume.start, volume.end - 1);
            let held = window.hold(within(slice)..within(slice + 2 * side) + 1)?;
            let slab: Vec<_> =
                (slice..=slice + 2 * side).map(|other| &held[within(other) - within(slice)]).collect();
            self.block(&slab, (0, 1), [cores[0], cores[1]]).with_context(|| self.input.name(slice))?;
        }
        Ok(())
    }

    fn volume(&self, volume: Range<usize>, window: &mut Window) -> Result<()> {
        let ([height, width], depth, reach) =
            (self.input.size(volume.start), volume.len() as i64, self.network.reach());
        let slice_bytes = 4 * height * width * self.network.channels.max(self.network.result_channels());
        let most = (WINDOW_BYTES / slice_bytes).max(2 * reach);
        let cores = self.budget.cores(&[depth.min(most + 2 * reach), height, width], self.network)?;
        for span in spans(depth, if cores[0] == depth { depth } else { cores[0].min(most) }, reach) {
            let start = volume.start + span.read.0 as usize;
            let held: Vec<_> = window.hold(start..start + span.read.1 as usize)?.iter().collect();
            let core = (span.core.0 - span.read.0, span.core.1);
            self.block(&held, core, [cores[1], cores[2]]).with_context(|| self.input.name(start))?;
        }
        Ok(())
    }

    fn run(self, readers: Vec<Receiver<Result<Tensor>>>) -> Result<()> {
        let mut window = Window { slices: VecDeque::new(), first: 0, readers };
        let compute = if self.network.is_3d() { Self::volume } else { Self::slices };
        self.input.volumes.iter().try_for_each(|volume| compute(&self, volume.clone(), &mut window))
    }
}

pub fn apply(options: &Options, labels: Labels) -> Result<()> {
    ensure!(options.memory.is_none_or(|gigabytes| gigabytes > 0.0), "--memory must be above 0");
    let device = process::choose_device(options.cpu);
    if device.is_cuda() {
        Tf32::OFF.set()?;
    }
    let network = Network::load(&options.checkpoint, options.dilations.as_deref(), device)?;
    let input = Stack::open(&options.input, network.is_3d() || network.slab() > 1)?;
    input.check_channels(network.channels)?;
    let (scales, largest_label) = (!options.unscaled && network.recipe.is_none(), network.largest_label());
    let element = match largest_label.filter(|_| labels == Labels::Integers) {
        Some(..=255.0) => Element::U8,
        Some(_) => Element::U16,
        None => Element::F32,
    };
    let white = if scales && largest_label.is_none() { 1.0 } else { 255.0 };
    let mut output =
        Writer::new(&input, &options.output, Format { channels: network.result_channels(), element, white })?;
    let would_clip = output.writes_a_picture()
        && network.recipe.is_some()
        && largest_label.is_none()
        && !input.has_only_bytes();
    ensure!(!would_clip, "a PNG or JPEG holds only 0 to 255; give the output a name that ends in .tif");

    let (budget, bar) = (Budget::new(device, options.memory)?, process::progress_bar(input.slices())?);
    let (to_writer, from_computer) = sync_channel::<Computed>(QUEUE);
    let (input, channels, pins) = (&input, network.channels, device.is_cuda() && !network.is_3d());
    let readers = if device.is_cuda() { READERS_FOR_A_GPU } else { 1 };
    // Only pinned memory is copied while the host goes on. The public `pin_memory` would warn of its device each time.
    let pinned = move |slice: Tensor| if pins { Ok(slice.f_internal_pin_memory(device)?) } else { Ok(slice) };
    thread::scope(|scope| {
        let start_reader = |first| {
            let (to_computer, from_reader) = sync_channel(QUEUE / readers);
            scope.spawn(move || {
                (first..input.slices()).step_by(readers).try_for_each(|slice| {
                    to_computer.send(input.read(slice, channels, scales).and_then(pinned)).ok()
                })
            });
            from_reader
        };
        let from_readers = (0..readers).map(start_reader).collect();
        let writer = scope.spawn(|| {
            bar.wrap_iter(from_computer.into_iter()).try_for_each(|(slice, arrived)| {
                arrived.map_or(Ok(()), |event| event.synchronize())?;
                output.write(&slice)
            })
        });
        let computed =
            Computer { network: &network, input, device, budget, writer: to_writer }.run(from_readers);
        writer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(computed)
    })?;
    output.finish()?;
    println!("wrote {}", options.output.display());
    Ok(())
}
