//! Pictures, TIFF stacks and folders as slices that are read one at a time, and results in the same form.

mod axes;
mod description;
mod folder;
mod page;
mod source;
mod view;
mod writer;

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use source::Source;
use tch::Tensor;
pub use writer::{Element, Format, Writer, save_picture};

/// Opening one reads and checks every header, and no pixel.
pub struct Stack {
    sources: Vec<Source>,
    /// Each slice's file, and its number there.
    slices: Vec<(usize, usize)>,
    /// The runs of slices that are neighbours.
    pub volumes: Vec<Range<usize>>,
    is_folder: bool,
}

impl Stack {
    /// With `needs_neighbours`, a volume's slices must have one size and a clear order.
    pub fn open(path: &Path, needs_neighbours: bool) -> Result<Self> {
        let is_folder = path.is_dir();
        let sources =
            if is_folder { folder::sources(path, needs_neighbours)? } else { vec![Source::open(path)?] };
        let (mut slices, mut volumes) = (vec![], vec![]);
        for (file, Source { axes, .. }) in sources.iter().enumerate() {
            let starts = (slices.len()..slices.len() + axes.slices()).step_by(axes.depth());
            volumes.extend(starts.map(|start| start..start + axes.depth()));
            slices.extend((0..axes.slices()).map(|slice| (file, slice)));
        }
        // Files of one volume each are parts of a larger one.
        if volumes.len() == sources.len() {
            volumes = Vec::from_iter(std::iter::once(0..slices.len()));
        }
        let stack = Self { sources, slices, volumes, is_folder };
        for volume in stack.volumes.iter().filter(|_| needs_neighbours) {
            let odd = volume.clone().find(|&slice| stack.size(slice) != stack.size(volume.start));
            ensure!(odd.is_none(), "{} has another size than the first", stack.name(odd.unwrap_or_default()));
        }
        Ok(stack)
    }

    pub fn slices(&self) -> usize {
        self.slices.len()
    }

    fn source(&self, slice: usize) -> (&Source, usize) {
        (&self.sources[self.slices[slice].0], self.slices[slice].1)
    }

    /// For messages.
    pub fn name(&self, slice: usize) -> String {
        let (source, number) = self.source(slice);
        let part = if source.axes.slices() > 1 { format!("slice {} of ", number + 1) } else { String::new() };
        format!("{part}{}", source.path.display())
    }

    pub fn size(&self, slice: usize) -> [i64; 2] {
        let (source, number) = self.source(slice);
        source.size(number)
    }

    pub fn has_only_bytes(&self) -> bool {
        self.sources.iter().all(|source| source.samples.white == 255.0)
    }

    pub fn check_channels(&self, wanted: i64) -> Result<()> {
        self.sources.iter().try_for_each(|source| source.check_channels(wanted))
    }

    /// Its own count, in which a grey that was saved as colour is one channel.
    pub fn channels(&self) -> i64 {
        let (source, all) = (&self.sources[0], self.sources[0].channels());
        let is_grey =
            source.samples.is_rgb && (0..self.slices()).all(|slice| self.read(slice, all / 3, false).is_ok());
        if is_grey { all / 3 } else { all }
    }

    /// `[channels, H, W]` in f32. Integers become 0..1 if `scales`.
    pub fn read(&self, slice: usize, channels: i64, scales: bool) -> Result<Tensor> {
        let (source, number) = self.source(slice);
        source.read(number, channels, scales)
    }
}
