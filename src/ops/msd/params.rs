//! The parameters of the kernels in `csrc/ops/msd`, which describe each field.

use std::ffi::c_void;
use std::ptr;

use tch::Tensor;

use super::plan::Volume;
use crate::cuda::launch::kernel;

pub const MAX_HALO: i64 = 16;
pub const GROUP_SLOTS: usize = 5;
pub const GATHER_CHANNELS: i64 = 8;
pub const RECORD_CHANNELS: i64 = 16;
pub const RECORD_SIZE: i64 = 160;
pub const LIST_LENGTH: usize = 100;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Planes {
    data: *mut c_void,
    batch_stride: i64,
    channel_stride: i64,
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

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Strided {
    data: *const c_void,
    strides: [i64; 5],
}

impl Strided {
    pub const NONE: Self = Self { data: ptr::null(), strides: [0; 5] };

    pub fn of(tensor: &Tensor, first_channel: i64) -> Self {
        let s = tensor.stride();
        let strides = [s[0], s[1], if s.len() == 5 { s[2] } else { 0 }, s[s.len() - 2], s[s.len() - 1]];
        let offset = (first_channel * s[1]) as usize * tensor.kind().elt_size_in_bytes();
        Self { data: tensor.data_ptr().wrapping_byte_add(offset), strides }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Weights {
    pub data: *const c_void,
    pub slot_stride: i64,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Slot {
    pub dilation: i32,
    pub gradient_channels: i32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Records {
    pub data: *mut c_void,
    pub parts: i32,
    pub slices: i32,
    pub groups: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Layer {
    pub weight: *mut c_void,
    pub first_slot: i32,
    pub width: i32,
    pub channels: i32,
    pub slot: Slot,
}

#[repr(C)]
pub struct Layers {
    layers: [Layer; LIST_LENGTH],
    count: i32,
    taps: i32,
}

impl Layers {
    pub fn chunks(layers: &[Layer], volume: Volume) -> impl Iterator<Item = Self> {
        layers.chunks(LIST_LENGTH).map(move |chunk| Self {
            layers: std::array::from_fn(|i| chunk.get(i).copied().unwrap_or_default()),
            count: chunk.len() as i32,
            taps: volume.taps() as i32,
        })
    }
}

#[repr(C)]
pub struct PackParams {
    pub list: Layers,
    pub weights: Weights,
    pub table: *mut Slot,
}
kernel!(msd_pack, PackParams);

#[repr(C)]
pub struct SumParams {
    pub list: Layers,
    pub records: Records,
    pub bias: *mut c_void,
}
kernel!(msd_sum, SumParams);

#[repr(C)]
pub struct GroupParams {
    pub volume: Volume,
    pub input: Planes,
    pub weights: Weights,
    pub sums: *mut f32,
    pub channels: i32,
    pub dilations: [i32; GROUP_SLOTS],
}
kernel!(msd_group, GroupParams);

#[repr(C)]
pub struct LayerParams {
    pub volume: Volume,
    pub input: Planes,
    pub output: Planes,
    pub weights: Weights,
    pub sums: *mut f32,
    pub bias: *const c_void,
    pub channels: i32,
    pub slots: i32,
    pub dilation: i32,
    pub relu: i32,
}
kernel!(msd_layer, LayerParams);

#[repr(C)]
#[derive(Clone, Copy)]
pub struct GatherParams {
    pub volume: Volume,
    pub errors: Planes,
    pub weights: Weights,
    pub table: *const Slot,
    pub incoming: Strided,
    pub partial: Planes,
    pub output: Planes,
    pub activations: Planes,
    pub slots: i32,
    pub channels: i32,
    pub resumes: i32,
    pub first_finished: i32,
    pub first_masked: i32,
    pub max_dilation: i32,
}
kernel!(msd_gather, GatherParams);

impl GatherParams {
    /// Writes zeros to `channels` channels of `output`.
    pub fn blank(volume: Volume, output: Planes, channels: i64) -> Self {
        Self {
            volume,
            errors: Planes::default(),
            weights: Weights::default(),
            table: ptr::null(),
            incoming: Strided::NONE,
            partial: Planes::default(),
            output,
            activations: Planes::default(),
            slots: 0,
            channels: channels as i32,
            resumes: 0,
            first_finished: 0,
            first_masked: i32::MAX,
            max_dilation: 0,
        }
    }
}

#[repr(C)]
pub struct CorrelateParams {
    pub volume: Volume,
    pub input: Planes,
    pub errors: Planes,
    pub table: *const Slot,
    pub records: Records,
    pub channels: i32,
    pub warps_per_slice: i32,
}
kernel!(msd_correlate, CorrelateParams);
