//! The matrix product under `matmul` and the convolutions: `out[row][column] = Σ a[row][depth] * b[column][depth]`.
//!
//! Each index has up to three digits, which say how it walks through a tensor. That is all that tells a
//! convolution from a plain product. `hopper` takes what its copy engine can address, and `gather` the rest.

mod gather;
mod hopper;
mod index;
mod parts;

use std::ffi::c_void;

pub use hopper::is_available as has_hopper_kernel;
pub use index::{Digit, Index};
pub use parts::Parts;
use tch::{Device, Kind};

use crate::Result;
use crate::cuda::launch::Target;

/// Pairs are (y, x). Pixels outside the image read as zero.
#[derive(Clone, Copy)]
pub struct Image {
    pub sides: [i64; 2],
    pub strides: [i64; 2],
    /// The pixel where all digits are 0.
    pub origin: [i64; 2],
}

/// Moves each channel of an image by its own distance.
#[derive(Clone, Copy)]
pub struct Shifts {
    /// Dense, as `[channel][y, x]`.
    pub distances: *const i64,
    pub border: [i64; 2],
}

/// With an image, one index is its positions as (x, y, sample), and the other its taps as (channel, x, y).
#[derive(Clone, Copy)]
pub struct Operand {
    pub data: *mut c_void,
    pub rows: Index,
    pub depth: Index,
    pub batch: [i64; 2],
    pub image: Option<Image>,
}

impl Operand {
    /// As in a weight gradient.
    fn has_positions_in_depth(&self) -> bool {
        self.image.is_some() && self.depth.0[0].pixel != [0; 2]
    }
}

#[derive(Clone, Copy)]
pub struct Output {
    pub data: *mut c_void,
    pub rows: Index,
    pub columns: Index,
    pub batch: [i64; 2],
}

impl Output {
    fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, ..self }
    }
}

/// What happens to a finished sum: `Finish` of `csrc/gemm/product.cuh`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Finish {
    /// May be null.
    pub bias: *mut c_void,
    /// Along the rows, the columns and the batch. One of the first two is 1.
    pub bias_strides: [i32; 3],
    pub relu: i32,
}

impl Finish {
    pub const NOTHING: Self = Self { bias: std::ptr::null_mut(), bias_strides: [0; 3], relu: 0 };
}

/// Where and how exactly products are computed.
pub struct Machine {
    /// A tensor of that device, to allocate beside.
    like: tch::Tensor,
    pub target: Target,
    pub device: Device,
    pub kind: Kind,
    pub allows_tf32: bool,
}

impl Machine {
    pub fn of(tensor: &tch::Tensor, allows_tf32: bool) -> Result<Self> {
        Ok(Self {
            like: tensor.shallow_clone(),
            target: Target::of(tensor)?,
            device: tensor.device(),
            kind: tensor.f_kind()?,
            allows_tf32,
        })
    }

    pub fn element_bytes(&self) -> i64 {
        self.kind.elt_size_in_bytes() as i64
    }

    /// The elements in 16 bytes.
    pub fn pack(&self) -> i64 {
        16 / self.element_bytes()
    }

    pub fn has_tensor_cores(&self) -> bool {
        self.element_bytes() == 2 || self.kind == Kind::Float && self.allows_tf32
    }

    pub fn advance(&self, data: *mut c_void, elements: i64) -> *mut c_void {
        data.wrapping_byte_offset((elements * self.element_bytes()) as isize)
    }
}

/// Strides are in elements. No index is empty.
#[derive(Clone, Copy)]
pub struct Product {
    pub a: Operand,
    pub b: Operand,
    pub out: Output,
    pub batch: [i64; 2],
    /// Of `a`'s image.
    pub shifts: Option<Shifts>,
    pub finish: Finish,
}

impl Product {
    /// # Safety
    /// Every element that the indices reach is memory of the machine's device, type and stream.
    pub unsafe fn run(&self, machine: &Machine) -> Result<()> {
        let (plan, has_kernel) =
            (|product: &Self| hopper::Plan::of(product, machine), has_hopper_kernel(machine)?);
        let in_turns = || {
            (0..self.batch[0])
                .map(|index| plan(&self.one_of_batch(index, machine)))
                .collect::<Option<Vec<_>>>()
        };
        // SAFETY: all three ways read and write what the caller vouches for.
        unsafe {
            if has_kernel && let Some(whole) = plan(self) {
                whole.run(machine)
            } else if has_kernel
                && self.may_take_turns()
                && let Some(plans) = in_turns()
            {
                plans.iter().try_for_each(|plan| plan.run(machine))
            } else {
                gather::run(self, machine)
            }
        }
    }

    /// The copy engine has no axis left for the groups of a convolution, and partial sums have none for a batch.
    /// Launches for each product pay if there are few, or if each takes longer than its launches.
    fn may_take_turns(&self) -> bool {
        let (rows, columns) = (self.a.rows.count(), self.b.rows.count());
        let is_long = (rows * columns).saturating_mul(self.a.depth.count()) >= 1 << 28;
        self.batch[0] > 1 && rows.min(columns) >= 64 && (self.batch[0] <= 4 || is_long)
    }

    /// Whether tiles would take longer to set up than a thread for each sum takes.
    fn is_tiny(&self) -> bool {
        self.a.rows.count() * self.b.rows.count() <= 4096 / self.a.depth.count()
    }

    fn one_of_batch(&self, index: i64, machine: &Machine) -> Self {
        let mut one = Self { batch: [1, self.batch[1]], ..*self };
        one.a.data = machine.advance(self.a.data, index * self.a.batch[0]);
        one.b.data = machine.advance(self.b.data, index * self.b.batch[0]);
        one.out.data = machine.advance(self.out.data, index * self.out.batch[0]);
        if !self.finish.bias.is_null() {
            one.finish.bias =
                machine.advance(self.finish.bias, index * i64::from(self.finish.bias_strides[2]));
            one.finish.bias_strides[2] = 0;
        }
        one
    }

    fn transposed(&self) -> Self {
        let mut finish = self.finish;
        finish.bias_strides.swap(0, 1);
        Self { a: self.b, b: self.a, out: self.out.transposed(), finish, ..*self }
    }
}
