//! The two memory layouts that operators keep: contiguous and channels-last.

use std::fmt;

use smallvec::SmallVec;
use tch::{Kind, Tensor};

use crate::Result;
use crate::dispatch::{Dim, empty, empty_in_order, sizes, steps};
use crate::sys::ffi;

/// Whether it is neither sparse nor opaque. Compressed sparse tensors have no strides to ask for.
pub fn is_strided(tensor: &Tensor) -> bool {
    !tensor.is_sparse() && !tensor.is_mkldnn() && steps(tensor).is_ok()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Layout {
    Contiguous,
    ChannelsLast,
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Contiguous { "nchw" } else { "nhwc" })
    }
}

impl Layout {
    /// The one that the tensor is nearest to. It reads no number, so symbolic sizes stay so.
    pub fn of(tensor: &Tensor) -> Result<Self> {
        if tensor.dim() < 3 || !steps(tensor)?[1].equals(1)? {
            return Ok(Self::Contiguous);
        }
        for side in &sizes(tensor)?[2..] {
            if !side.equals(1)? {
                return Ok(Self::ChannelsLast);
            }
        }
        Ok(Self::Contiguous)
    }

    /// That of a convolution's result. One channel looks the same in both, so then the weight decides, as in PyTorch.
    pub fn of_conv(x: &Tensor, channels: i64, weight: &Tensor) -> Result<Self> {
        match Self::of(x)? {
            Self::Contiguous if channels == 1 => Self::of(weight),
            layout => Ok(layout),
        }
    }

    /// The one that libtorch takes the tensor to have.
    pub fn suggested_by(tensor: &Tensor) -> Result<Self> {
        Ok(if ffi::suggests_channels_last(tensor)? { Self::ChannelsLast } else { Self::Contiguous })
    }

    /// The axes, outermost first.
    pub fn order(self, rank: usize) -> SmallVec<[usize; 6]> {
        let mut order: SmallVec<_> = (0..rank).collect();
        if self == Self::ChannelsLast {
            order[1..].rotate_left(1);
        }
        order
    }

    pub fn empty(self, like: &Tensor, shape: &[Dim], kind: Kind) -> Result<Tensor> {
        match self {
            Self::Contiguous => empty(like, shape, kind),
            Self::ChannelsLast => empty_in_order(like, shape, &self.order(shape.len()), kind),
        }
    }

    /// With the tensor's shape, type and device.
    pub fn empty_like(self, tensor: &Tensor) -> Result<Tensor> {
        self.empty(tensor, &sizes(tensor)?, tensor.f_kind()?)
    }

    /// A view with the axes in this layout's order.
    pub fn view(self, tensor: &Tensor) -> Result<Tensor> {
        Ok(if self == Self::Contiguous { tensor.shallow_clone() } else { tensor.f_movedim(1, -1)? })
    }

    /// The tensor if it is dense in this layout, or else a copy that is. Autograd follows it.
    pub fn dense(self, tensor: &Tensor) -> Result<Tensor> {
        if self == Self::Contiguous {
            return Ok(tensor.f_contiguous()?);
        }
        Ok(self.view(tensor)?.f_contiguous()?.f_movedim(-1, 1)?)
    }

    /// Whether the tensor is dense in this layout.
    pub fn holds(self, tensor: &Tensor) -> Result<bool> {
        if self == Self::Contiguous {
            return Ok(tensor.is_contiguous());
        }
        let (sizes, strides, mut inside) = (sizes(tensor)?, steps(tensor)?, 1);
        for &axis in self.order(sizes.len()).iter().rev() {
            let size = sizes[axis].get()?;
            if size != 1 && !strides[axis].equals(inside)? {
                return Ok(false);
            }
            inside *= size;
        }
        Ok(true)
    }

    /// The strides of a dense image.
    pub fn strides(self, [_, channels, height, width]: [i64; 4]) -> [i64; 4] {
        match self {
            Self::Contiguous => [channels * height * width, height * width, width, 1],
            Self::ChannelsLast => [channels * height * width, 1, channels * width, channels],
        }
    }

    /// The strides of a dense tensor of any rank.
    pub fn dense_strides(self, sizes: &[i64]) -> Vec<i64> {
        (0..sizes.len()).map(|axis| self.around(sizes, axis)[2]).collect()
    }

    /// How many elements lie outside an axis in memory, along it, and inside it.
    pub fn around(self, sizes: &[i64], axis: usize) -> [i64; 3] {
        let order = self.order(sizes.len());
        let mut sides =
            order.split(|&other| other == axis).map(|axes| axes.iter().map(|&other| sizes[other]).product());
        [sides.next().unwrap_or(1), sizes[axis], sides.next().unwrap_or(1)]
    }
}
