//! Tensors as the MSD kernels see them.

use std::ptr;

use tch::Tensor;

use crate::Result;
use crate::kernels::sizes::Alignment;
use crate::kernels::target::address;
use crate::sys::abi::msd::{Planes, Strided, Volume};

pub fn has_contiguous_planes(tensor: &Tensor) -> bool {
    if tensor.is_contiguous() {
        return true;
    }
    let axes = tensor.size().into_iter().zip(tensor.stride()).skip(2).rev();
    axes.into_iter()
        .try_fold(1, |expected, (size, stride)| (size == 1 || stride == expected).then_some(expected * size))
        .is_some()
}

pub fn with_contiguous_planes(tensor: &Tensor) -> Result<Tensor> {
    Ok(if has_contiguous_planes(tensor) { tensor.shallow_clone() } else { tensor.f_contiguous()? })
}

/// A tensor whose channels are each contiguous, read once so that slicing it costs no call into libtorch.
#[derive(Clone, Copy, Default)]
pub struct Channels {
    planes: Planes,
    element_size: i64,
}

impl Channels {
    pub fn of(tensor: &Tensor) -> Self {
        let strides = tensor.stride();
        let planes = Planes { data: tensor.data_ptr(), batch_stride: strides[0], channel_stride: strides[1] };
        Self { planes, element_size: tensor.kind().elt_size_in_bytes() as i64 }
    }

    pub fn from(&self, channel: i64) -> Planes {
        let offset = channel * self.planes.channel_stride * self.element_size;
        Planes { data: self.planes.data.wrapping_byte_offset(offset as isize), ..self.planes }
    }
}

impl Planes {
    /// The widest vector, up to 16 bytes, at whose alignment every row starts.
    pub(super) fn row_vector(&self, volume: &Volume, kind: tch::Kind) -> i64 {
        Alignment::of([self.data])
            .vector(kind, i64::from(volume.pitch) | self.batch_stride | self.channel_stride)
    }
}

impl Strided {
    pub(super) const NONE: Self = Self { data: ptr::null(), strides: [0; 5] };

    pub(super) fn of(tensor: &Tensor, first_channel: i64) -> Self {
        let s = tensor.stride();
        let strides = [s[0], s[1], if s.len() == 5 { s[2] } else { 0 }, s[s.len() - 2], s[s.len() - 1]];
        let offset = (first_channel * s[1]) as usize * tensor.kind().elt_size_in_bytes();
        Self { data: address(Some(tensor)).wrapping_byte_add(offset), strides }
    }
}
