//! Cuts a slice or a volume into tiles that overlap by the network's reach, so that each one's core is exact.

use anyhow::{Context, Result, bail};
use tch::Device;

use crate::network::Network;

/// Along one axis: what a tile reads, and the core that it gives. Each is a start and a length.
#[derive(Debug, Clone, Copy)]
pub struct Span {
    pub read: (i64, i64),
    pub core: (i64, i64),
}

pub fn spans(size: i64, core: i64, reach: i64) -> impl Iterator<Item = Span> {
    (0..size).step_by(core as usize).map(move |start| {
        let (from, to) = ((start - reach).max(0), (start + core + reach).min(size));
        Span { read: (from, to - from), core: (start, core.min(size - start)) }
    })
}

/// The bytes that a tile may take.
#[derive(Clone, Copy)]
pub struct Budget {
    /// Enough, unless tiles of this size would be mostly overlap.
    usual: f64,
    most: f64,
}

impl Budget {
    pub fn new(device: Device, gigabytes: Option<f64>) -> Result<Self> {
        let most = match gigabytes {
            Some(gigabytes) => gigabytes * 1e9,
            None if device.is_cuda() => 0.8 * tch_ops::cuda::free_memory(device)? as f64,
            None => {
                let table = std::fs::read_to_string("/proc/meminfo")?;
                let available =
                    table.split("MemAvailable:").nth(1).and_then(|rest| rest.split_whitespace().next());
                0.6 * 1024.0
                    * available.context("the free memory is unknown; pass --memory")?.parse::<f64>()?
            }
        };
        Ok(Self { usual: if device.is_cuda() || gigabytes.is_some() { most } else { most.min(0.9e9) }, most })
    }

    /// The length of the tiles' cores along each axis.
    pub fn cores(self, sizes: &[i64], network: &Network) -> Result<Vec<i64>> {
        let reach = network.reach();
        let bytes = |core: i64| {
            sizes.iter().map(|&size| size.min(core + 2 * reach) as f64).product::<f64>()
                * network.bytes_per_pixel()
        };
        let whole = sizes.iter().copied().max().unwrap_or(1);
        let longest = |budget: f64, least: i64| {
            (least.clamp(1, whole)..=whole).rev().find(|&core| bytes(core) <= budget)
        };
        // Below a quarter of the reach, nearly all the work would be overlap.
        let Some(core) = longest(self.usual, 4 * reach).or_else(|| longest(self.most, reach / 4)) else {
            bail!(
                "the network reaches {reach} pixels to each side, so even the smallest tile of {sizes:?} needs {:.2} GB of \
                 memory, and there are {:.2}; use a device with more, or a network with fewer layers or smaller dilations",
                bytes((reach / 4).max(1)) / 1e9,
                self.most / 1e9
            );
        };
        Ok(sizes.iter().map(|&size| if size <= core + 2 * reach { size } else { core }).collect())
    }
}
