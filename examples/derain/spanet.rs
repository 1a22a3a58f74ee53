//! SPANet (Wang et al., CVPR 2019), with the variable names of its published checkpoint.

use tch::Tensor;
use tch::nn::Path;
use tch_ops::nn::{self, Conv2d, Conv2dConfig, SpatialIrnn, SpatialIrnnConfig};
use tch_ops::{Result, Window};

const WIDTH: i64 = 32;

/// The blocks, counted from 1, that the mask weighs. It is made anew before every third.
const MASKED: std::ops::RangeInclusive<usize> = 4..=15;

fn conv(path: Path, [channels, filters]: [i64; 2], kernel: i64, dilation: i64, relu: bool) -> Result<Conv2d> {
    let window =
        Window { padding: [kernel / 2 * dilation; 2], dilation: [dilation; 2], ..Default::default() };
    nn::f_conv2d(
        path,
        channels,
        filters,
        [kernel; 2],
        Conv2dConfig { window, relu, bias: false, ..Default::default() },
    )
}

/// Finds the rain.
struct Attention {
    conv_in: Conv2d,
    rounds: [(SpatialIrnn, Conv2d); 2],
    conv_out: Conv2d,
}

impl Attention {
    fn new(path: Path) -> Result<Self> {
        let round = |irnn: &str, mix: &str, relu| -> Result<_> {
            Ok((
                nn::f_spatial_irnn(&path / irnn, WIDTH, SpatialIrnnConfig { alpha: 0.2 })?,
                conv(&path / mix, [4 * WIDTH, WIDTH], 3, 1, relu)?,
            ))
        };
        Ok(Self {
            conv_in: conv(&path / "conv_in", [WIDTH; 2], 3, 1, false)?,
            rounds: [round("irnn1", "conv2", false)?, round("irnn2", "conv3", true)?],
            conv_out: conv(&path / "conv_out", [WIDTH, 1], 1, 1, false)?,
        })
    }

    fn mask(&self, x: &Tensor) -> Result<Tensor> {
        let mut z = self.conv_in.f_forward(x)?;
        for (irnn, mix) in &self.rounds {
            z = mix.f_forward(&irnn.f_forward(&z)?)?;
        }
        Ok(self.conv_out.f_forward(&z)?.f_sigmoid()?)
    }
}

pub struct Spanet {
    conv_in: Conv2d,
    attention: Attention,
    blocks: Vec<[Conv2d; 3]>,
    conv_out: Conv2d,
}

impl Spanet {
    pub fn new(path: &Path) -> Result<Self> {
        let block = |number: usize| {
            let path = path / format!("res_block{number}") / "group1";
            Ok([
                conv(&path / "conv1", [WIDTH; 2], 1, 1, true)?,
                conv(&path / "conv2", [WIDTH; 2], 3, 2, true)?,
                conv(&path / "conv3", [WIDTH; 2], 1, 1, false)?,
            ])
        };
        Ok(Self {
            conv_in: conv(path / "conv_in" / 0, [3, WIDTH], 3, 1, true)?,
            attention: Attention::new(path / "SAM1")?,
            blocks: (1..=17).map(block).collect::<Result<_>>()?,
            conv_out: conv(path / "conv_out" / 0, [WIDTH, 3], 3, 1, false)?,
        })
    }

    /// Takes and gives `[N,3,H,W]`, as BGR from 0 to 1.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (mut z, mut mask) = (self.conv_in.f_forward(x)?, None);
        for (number, block) in (1..).zip(&self.blocks) {
            if MASKED.step_by(3).any(|first| first == number) {
                mask = Some(self.attention.mask(&z)?);
            }
            let change = block.iter().try_fold(z.shallow_clone(), |y, conv| conv.f_forward(&y))?;
            z = match mask.as_ref().filter(|_| MASKED.contains(&number)) {
                Some(mask) => tch_ops::f_map("relu(a * c + b)", &[&change, &z, mask])?,
                None => tch_ops::f_map("relu(a + b)", &[&change, &z])?,
            };
        }
        self.conv_out.f_forward(&z)
    }
}
