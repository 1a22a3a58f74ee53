//! Pictures, TIFF stacks and folders as lists of `[C, H, W]` slices.

use std::fs::File;
use std::io::{BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use image::ImageFormat;
use tch::{Device, Kind, Tensor};
use tiff::decoder::{Decoder, DecodingResult, Limits};
use tiff::encoder::{TiffEncoder, colortype};
use tiff::tags::Tag;

use crate::common;

pub fn is_tiff(path: &Path) -> bool {
    ImageFormat::from_path(path).is_ok_and(|format| format == ImageFormat::Tiff)
}

/// A folder's pictures, with `slice2` before `slice10`.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.retain(|file| {
        file.is_file() && ImageFormat::from_path(file).is_ok_and(|format| format.reading_enabled())
    });
    files.sort_by_cached_key(|file| {
        let runs =
            file.as_os_str().as_encoded_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
        let number = |run| str::from_utf8(run).ok()?.parse::<u128>().ok();
        runs.map(|run| (number(run), run.to_vec())).collect::<Vec<_>>()
    });
    ensure!(!files.is_empty(), "{} holds no PNG, JPEG or TIFF", folder.display());
    Ok(files)
}

fn read_tiff(path: &Path, unscaled: bool) -> Result<Vec<Tensor>> {
    let mut decoder = Decoder::new(BufReader::new(File::open(path)?))?.with_limits(Limits::unlimited());
    let mut slices = vec![];
    loop {
        let (width, height) = decoder.dimensions()?;
        let channels = match decoder.colortype()? {
            tiff::ColorType::Gray(8..) | tiff::ColorType::GrayA(8..) => 1,
            tiff::ColorType::RGB(_) | tiff::ColorType::RGBA(_) => 3,
            other => bail!("its pixels are {other:?}"),
        };
        let is_planar = decoder.find_tag_unsigned::<u16>(Tag::PlanarConfiguration)? == Some(2);
        ensure!(channels == 1 || !is_planar, "its colours lie in separate planes");
        let (samples, white): (Vec<f32>, _) = match decoder.read_image()? {
            DecodingResult::F32(samples) => (samples, 1),
            DecodingResult::F64(samples) => (samples.into_iter().map(|sample| sample as f32).collect(), 1),
            DecodingResult::U8(samples) => (samples.into_iter().map(f32::from).collect(), 255),
            DecodingResult::U16(samples) => (samples.into_iter().map(f32::from).collect(), 65_535),
            DecodingResult::I16(samples) => (samples.into_iter().map(f32::from).collect(), 32_767),
            _ => bail!("its samples are neither floats nor integers of 8 or 16 bits"),
        };
        let slice = Tensor::from_slice(&samples)
            .f_view([height.into(), width.into(), -1])?
            .f_narrow(2, 0, channels)?;
        slices.push(slice.permute([2, 0, 1]) / if unscaled { 1 } else { white });
        if !decoder.more_images() {
            return Ok(slices);
        }
        decoder.next_image()?;
    }
}

/// Integer samples become 0..1, unless `unscaled`. Floats stay as they are.
pub fn read(path: &Path, unscaled: bool) -> Result<Vec<Tensor>> {
    if is_tiff(path) {
        return read_tiff(path, unscaled).with_context(|| format!("cannot read {}", path.display()));
    }
    let picture = common::read_picture(path)?;
    if !unscaled {
        return Ok(vec![picture]);
    }
    let colour = image::open(path)?.color();
    let bits = colour.bits_per_pixel() / u16::from(colour.channel_count());
    Ok(vec![(picture * ((1i64 << bits) - 1)).round()])
}

/// As 32-bit floats: three channels make a colour page, and any other number a grey page each.
fn write_tiff(path: &Path, slices: &[Tensor]) -> Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    let mut encoder = TiffEncoder::new(&mut file)?;
    for slice in slices {
        let (channels, height, width) = slice.size3()?;
        let samples =
            |page: Tensor| Vec::<f32>::try_from(page.to(Device::Cpu).to_kind(Kind::Float).reshape(-1));
        if channels == 3 {
            encoder.write_image::<colortype::RGB32Float>(
                width as u32,
                height as u32,
                &samples(slice.permute([1, 2, 0]))?,
            )?;
            continue;
        }
        for page in slice.unbind(0) {
            encoder.write_image::<colortype::Gray32Float>(width as u32, height as u32, &samples(page)?)?;
        }
    }
    Ok(file.flush()?)
}

/// Formats other than TIFF take one slice, with `white` as their largest value.
pub fn write(path: &Path, slices: &[Tensor], white: f64) -> Result<()> {
    if is_tiff(path) {
        return write_tiff(path, slices).with_context(|| format!("cannot write {}", path.display()));
    }
    ensure!(slices.len() == 1, "only a TIFF can hold {} slices, not {}", slices.len(), path.display());
    common::write_picture(path, &(&slices[0] / white))
}
