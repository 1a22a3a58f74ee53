//! Where and how exactly GEMMs and convolutions are computed.

use std::ffi::c_void;
use std::fmt;

use tch::{Kind, Tensor};

use super::inspection;
use super::sizes::{bytes_of, type_name};
use super::target::Target;
use crate::Result;
use crate::cuda::Tf32;

/// The part of a problem that is not its sizes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Machine {
    pub kind: Kind,
    pub is_tf32: bool,
    pub has_wgmma: bool,
}

impl Machine {
    /// `switch` picks the one of libtorch's that allows TF32 here.
    pub fn of(tensor: &Tensor, switch: fn(Tf32) -> bool) -> Result<(Self, Target)> {
        let (kind, target) = (tensor.f_kind()?, Target::of(tensor)?);
        let switches = || inspection::simulated().map_or_else(Tf32::current, |(_, tf32)| Ok(tf32));
        let is_tf32 = kind == Kind::Float && switch(switches()?);
        Ok((Self { kind, is_tf32, has_wgmma: target.card.has_wgmma != 0 }, target))
    }

    pub fn element_bytes(&self) -> i64 {
        bytes_of(self.kind)
    }

    /// The elements in 16 bytes.
    pub fn vector(&self) -> i64 {
        16 / self.element_bytes()
    }

    pub fn has_tensor_cores(&self) -> bool {
        self.element_bytes() == 2 || self.is_tf32
    }

    /// Whether wgmma takes sums of `k` products. 3xTF32 has an error of its own, which is no more than that of
    /// 128 additions in f32.
    pub fn has_wgmma_for(&self, k: i64) -> bool {
        self.has_wgmma && (self.has_tensor_cores() || self.kind == Kind::Float && k >= 128)
    }

    pub fn advance(&self, data: *mut c_void, elements: i64) -> *mut c_void {
        data.wrapping_byte_offset((elements * self.element_bytes()) as isize)
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_tf32 { "tf32" } else { type_name(self.kind) })
    }
}
