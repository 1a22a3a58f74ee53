//! `out[m][n] = Σ a[m][k] * b[n][k]`, without addresses.
//!
//! Each index has up to three digits, which say how it walks through a tensor. That is all that tells a convolution
//! from a plain GEMM.

use std::fmt;

use super::Index;
use crate::kernels::Machine;
use crate::sys::abi::gemm as abi;

/// Pairs are (y, x). Pixels outside the image read as zero.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Image {
    pub sides: [i64; 2],
    pub strides: [i64; 2],
    /// The pixel where all digits are 0.
    pub origin: [i64; 2],
}

/// With an image, one index is its positions as (x, y, sample), and the other its taps as (channel, x, y).
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Operand {
    /// M in `a`, and N in `b`.
    pub mn: Index,
    pub k: Index,
    pub batch: [i64; 2],
    pub image: Option<Image>,
}

impl Operand {
    /// As in wgrad.
    pub(super) fn has_positions_in_k(&self) -> bool {
        self.image.is_some() && self.k.0[0].pixel != [0; 2]
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Output {
    pub m: Index,
    pub n: Index,
    pub batch: [i64; 2],
}

impl Output {
    /// With no address and no epilogue yet.
    pub(super) fn in_bytes(&self, batch_sizes: [i64; 2], element_bytes: i64) -> abi::Output {
        abi::Output {
            m: self.m.in_bytes(element_bytes),
            n: self.n.in_bytes(element_bytes),
            batch: self.batch.map(|stride| stride * element_bytes),
            batch_sizes,
            width: 1,
            is_n_major: (self.n.spacing() <= self.m.spacing()).into(),
            ..Default::default()
        }
    }
}

/// Strides are in elements. No index is empty.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct GemmProblem {
    pub machine: Machine,
    pub a: Operand,
    pub b: Operand,
    pub out: Output,
    pub batch: [i64; 2],
    /// If each channel of `a`'s image is shifted: the border that is not.
    pub shift_border: Option<[i64; 2]>,
    /// Along M, N and the batch.
    pub bias_strides: [i32; 3],
    /// Whether [`GemmData::sums`](super::GemmData::sums) is wanted.
    pub wants_sums: bool,
    /// The addresses of `a`, `b` and `out`, modulo 16.
    pub(super) offsets: [i64; 3],
}

impl GemmProblem {
    pub fn new(machine: Machine, a: Operand, b: Operand, out: Output, batch: [i64; 2]) -> Self {
        Self {
            machine,
            a,
            b,
            out,
            batch,
            shift_border: None,
            bias_strides: [0, 1, 0],
            wants_sums: false,
            offsets: [0; 3],
        }
    }

    pub(super) fn mnk(&self) -> [i64; 3] {
        [self.a.mn.count(), self.b.mn.count(), self.a.k.count()]
    }

    /// Whether tiles would take longer to set up than a thread for each result takes.
    pub(super) fn is_tiny(&self) -> bool {
        let [m, n, k] = self.mnk();
        m * n <= 4096 / k
    }

    pub(super) fn batches(&self) -> i64 {
        self.batch[0] * self.batch[1]
    }

    pub(super) fn products(&self) -> i64 {
        self.mnk().into_iter().chain(self.batch).fold(1, i64::saturating_mul)
    }

    /// Whether wgmma can multiply its type, given operands that TMA can address.
    pub(super) fn suits_wgmma(&self) -> bool {
        self.machine.has_wgmma_for(self.mnk()[2])
    }

    /// The same GEMM with M and N exchanged.
    pub(super) fn swapped(&self) -> Self {
        let ([by_m, by_n, by_batch], [a, b, out]) = (self.bias_strides, self.offsets);
        let transposed = Output { m: self.out.n, n: self.out.m, ..self.out };
        Self {
            a: self.b,
            b: self.a,
            out: transposed,
            bias_strides: [by_n, by_m, by_batch],
            offsets: [b, a, out],
            ..*self
        }
    }
}

impl fmt::Display for GemmProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([m, n, k], batch) = (self.mnk(), self.batches());
        let major = |operand: &Operand| match operand.image {
            Some(_) => "an image",
            None if operand.k.spacing() <= operand.mn.spacing() => "K-major",
            None => "MN-major",
        };
        write!(
            f,
            "gemm: {}, M {m}, N {n}, K {k}, batch {batch}, A {}, B {}",
            self.machine,
            major(&self.a),
            major(&self.b)
        )
    }
}
