//! One page of a TIFF: what its header claims, and its values.

use std::fs::File;

use anyhow::{Context, Result, bail, ensure};
use tch::{Kind, Tensor};
use tiff::tags::{CompressionMethod, Tag};

use super::view::{Encoding, PageDecoder};

const WHITE_IS_ZERO: u64 = 0;
const BLACK_IS_ZERO: u64 = 1;
const RGB: u64 = 2;
const PALETTE: u64 = 3;
const YCBCR: u64 = 6;
/// Of the volume tiles that SGI defined.
const IMAGE_DEPTH: Tag = Tag::Unknown(32997);

/// What the pixels of a page or a picture hold.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Samples {
    pub count: i64,
    /// Those before any transparency.
    pub colours: i64,
    pub is_rgb: bool,
    /// The largest value of an integer type, and 1 for floats.
    pub white: f64,
}

/// What a file's description says about reading its pages.
#[derive(Debug, Clone, Copy, Default)]
pub struct Conventions {
    /// ImageJ's palettes and inverted greys are for display only.
    pub is_imagej: bool,
    /// ImageJ stores signed 16-bit values with 32,768 added.
    pub is_offset: bool,
}

pub struct Page<'a> {
    pub decoder: PageDecoder<'a>,
    pub size: [i64; 2],
    /// What the decoder takes the size to be, and the size of a tile.
    decoded_size: [i64; 2],
    tile: Option<[i64; 2]>,
    pub samples: Samples,
    photometric: u64,
    kind: Kind,
    bits: i64,
    is_signed: bool,
    is_planar: bool,
    /// Where its bytes start, if they are uncompressed and in one run.
    pub run_start: Option<u64>,
}

/// The most that a byte of this compression can stand for.
fn largest_ratio(method: CompressionMethod) -> Result<f64> {
    Ok(match method {
        CompressionMethod::None => 1.0,
        CompressionMethod::PackBits => 64.0,
        CompressionMethod::Deflate | CompressionMethod::OldDeflate | CompressionMethod::ModernJPEG => 1100.0,
        CompressionMethod::LZW => 3000.0,
        CompressionMethod::ZSTD | CompressionMethod::Fax4 => 40_000.0,
        other => bail!(
            "its compression, {other:?}, is not supported; save it with none, LZW, Deflate or Zstandard"
        ),
    })
}

impl<'a> Page<'a> {
    /// Checks that the file can hold what the header claims.
    pub fn open(file: &'a File, encoding: Encoding, header: u64) -> Result<Self> {
        let (mut decoder, photometric) = encoding.decoder(file, header, &[])?;
        let (width, height) = decoder.dimensions()?;
        let mut list = |tag| decoder.find_tag_unsigned_vec::<u64>(tag).map(Option::unwrap_or_default);
        let mut first = |tag, default| list(tag).map(|values| values.first().copied().unwrap_or(default));
        let (count, bits) = (first(Tag::SamplesPerPixel, 1)? as i64, first(Tag::BitsPerSample, 1)? as i64);
        let (format, is_planar) = (first(Tag::SampleFormat, 1)?, first(Tag::PlanarConfiguration, 1)? == 2);
        let method = CompressionMethod::from_u16_exhaustive(first(Tag::Compression, 1)? as u16);
        ensure!(first(IMAGE_DEPTH, 1)? == 1, "its pages are volumes; save a page for each slice");
        ensure!(first(Tag::FillOrder, 1)? == 1, "its bits are in reverse order");
        let is_known =
            matches!((photometric, count), (WHITE_IS_ZERO | BLACK_IS_ZERO, _) | (PALETTE, 1) | (RGB, 2..))
                || (photometric, count, method) == (YCBCR, 3, CompressionMethod::ModernJPEG);
        ensure!(is_known, "its colours (photometric {photometric}) are neither grey, RGB nor a palette");
        let kind = match (format, bits) {
            (1, 1 | 2 | 4 | 8) => Kind::Uint8,
            (2, 8) => Kind::Int8,
            (1 | 2, 16) => Kind::Int16,
            (1 | 2, 32) => Kind::Int,
            (1 | 2, 64) => Kind::Int64,
            (3, 16) => Kind::Half,
            (3, 32) => Kind::Float,
            (3, 64) => Kind::Double,
            _ => bail!(
                "its samples ({bits} bits, format {format}) are not integers or floats of 8, 16, 32 or 64 bits"
            ),
        };
        let is_rgb = matches!(photometric, RGB | YCBCR) && count >= 3;
        let transparent = list(Tag::ExtraSamples)?.iter().filter(|&&meaning| meaning != 0).count() as i64;
        let white = if format == 3 { 1.0 } else { 2f64.powi((bits - i64::from(format == 2)) as i32) - 1.0 };
        let samples =
            Samples { count, colours: if is_rgb { 3 } else { (count - transparent).max(1) }, is_rgb, white };

        let offsets = [list(Tag::StripOffsets)?, list(Tag::TileOffsets)?];
        let lengths = [list(Tag::StripByteCounts)?, list(Tag::TileByteCounts)?].concat();
        let (is_tiled, offsets, file_bytes) =
            (offsets[0].is_empty(), offsets.concat(), file.metadata()?.len());
        let ends: Vec<_> =
            offsets.iter().zip(&lengths).map(|(offset, length)| offset.saturating_add(*length)).collect();
        ensure!(
            ends.iter().all(|&end| end <= file_bytes),
            "it is cut short: a page's pixels lie past its end"
        );
        ensure!(!offsets.contains(&0) && !lengths.contains(&0), "a part of a page was never written");
        let (tile_width, tile_height) = decoder.chunk_dimensions();
        let area = |width: u32, height: u32| f64::from(width) * f64::from(height);
        let pixels = area(width, height).max(if is_tiled { area(tile_width, tile_height) } else { 0.0 });
        let stored = lengths.iter().fold(0u64, |sum, &length| sum.saturating_add(length)).min(file_bytes);
        ensure!(
            pixels * (count * bits) as f64 / 8.0 <= stored as f64 * largest_ratio(method)?,
            "a header claims {width} x {height} pixels, more than its {stored} bytes can hold"
        );
        let is_run = method == CompressionMethod::None && !is_tiled && offsets[1..] == ends[..ends.len() - 1];
        let (size, run_start) = ([height.into(), width.into()], is_run.then_some(offsets[0]));
        let (mut decoded_size, tile) = (size, is_tiled.then(|| [tile_height, tile_width].map(i64::from)));
        if is_tiled {
            // As one column, since the decoder then takes each tile whole. Row by row, its LZW fails near a tile's end.
            let tiles = u64::from(width.div_ceil(tile_width)) * u64::from(height.div_ceil(tile_height));
            let rows = u32::try_from(tiles.saturating_mul(tile_height.into()))
                .context("a page has too many tiles")?;
            decoder =
                encoding.decoder(file, header, &[(Tag::ImageWidth, tile_width), (Tag::ImageLength, rows)])?.0;
            decoded_size = [rows, tile_width].map(i64::from);
        }
        Ok(Self {
            decoder,
            size,
            decoded_size,
            tile,
            samples,
            photometric,
            kind,
            bits,
            is_signed: format != 1,
            is_planar,
            run_start,
        })
    }

    /// The planes, and the samples in a row of one.
    fn planes_and_row(&self) -> (i64, i64) {
        if self.is_planar {
            (self.samples.count, self.decoded_size[1])
        } else {
            (1, self.decoded_size[1] * self.samples.count)
        }
    }

    /// Once decoded. Each row starts a new byte.
    pub fn bytes(&self) -> u64 {
        let (planes, row) = self.planes_and_row();
        (planes * self.decoded_size[0]) as u64 * ((row * self.bits) as u64).div_ceil(8)
    }

    /// The text of a tag. Programs write these in any encoding, and what is read from them is ASCII but for units.
    pub fn text(&mut self, tag: Tag, file: &File) -> Result<Vec<u8>> {
        let length = self.decoder.image_ifd().find_entry(tag).map_or(0, |entry| entry.count());
        ensure!(length <= file.metadata()?.len(), "its description is longer than the file");
        let mut bytes = vec![0; length as usize];
        self.decoder.image_ifd().find_tag_bytes(tag, &mut bytes, 0)?;
        bytes.truncate(bytes.iter().position(|&byte| byte == 0).unwrap_or(bytes.len()));
        Ok(bytes)
    }

    /// A palette of greys stands for those. Any other shows the values, as it does labels.
    fn greys(&mut self) -> Result<Option<Tensor>> {
        let palette = self.decoder.get_tag_u32_vec(Tag::ColorMap).context("its palette is damaged")?;
        ensure!(palette.len() as f64 == 3.0 * (self.samples.white + 1.0), "its palette has the wrong length");
        let (red, others) = palette.split_at(palette.len() / 3);
        // Programs fill 16 bits by repeating a byte or by shifting it, or use the low byte alone.
        let unused = if palette.iter().any(|&level| level > 255) && self.bits <= 8 { 8 } else { 0 };
        let levels: Vec<_> = red.iter().map(|level| (level >> unused) as f32).collect();
        Ok((self.bits >= 8 && others.chunks(red.len()).all(|other| other == red))
            .then(|| Tensor::from_slice(&levels)))
    }

    /// Puts a column of tiles in their places.
    fn untiled(&self, values: Tensor) -> Tensor {
        let (Some([rows, columns]), [height, width]) = (self.tile, self.size) else { return values };
        let grid = values.unflatten(1, [(height + rows - 1) / rows, (width + columns - 1) / columns, rows]);
        grid.transpose(2, 3).flatten(3, 4).flatten(1, 2).narrow(1, 0, height).narrow(2, 0, width)
    }

    /// `[samples, H, W]` f32 values, and the white of their type. `shift` leads to a page that has no header.
    pub fn read(mut self, shift: u64, conventions: Conventions) -> Result<(Tensor, f64)> {
        let greys = if self.photometric == PALETTE && !conventions.is_imagej { self.greys()? } else { None };
        let mut bytes = vec![];
        bytes.try_reserve_exact(self.bytes() as usize).context("a page is larger than the memory")?;
        bytes.resize(self.bytes() as usize, 0);
        self.decoder.inner().get_mut().shift = shift;
        self.decoder.read_image_bytes(&mut bytes).context("its pixels are damaged")?;

        let ((planes, row), [height, width], white) =
            (self.planes_and_row(), self.decoded_size, self.samples.white);
        let elements = (bytes.len() / self.kind.elt_size_in_bytes()) as i64;
        let mut values =
            Tensor::f_from_data_size(&bytes, &[planes * height, elements / (planes * height)], self.kind)?;
        drop(bytes);
        if self.bits < 8 {
            let shifts = Tensor::from_slice(&(0..8).step_by(self.bits as usize).rev().collect::<Vec<u8>>());
            values = values
                .unsqueeze(-1)
                .bitwise_right_shift(&shifts)
                .bitwise_and(white as i64)
                .flatten(1, 2)
                .narrow(1, 0, row);
        }
        // tch has no unsigned type wider than a byte.
        values = match (self.is_signed, self.bits) {
            (false, 16) => values.to_kind(Kind::Int).bitwise_and(0xffff),
            (false, 32 | 64) => values.to_kind(Kind::Double).remainder(white + 1.0),
            _ => values,
        };
        let values =
            values.to_kind(Kind::Float).reshape([planes, height, width, -1]).movedim(-1, 1).flatten(0, 1);
        let values = self.untiled(values);
        Ok(match (self.photometric, greys) {
            (_, Some(greys)) => (greys.take(&values.to_kind(Kind::Int64)), white),
            _ if conventions.is_offset && white == 65535.0 => (values - 32768, 32767.0),
            (WHITE_IS_ZERO, _) if !conventions.is_imagej => (values.neg() + white, white),
            (YCBCR, _) => {
                let (luma, blue, red) = (values.get(0), values.get(1) - 128, values.get(2) - 128);
                let colours = [
                    &luma + &red * 1.402,
                    &luma - &blue * 0.344_136 - &red * 0.714_136,
                    &luma + &blue * 1.772,
                ];
                (Tensor::stack(&colours, 0).round().clamp(0, 255), white)
            }
            _ => (values, white),
        })
    }
}
