//! One file of a stack: a TIFF of any number of pages, or a picture.

use std::collections::HashSet;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use image::{DynamicImage, ImageDecoder, ImageReader};
use tch::Tensor;
use tiff::tags::{Tag, ValueBuffer};

use super::axes::Axes;
use super::description::{Description, Flavour};
use super::page::{Conventions, Page, Samples};
use super::view::Encoding;

/// MetaMorph's, with an entry for each slice behind the one header.
const STK_PLANES: Tag = Tag::Unknown(33629);
/// The bits of `NewSubfileType` for a thumbnail and a transparency mask.
const NOT_A_SLICE: u32 = 0b101;

#[derive(Clone, Copy)]
struct Location {
    header: u64,
    /// From the pixels that the header points to.
    shift: u64,
    size: [i64; 2],
}

pub struct Source {
    pub path: PathBuf,
    pub axes: Axes,
    pub samples: Samples,
    pub flavour: Flavour,
    /// The pixel size and orientation, for a result.
    pub kept_tags: Vec<(Tag, ValueBuffer)>,
    pages: Vec<Location>,
    /// `None` for a picture.
    encoding: Option<Encoding>,
    conventions: Conventions,
}

fn picture_decoder(path: &Path) -> Result<impl ImageDecoder> {
    let reader = ImageReader::new(BufReader::new(File::open(path)?)).with_guessed_format()?;
    ensure!(reader.format().is_some(), "it is no TIFF, PNG or JPEG");
    Ok(reader.into_decoder()?)
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let file = File::open(path)?;
            Encoding::of(&file)
                .map_or_else(|| Self::picture(path), |encoding| Self::tiff(path, &file, encoding))
        };
        open().with_context(|| format!("cannot read {}", path.display()))
    }

    fn picture(path: &Path) -> Result<Self> {
        let mut decoder = picture_decoder(path)?;
        let ((width, height), colour) = (decoder.dimensions(), decoder.color_type());
        let most = std::fs::metadata(path)?.len().saturating_mul(40_000);
        ensure!(
            decoder.total_bytes() <= most,
            "its header claims {width} x {height} pixels, more than it can hold"
        );
        let mut probe = DynamicImage::new_luma8(2, 1);
        probe.apply_orientation(decoder.orientation()?);
        let size = if probe.width() == 2 { [height, width] } else { [width, height] }.map(i64::from);
        let (is_rgb, bits) =
            (colour.has_color(), colour.bits_per_pixel() / u16::from(colour.channel_count()));
        let count = if is_rgb { 3 } else { 1 };
        Ok(Self {
            path: path.into(),
            axes: Axes::default(),
            samples: Samples { count, colours: count, is_rgb, white: 2f64.powi(bits.into()) - 1.0 },
            flavour: Flavour::None,
            kept_tags: vec![],
            pages: vec![Location { header: 0, shift: 0, size }],
            encoding: None,
            conventions: Conventions::default(),
        })
    }

    /// Every page that is a slice, checked.
    fn headers(file: &File, encoding: Encoding) -> Result<Vec<Location>> {
        let (mut pages, mut seen, mut samples) = (vec![], HashSet::new(), None);
        let mut next = Some(encoding.first_header(file)?);
        while let Some(header) = next {
            ensure!(seen.insert(header), "its pages form a loop");
            let damaged =
                || format!("the header of page {} is damaged, or the file is cut short", seen.len());
            let (mut decoder, _) = encoding.decoder(file, header, &[]).with_context(damaged)?;
            next = decoder.image_ifd().directory().next().map(|pointer| pointer.0);
            let kind = decoder.find_tag_unsigned::<u32>(Tag::NewSubfileType)?.unwrap_or(0);
            if kind & NOT_A_SLICE == 0 || (pages.is_empty() && next.is_none()) {
                let page = Page::open(file, encoding, header)?;
                let is_alike = samples.get_or_insert(page.samples).count == page.samples.count;
                ensure!(is_alike, "page {} has other channels than the first", seen.len());
                pages.push(Location { header, shift: 0, size: page.size });
            }
        }
        Ok(pages)
    }

    fn tiff(path: &Path, file: &File, encoding: Encoding) -> Result<Self> {
        let mut pages = Self::headers(file, encoding)?;
        let mut first = Page::open(file, encoding, pages[0].header)?;
        let text = first.text(Tag::ImageDescription, file)?;
        let Description { mut flavour, mut axes, conventions, order } =
            Description::parse(&text, first.size, first.samples.count, pages.len())?;
        if let Some(planes) = first.decoder.image_ifd().find_entry(STK_PLANES) {
            axes = Axes(vec![('Z', (planes.count() as usize).max(1))]);
        }
        pages = order.map_or(pages.clone(), |order| order.iter().map(|&page| pages[page]).collect());

        let (claimed, found) = (axes.pages(), pages.len());
        if claimed > found {
            // The other slices follow the first one's pixels, without headers.
            let end = first
                .run_start
                .map(|start| start.saturating_add(first.bytes().saturating_mul(claimed as u64)));
            let is_whole =
                found == 1 && end.is_some_and(|end| end <= file.metadata().map_or(0, |data| data.len()));
            ensure!(
                is_whole,
                "it is cut short: its description promises {claimed} pages, more than it holds"
            );
            pages = (0..claimed as u64)
                .map(|page| Location { shift: page * first.bytes(), ..pages[0] })
                .collect();
        } else if pages.iter().any(|page| page.size != first.size) {
            ensure!(axes.length('C') == 1, "it has channels, and pages of different sizes");
            (flavour, axes) = (Flavour::None, Axes::plain(found));
        } else if claimed < found {
            // Each series that was appended has a description of its own.
            let are_series = claimed > 1 && (axes.length('C') > 1 || matches!(flavour, Flavour::Ome(_)));
            match (are_series, found % claimed) {
                (true, 0) => axes.0.insert(0, ('Q', found / claimed)),
                (true, _) if axes.length('C') > 1 => {
                    bail!("its {found} pages do not fit the channels of its description")
                }
                _ => axes = Axes(vec![('Z', found)]),
            }
        }

        let mut kept_tags = vec![];
        for tag in [Tag::XResolution, Tag::YResolution, Tag::ResolutionUnit, Tag::Orientation] {
            let mut value = ValueBuffer::empty(tiff::tags::Type::BYTE);
            if first.decoder.image_ifd().find_tag_buf(tag, &mut value)?.is_some() {
                value.set_byte_order(tiff::tags::ByteOrder::native());
                kept_tags.push((tag, value));
            }
        }
        let (samples, encoding) = (first.samples, Some(encoding));
        Ok(Self { path: path.into(), axes, samples, flavour, kept_tags, pages, encoding, conventions })
    }

    pub fn is_tiff(&self) -> bool {
        self.encoding.is_some()
    }

    pub fn size(&self, slice: usize) -> [i64; 2] {
        self.pages[self.axes.page(slice, 0)].size
    }

    /// Without transparency.
    pub fn channels(&self) -> i64 {
        self.samples.colours * self.axes.length('C') as i64
    }

    fn read_page(&self, Location { header, shift, size }: Location) -> Result<(Tensor, f64)> {
        if let Some(encoding) = self.encoding {
            return Page::open(&File::open(&self.path)?, encoding, header)?.read(shift, self.conventions);
        }
        let mut decoder = picture_decoder(&self.path)?;
        let orientation = decoder.orientation()?;
        let mut picture = DynamicImage::from_decoder(decoder)?;
        picture.apply_orientation(orientation);
        let values = Tensor::from_slice(picture.to_rgb32f().as_raw()).f_view([size[0], size[1], 3])?;
        Ok((
            (values.narrow(2, 0, self.samples.count).movedim(2, 0) * self.samples.white).round(),
            self.samples.white,
        ))
    }

    /// Whether a slice could have so many channels: as it is, with its transparency, or as a grey saved in colour.
    pub fn check_channels(&self, wanted: i64) -> Result<()> {
        let (has, all) = (self.channels(), self.samples.count * self.axes.length('C') as i64);
        let fits = wanted == has || wanted == all || (self.samples.is_rgb && wanted * 3 == has);
        ensure!(fits, "the network takes {wanted} channels, and {} has {has}", self.path.display());
        Ok(())
    }

    /// `[channels, H, W]`. Integers become 0..1 if `scales`.
    pub fn read(&self, slice: usize, channels: i64, scales: bool) -> Result<Tensor> {
        self.check_channels(channels)?;
        let each = channels / self.axes.length('C') as i64;
        let read = |channel| {
            let page = self.read_page(self.pages[self.axes.page(slice, channel)]);
            let (values, white) = page.with_context(|| format!("cannot read {}", self.path.display()))?;
            let is_grey = || (1..3).all(|colour| values.get(colour).allclose(&values.get(0), 0.0, 0.0, true));
            let (path, has) = (self.path.display(), self.channels());
            ensure!(
                each >= self.samples.colours || is_grey(),
                "the network takes {channels} channels, and {path} has {has}"
            );
            Ok(if scales { values.narrow(0, 0, each) / white } else { values.narrow(0, 0, each) })
        };
        Ok(Tensor::f_cat(&(0..self.axes.length('C')).map(read).collect::<Result<Vec<_>>>()?, 0)?)
    }
}
