//! The descriptions in which ImageJ, OME and tifffile give a file's axes and voxel size: read, and written again.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::axes::Axes;
use super::page::Conventions;

/// What still holds for a result with other values.
const IMAGEJ_KEPT: [&str; 12] = [
    "unit",
    "yunit",
    "zunit",
    "tunit",
    "spacing",
    "finterval",
    "fps",
    "loop",
    "xorigin",
    "yorigin",
    "zorigin",
    "ImageJ",
];

/// Whose description a file has, with the part of it that a result keeps.
#[derive(Debug, Clone, Default)]
pub enum Flavour {
    #[default]
    None,
    /// Lines of `key=value`, as bytes: units are in the encoding of the writer's system.
    ImageJ(Vec<Vec<u8>>),
    /// Attributes of `Pixels`, as XML.
    Ome(String),
    Tifffile(Map<String, Value>),
}

#[derive(Default)]
pub struct Description {
    pub flavour: Flavour,
    pub axes: Axes,
    pub conventions: Conventions,
    /// The header of each page in the axes' order, if that is not the file's.
    pub order: Option<Vec<usize>>,
}

fn imagej(bytes: &[u8], text: &str) -> Description {
    let fields: HashMap<_, _> = text.lines().filter_map(|line| line.trim().split_once('=')).collect();
    let number = |key: &str| fields.get(key).and_then(|value| value.parse::<f64>().ok());
    let count = |key| number(key).map_or(1, |count| (count as usize).max(1));
    let mut axes = Axes(vec![('T', count("frames")), ('Z', count("slices")), ('C', count("channels"))]);
    // Given a volume and no axes, tifffile calls its slices channels. So few that they may be channels stay that.
    let is_by_tifffile = fields.get("ImageJ") == Some(&"1.11a") && fields.get("mode") == Some(&"grayscale");
    let is_unnamed_volume = is_by_tifffile && axes.slices() == 1 && count("channels") > 4;
    if fields.contains_key("images") && (is_unnamed_volume || axes.pages() != count("images")) {
        axes = Axes(vec![('Z', count("images"))]);
    }
    let is_offset = [number("cf"), number("c0"), number("c1")] == [Some(0.0), Some(-32768.0), Some(1.0)];
    let is_kept = |line: &&[u8]| IMAGEJ_KEPT.iter().any(|key| line.starts_with(format!("{key}=").as_bytes()));
    let flavour =
        Flavour::ImageJ(bytes.split(|&byte| byte == b'\n').filter(is_kept).map(Vec::from).collect());
    Description { flavour, axes, conventions: Conventions { is_imagej: true, is_offset }, order: None }
}

fn ome(text: &str, samples: usize, headers: usize) -> Result<Description> {
    let document = roxmltree::Document::parse(text)?;
    let own = document.root_element().attribute("UUID");
    // A set of files has one description, which names each page's file.
    let is_here = |data: &roxmltree::Node| {
        data.first_element_child().is_none_or(|id| own.is_none() || id.text().map(str::trim) == own)
    };
    let parts = |pixels: roxmltree::Node<'_, '_>| {
        pixels.children().filter(|node| node.has_tag_name("TiffData") && is_here(node)).count()
    };
    let mut all = document.descendants().filter(|node| node.has_tag_name("Pixels"));
    let Some(pixels) = all.clone().find(|&pixels| parts(pixels) > 0).or(all.next()) else {
        return Ok(Description::default());
    };
    let number = |node: roxmltree::Node, name: &str| {
        node.attribute(name).and_then(|value| value.parse::<usize>().ok())
    };

    let order = pixels.attribute("DimensionOrder").unwrap_or("XYCZT");
    let length = |letter| {
        number(pixels, &format!("Size{letter}")).unwrap_or(1) / if letter == 'C' { samples } else { 1 }
    };
    let mut axes =
        Axes(order.chars().rev().filter(|c| "CZT".contains(*c)).map(|c| (c, length(c).max(1))).collect());
    let (here, elsewhere): (Vec<_>, Vec<_>) =
        pixels.children().filter(|node| node.has_tag_name("TiffData")).partition(is_here);
    let first = |data: &roxmltree::Node, letter: char| number(*data, &format!("First{letter}")).unwrap_or(0);
    let mut order = None;
    if !elsewhere.is_empty() {
        for (letter, length) in &mut axes.0 {
            let held = here.iter().map(|data| first(data, *letter)).collect::<HashSet<_>>().len();
            *length = if here.len() == headers || held > 1 { held } else { 1 };
        }
        ensure!(
            axes.pages() == headers || length('C') == 1 || headers == 1,
            "its channels are spread over several files"
        );
        if axes.pages() != headers {
            axes = Axes(vec![('Z', headers)]);
        }
    }
    if here.len() == headers && axes.pages() == headers {
        let mut here = here.clone();
        here.sort_by_cached_key(|data| axes.0.iter().map(|axis| first(data, axis.0)).collect::<Vec<_>>());
        let pages: Vec<_> = here.iter().map(|&data| number(data, "IFD").unwrap_or(0)).collect();
        order = (pages.iter().collect::<HashSet<_>>().len() == headers
            && pages.iter().all(|&page| page < headers))
        .then_some(pages);
    }
    let is_kept = |name: &str| name.starts_with("PhysicalSize") || name.starts_with("TimeIncrement");
    let escaped = |value: &str| -> String {
        value
            .chars()
            .map(|c| {
                if c.is_ascii_alphanumeric() || ".-+ ".contains(c) {
                    c.into()
                } else {
                    format!("&#{};", u32::from(c))
                }
            })
            .collect()
    };
    let kept = pixels
        .attributes()
        .filter(|a| is_kept(a.name()))
        .map(|a| format!(" {}=\"{}\"", a.name(), escaped(a.value())));
    Ok(Description { flavour: Flavour::Ome(kept.collect()), axes, order, ..Default::default() })
}

fn tifffile(mut fields: Map<String, Value>, page_values: usize, headers: usize) -> Result<Description> {
    let mut shape: Vec<usize> = serde_json::from_value(fields["shape"].clone())?;
    let letters = fields.get("axes").and_then(Value::as_str).filter(|letters| letters.len() == shape.len());
    let letters = letters.unwrap_or_default().to_uppercase();
    let mut values = 1usize;
    while values < page_values
        && let Some(length) = shape.pop()
    {
        values = values.saturating_mul(length);
    }
    // A program that crops a file may leave its description as it was.
    if values != page_values || shape.contains(&0) {
        return Ok(Description::default());
    }
    let axes = Axes(letters.chars().chain(std::iter::repeat('Q')).zip(shape).collect());
    if axes.length('X') > 1 || axes.length('Y') > 1 {
        bail!(
            "its axes are {letters}, and its pages are not planes of Y and X; save it with those last, after any channels"
        );
    }
    ensure!(
        fields.remove("truncated").is_none() || headers == 1,
        "it holds several stacks with one header each"
    );
    Ok(Description { flavour: Flavour::Tifffile(fields), axes, ..Default::default() })
}

impl Description {
    /// For a file with so many headers, whose first page has this size and so many samples.
    pub fn parse(bytes: &[u8], [height, width]: [i64; 2], samples: i64, headers: usize) -> Result<Self> {
        let text = String::from_utf8_lossy(bytes);
        if text.starts_with("ImageJ=") || text.starts_with("SCIFIO=") {
            return Ok(imagej(bytes, &text));
        }
        if text.contains("<OME") {
            return ome(text.trim(), samples as usize, headers).context("its OME description");
        }
        match serde_json::from_str::<Map<_, _>>(&text) {
            Ok(fields) if fields.get("shape").is_some_and(Value::is_array) => {
                tifffile(fields, (height * width * samples) as usize, headers)
            }
            _ => Ok(Self::default()),
        }
    }
}

impl Flavour {
    /// For pages of this size along `axes`. `element` is OME's name of their type.
    pub fn describe(
        &self,
        axes: &Axes,
        [height, width]: [i64; 2],
        samples: i64,
        element: &str,
    ) -> Option<Vec<u8>> {
        let is_named = axes.0.iter().all(|&(letter, length)| length == 1 || "CZT".contains(letter));
        match self {
            Self::ImageJ(kept) => {
                let (channels, slices, frames) = (axes.length('C'), axes.length('Z'), axes.length('T'));
                let frames = if is_named { frames } else { axes.pages() / channels / slices };
                let counts = [
                    ("images", axes.pages()),
                    ("channels", channels),
                    ("slices", slices),
                    ("frames", frames),
                ];
                let mut lines = vec![b"ImageJ=1.11a".to_vec()];
                lines.extend(
                    counts
                        .iter()
                        .filter(|count| count.1 > 1)
                        .map(|(key, n)| format!("{key}={n}").into_bytes()),
                );
                lines.extend((channels > 1 || frames > 1).then(|| b"hyperstack=true".to_vec()));
                lines.extend(kept.iter().filter(|line| !line.starts_with(b"ImageJ=")).cloned());
                lines.push(vec![]);
                Some(lines.join(&b'\n'))
            }
            Self::Ome(kept) => {
                let named: String =
                    axes.0.iter().rev().map(|axis| axis.0).filter(|&c| "CZT".contains(c)).collect();
                let order: String =
                    named.chars().chain("CZT".chars().filter(|&c| !named.contains(c))).collect();
                let [c, z, t] = ['C', 'Z', 'T'].map(|letter| axes.length(letter));
                let (planes, channels) = (c * z * t, c as i64 * samples);
                let image = |i: usize| {
                    let channel =
                        |n| format!(r#"<Channel ID="Channel:{i}:{n}" SamplesPerPixel="{samples}"/>"#);
                    format!(
                        r#"<Image ID="Image:{i}"><Pixels ID="Pixels:{i}" DimensionOrder="XY{order}" Type="{element}" SizeX="{width}" SizeY="{height}" SizeC="{channels}" SizeZ="{z}" SizeT="{t}"{kept}>{}<TiffData IFD="{}" PlaneCount="{planes}"/></Pixels></Image>"#,
                        (0..c).map(channel).collect::<String>(),
                        i * planes
                    )
                };
                let images: String = (0..axes.pages() / planes).map(image).collect();
                let schema = "http://www.openmicroscopy.org/Schemas/OME/2016-06";
                Some(
                    format!(r#"<?xml version="1.0" encoding="UTF-8"?><OME xmlns="{schema}">{images}</OME>"#)
                        .into_bytes(),
                )
            }
            Self::None if axes.length('C') == 1 => None,
            Self::None => Self::Tifffile(Map::new()).describe(axes, [height, width], samples, element),
            Self::Tifffile(kept) => {
                let page = [('Y', height as usize), ('X', width as usize), ('S', samples as usize)];
                let all = axes.0.iter().chain(&page[..2 + usize::from(samples > 1)]).copied();
                let (letters, shape): (String, Vec<_>) = all.unzip();
                let mut fields = kept.clone();
                fields.insert("shape".into(), json!(shape));
                if fields.contains_key("axes") || axes.length('C') > 1 {
                    fields.insert("axes".into(), json!(letters));
                }
                Some(Value::Object(fields).to_string().into_bytes())
            }
        }
    }
}
