//! Which files of a folder are its slices, and in which order.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::source::Source;
use crate::process;

const EXTENSIONS: [&str; 10] = ["tif", "tiff", "btf", "tf2", "tf8", "stk", "lsm", "png", "jpg", "jpeg"];

pub fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn name(path: &Path) -> &[u8] {
    path.file_name().unwrap_or_default().as_encoded_bytes()
}

fn runs(path: &Path) -> impl Iterator<Item = &[u8]> {
    name(path).chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit())
}

/// What the names of a series share.
fn pattern(path: &Path) -> Vec<Vec<u8>> {
    runs(path).map(|run| if run[0].is_ascii_digit() { vec![] } else { run.to_ascii_lowercase() }).collect()
}

/// With `slice2` before `slice10`, and without hidden files.
fn pictures(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.retain(|file| {
        !file.is_dir() && !name(file).starts_with(b".") && EXTENSIONS.contains(&&*extension(file))
    });
    files.sort_by_cached_key(|file| {
        runs(file)
            .map(|run| (str::from_utf8(run).ok().and_then(|run| run.parse::<u128>().ok()), run.to_vec()))
            .collect::<Vec<_>>()
    });
    ensure!(!files.is_empty(), "it holds no TIFF, PNG or JPEG");
    Ok(files)
}

/// Beside a numbered series, a picture of another format, size or channel count is a preview or the like, and is left
/// out. One that looks like a slice has no place in a volume, if the files `are_neighbours`.
pub fn sources(folder: &Path, are_neighbours: bool) -> Result<Vec<Source>> {
    let files = pictures(folder).with_context(|| format!("cannot read {}", folder.display()))?;
    let mut series = HashMap::<_, Vec<_>>::new();
    files.iter().for_each(|file| series.entry(pattern(file)).or_default().push(file));
    let series = series.into_values().find(|members| members.len() * 4 >= files.len() * 3);
    let model = series.as_ref().map(|members| Source::open(members[0])).transpose()?;

    let mut sources = vec![];
    for file in &files {
        process::go_on()?;
        let Some(model) = model.as_ref().filter(|model| pattern(&model.path) != pattern(file)) else {
            sources.push(Source::open(file)?);
            continue;
        };
        let format = |path: &Path| extension(path).replace("tiff", "tif").replace("jpeg", "jpg");
        let source = (format(file) == format(&model.path)).then(|| Source::open(file)).transpose()?;
        let Some(source) =
            source.filter(|own| (own.size(0), own.channels()) == (model.size(0), model.channels()))
        else {
            println!("left out {}: it is not like the numbered slices", file.display());
            continue;
        };
        let (odd, usual) = (file.display(), model.path.display());
        ensure!(
            !are_neighbours,
            "{odd} is not named like {usual}, so its place in the volume is unknown; move or rename it"
        );
        sources.push(source);
    }
    Ok(sources)
}
