//! What the examples share: reading and writing pictures, and reporting errors.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use image::{DynamicImage, GrayImage, ImageDecoder, ImageReader, RgbImage};
use indicatif::{ProgressBar, ProgressStyle};
use tch::{Device, Kind, Tensor};

/// Prints an error as one line.
pub fn exit_code(result: Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    eprintln!("error: {}", format!("{error:#}").lines().next().unwrap_or_default());
    ExitCode::FAILURE
}

/// The GPU if there is one and this build can use it. Says which it took.
pub fn choose_device(cpu_only: bool) -> Device {
    let gpu = Device::Cuda(0);
    let usable =
        if cpu_only { Err(tch_ops::Error::new("as asked")) } else { tch_ops::cuda::Stream::current(gpu) };
    match &usable {
        Ok(_) => println!("device: {gpu:?}"),
        Err(reason) => println!("device: CPU, {} threads ({reason})", tch::get_num_threads()),
    }
    usable.map_or(Device::Cpu, |_| gpu)
}

pub fn progress_bar(length: u64) -> Result<ProgressBar> {
    Ok(ProgressBar::new(length)
        .with_style(ProgressStyle::with_template("{wide_bar} {pos}/{len} {eta} {msg}")?))
}

/// `[1, H, W]` or `[3, H, W]`, upright, with integer samples scaled to 0..1. Transparency is dropped.
pub fn decode_picture(bytes: &[u8]) -> Result<Tensor> {
    let mut decoder = ImageReader::new(std::io::Cursor::new(bytes)).with_guessed_format()?.into_decoder()?;
    let orientation = decoder.orientation()?;
    let mut picture = DynamicImage::from_decoder(decoder)?;
    picture.apply_orientation(orientation);
    let channels = if picture.color().has_color() { 3 } else { 1 };
    let samples = Tensor::from_slice(picture.to_rgb32f().as_raw()).view([
        picture.height().into(),
        picture.width().into(),
        3,
    ]);
    Ok(samples.narrow(2, 0, channels).permute([2, 0, 1]).contiguous())
}

pub fn read_picture(path: &Path) -> Result<Tensor> {
    let read = || decode_picture(&std::fs::read(path)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Whether the name says a format that `write_picture` can write.
pub fn is_picture_name(path: &Path) -> bool {
    image::ImageFormat::from_path(path).is_ok_and(|format| format.writing_enabled())
}

/// Writes `[1, H, W]` or `[3, H, W]` values of 0..1 with 8 bits, in the format that the name says.
pub fn write_picture(path: &Path, picture: &Tensor) -> Result<()> {
    let (channels, height, width) = picture.size3()?;
    ensure!(matches!(channels, 1 | 3), "a picture has 1 or 3 channels, not {channels}");
    let bytes =
        (picture.clamp(0.0, 1.0) * 255.0).round().to_kind(Kind::Uint8).to(Device::Cpu).permute([1, 2, 0]);
    let (bytes, width, height) = (Vec::try_from(bytes.reshape(-1))?, width as u32, height as u32);
    let picture: Option<DynamicImage> = match channels {
        1 => GrayImage::from_raw(width, height, bytes).map(Into::into),
        _ => RgbImage::from_raw(width, height, bytes).map(Into::into),
    };
    picture
        .context("the picture is too large")?
        .save(path)
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Finds out before the work whether its result can be written, and that it will not replace the input.
pub fn check_output(path: &Path, input: Option<&Path>) -> Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    ensure!(folder.is_dir(), "cannot write {}: there is no folder {}", path.display(), folder.display());
    ensure!(!path.is_dir(), "cannot write {}: it is a folder", path.display());
    let is_input =
        path.canonicalize().is_ok_and(|path| input.and_then(|input| input.canonicalize().ok()) == Some(path));
    ensure!(!is_input, "{} is the input; choose another name for the result", path.display());
    Ok(())
}
