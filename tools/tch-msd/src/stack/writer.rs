//! Writes a result in the form of its input. Nothing appears under the output's name until all is whole.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{BufWriter, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use image::{ColorType, ImageFormat};
use tch::{Kind, Tensor};
use tempfile::TempDir;
use tiff::Directory;
use tiff::encoder::{TiffEncoder, TiffKind, TiffKindBig, TiffKindStandard};
use tiff::tags::{Tag, Type};

use super::Stack;
use super::axes::Axes;
use super::folder::extension;
use super::source::Source;
use crate::process::{folder_of, staging_in};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Element {
    U8,
    U16,
    F32,
}

impl Element {
    /// A tensor type with the same bits, and OME's name.
    fn kind_and_name(self) -> (Kind, &'static str) {
        match self {
            Self::U8 => (Kind::Uint8, "uint8"),
            Self::U16 => (Kind::Int16, "uint16"),
            Self::F32 => (Kind::Float, "float"),
        }
    }

    fn size(self) -> usize {
        self.kind_and_name().0.elt_size_in_bytes()
    }

    fn bytes(self, values: &Tensor) -> Result<Vec<u8>> {
        let whole = if self == Self::F32 { values.shallow_clone() } else { values.to_kind(Kind::Int) };
        let mut bytes = vec![0; values.numel() * self.size()];
        whole.to_kind(self.kind_and_name().0).contiguous().f_copy_data_u8(&mut bytes, values.numel())?;
        Ok(bytes)
    }
}

/// What the slices of a result hold.
#[derive(Debug, Clone, Copy)]
pub struct Format {
    pub channels: i64,
    pub element: Element,
    /// The value that becomes 255 in a PNG or JPEG.
    pub white: f64,
}

/// `[1, H, W]` or `[3, H, W]` values of 0..1, in 8 bits.
pub fn save_picture(path: &Path, picture: &Tensor) -> Result<()> {
    let (channels, height, width) = picture.size3()?;
    let bytes = Element::U8
        .bytes(&(picture.nan_to_num(0.0, None, None).clamp(0.0, 1.0) * 255.0).round().movedim(0, 2))?;
    let colour = if channels == 3 { ColorType::Rgb8 } else { ColorType::L8 };
    Ok(image::save_buffer(path, &bytes, width as u32, height as u32, colour)?)
}

fn is_tiff_name(path: &Path) -> bool {
    matches!(&*extension(path), "tif" | "tiff" | "btf" | "tf2" | "tf8")
}

/// Its headers come first. The pages follow in one run, as ImageJ needs, and can be written in any order.
struct Tiff {
    file: File,
    axes: Axes,
    /// Three channels make colour pages, unless the input's channels are pages.
    samples: i64,
    /// Each page's offset and size.
    pages: Vec<(u64, [i64; 2])>,
}

impl Tiff {
    fn create(path: &Path, source: &Source, format: Format) -> Result<Self> {
        let samples = if format.channels == 3 && source.axes.length('C') == 1 { 3 } else { 1 };
        let axes = source.axes.with_channels((format.channels / samples) as usize);
        let description =
            source.flavour.describe(&axes, source.size(0), samples, format.element.kind_and_name().1);
        let mut pages = vec![(0, [0; 2]); axes.pages()];
        for (slice, channel) in
            (0..axes.slices()).flat_map(|slice| (0..axes.length('C')).map(move |c| (slice, c)))
        {
            pages[axes.page(slice, channel)].1 = source.size(slice);
        }
        // A header with these tags takes under 400 bytes.
        let tag_bytes: usize = source.kept_tags.iter().map(|(_, value)| value.as_bytes().len()).sum();
        let mut end = (description.as_ref().map_or(0, Vec::len) + (400 + tag_bytes) * pages.len() + 16)
            .next_multiple_of(16) as u64;
        for (offset, [height, width]) in &mut pages {
            *offset = end;
            end += (*height * *width * samples) as u64 * format.element.size() as u64;
        }
        let tiff = Self { file: File::create(path)?, axes, samples, pages };
        if end > u32::MAX.into() {
            tiff.write_headers::<TiffKindBig>(source, format.element, description)?;
        } else {
            tiff.write_headers::<TiffKindStandard>(source, format.element, description)?;
        }
        Ok(tiff)
    }

    fn write_headers<K: TiffKind>(
        &self,
        source: &Source,
        element: Element,
        mut description: Option<Vec<u8>>,
    ) -> Result<()> {
        let mut file = BufWriter::new(&self.file);
        let mut encoder = TiffEncoder::<_, K>::new_generic(&mut file)?;
        let each = |value: usize| vec![value as u16; self.samples as usize];
        for &(offset, [height, width]) in &self.pages {
            let mut header = encoder.image_directory()?;
            let bytes = (height * width * self.samples) as u64 * element.size() as u64;
            header.write_tag(Tag::ImageWidth, width as u32)?;
            header.write_tag(Tag::ImageLength, height as u32)?;
            header.write_tag(Tag::BitsPerSample, &each(8 * element.size())[..])?;
            header.write_tag(Tag::SampleFormat, &each(if element == Element::F32 { 3 } else { 1 })[..])?;
            header.write_tag(Tag::SamplesPerPixel, self.samples as u16)?;
            header.write_tag(Tag::PhotometricInterpretation, if self.samples == 3 { 2u16 } else { 1 })?;
            header.write_tag(Tag::Compression, 1u16)?;
            header.write_tag(Tag::RowsPerStrip, height as u32)?;
            header.write_tag(Tag::StripOffsets, K::convert_offset(offset)?)?;
            header.write_tag(Tag::StripByteCounts, K::convert_offset(bytes)?)?;
            source.kept_tags.iter().try_for_each(|(tag, value)| header.write_tag_buf(*tag, value))?;
            if let Some(mut text) = description.take() {
                // What follows must start at an even offset.
                text.resize((text.len() + 1).next_multiple_of(2), 0);
                let entry = header.write_entry_bytes(Type::ASCII, &text)?;
                header.extend_from(&Directory::from_iter([(Tag::ImageDescription, entry)]));
            }
            header.finish()?;
        }
        file.flush()?;
        ensure!(file.stream_position()? <= self.pages[0].0, "the headers outgrew their room");
        Ok(())
    }

    fn write(&self, slice: usize, values: &Tensor, element: Element) -> Result<()> {
        for (channel, page) in values.split(self.samples, 0).iter().enumerate() {
            let offset = self.pages[self.axes.page(slice, channel)].0;
            self.file.write_all_at(&element.bytes(&page.movedim(0, 2))?, offset)?;
        }
        Ok(())
    }
}

pub struct Writer<'a> {
    input: &'a Stack,
    output: &'a Path,
    format: Format,
    staging: TempDir,
    /// Of each input file's result.
    names: Vec<PathBuf>,
    current: Option<Tiff>,
    written: usize,
}

impl<'a> Writer<'a> {
    /// Finds out before the work whether its result can be written, and that it will not replace the input.
    pub fn new(input: &'a Stack, output: &'a Path, format: Format) -> Result<Self> {
        Self::prepare(input, output, format).with_context(|| format!("cannot write {}", output.display()))
    }

    fn prepare(input: &'a Stack, output: &'a Path, format: Format) -> Result<Self> {
        let first = &input.sources[0].path;
        let own = if input.is_folder { folder_of(first) } else { first };
        let is_input = output.canonicalize().ok() == Some(own.canonicalize()?);
        ensure!(
            !is_input,
            "it is the input{}; choose another name",
            if input.is_folder { " folder" } else { "" }
        );
        let mut names = vec![];
        if input.is_folder {
            ensure!(!output.is_file(), "a folder's results go into a folder, and this is a file");
            let mut taken = HashSet::new();
            for source in &input.sources {
                let name = PathBuf::from(source.path.file_name().unwrap_or_default());
                let name =
                    if source.is_tiff() && is_tiff_name(&name) { name } else { name.with_extension("tif") };
                ensure!(taken.insert(name.clone()), "two inputs would both be written to {}", name.display());
                names.push(name);
            }
            fs::create_dir_all(folder_of(output))?;
        } else {
            ensure!(!output.is_dir(), "it is a folder");
            if !is_tiff_name(output) {
                let is_picture =
                    matches!(ImageFormat::from_path(output), Ok(ImageFormat::Png | ImageFormat::Jpeg));
                ensure!(is_picture, "the output must end in .tif, .png or .jpg");
                ensure!(input.slices() == 1, "only a TIFF can hold {} slices", input.slices());
                ensure!(
                    matches!(format.channels, 1 | 3),
                    "only a TIFF can hold {} channels",
                    format.channels
                );
                ensure!(format.element != Element::U16, "only a TIFF can hold labels above 255");
            }
            names.push(output.file_name().context("it has no name")?.into());
        }
        let staging = staging_in(if output.is_dir() { output } else { folder_of(output) })?;
        fs::create_dir(staging.path().join("whole"))?;
        Ok(Self { input, output, format, staging, names, current: None, written: 0 })
    }

    pub fn writes_a_picture(&self) -> bool {
        !is_tiff_name(&self.names[0])
    }

    /// The next slice's `[channels, H, W]`.
    pub fn write(&mut self, values: &Tensor) -> Result<()> {
        let (file, slice) = self.input.slices[self.written];
        let path = self.staging.path().join("whole").join(&self.names[file]);
        self.written += 1;
        let mut write = || {
            if !is_tiff_name(&path) {
                return save_picture(&path, &(values / self.format.white));
            }
            let tiff = match &mut self.current {
                Some(tiff) if slice > 0 => tiff,
                current => current.insert(Tiff::create(&path, &self.input.sources[file], self.format)?),
            };
            tiff.write(slice, values, self.format.element)
        };
        write().with_context(|| format!("cannot write {}", self.output.display()))
    }

    pub fn finish(self) -> Result<()> {
        ensure!(self.written == self.input.slices(), "the result lacks slices");
        let whole = self.staging.path().join("whole");
        let moved = match (self.input.is_folder, self.output.is_dir()) {
            (true, true) => {
                self.names.iter().try_for_each(|name| fs::rename(whole.join(name), self.output.join(name)))
            }
            (true, false) => fs::rename(whole, self.output),
            (false, _) => fs::rename(whole.join(&self.names[0]), self.output),
        };
        moved.with_context(|| format!("cannot write {}", self.output.display()))
    }
}
