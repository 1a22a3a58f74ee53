//! How an index of a GEMM walks through a tensor.

use crate::sys::abi::gemm as abi;

/// A step moves by `stride` elements, and in an image by `pixel` as (y, x) too.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Digit {
    pub size: i64,
    pub stride: i64,
    pub pixel: [i64; 2],
}

impl Digit {
    pub const ONE: Self = Self::new(1, 0);

    pub const fn new(size: i64, stride: i64) -> Self {
        Self { size, stride, pixel: [0; 2] }
    }

    pub(super) fn continues_in(&self, next: &Self) -> bool {
        self.pixel == [0; 2] && next.pixel == [0; 2] && self.size * self.stride == next.stride
    }
}

/// The fastest digit comes first.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Index(pub [Digit; 3]);

impl Index {
    pub const fn plain(size: i64, stride: i64) -> Self {
        Self([Digit::new(size, stride), Digit::ONE, Digit::ONE])
    }

    pub fn count(&self) -> i64 {
        self.0.iter().map(|digit| digit.size).product()
    }

    /// The same walks with fewer digits, if they have the same sizes. Those of size 1 come last.
    pub(super) fn merged_alike<const N: usize>(indices: [Self; N]) -> [Self; N] {
        let (mut merged, mut count) = ([Self([Digit::ONE; 3]); N], 0);
        for digit in (0..3).filter(|&digit| indices[0].0[digit].size > 1) {
            let joins =
                count > 0 && (0..N).all(|i| merged[i].0[count - 1].continues_in(&indices[i].0[digit]));
            for (merged, index) in merged.iter_mut().zip(&indices) {
                if joins {
                    merged.0[count - 1].size *= index.0[digit].size;
                } else {
                    merged.0[count] = index.0[digit];
                }
            }
            count += usize::from(!joins);
        }
        merged
    }

    pub(super) fn merged(self) -> Self {
        Self::merged_alike([self])[0]
    }

    /// Its one digit, if merging leaves no more.
    pub(super) fn single(self) -> Option<Digit> {
        let [first, second, _] = self.merged().0;
        (second.size == 1).then_some(first)
    }

    /// The same digits, which other indices share, with every step `stride` after the last.
    pub(super) fn dense(self, mut stride: i64) -> Self {
        Self(self.0.map(|Digit { size, .. }| {
            let own = Digit::new(size, stride);
            stride *= size;
            own
        }))
    }

    /// The same digits, dense within each `run` of steps, and with the runs `pitch` apart.
    pub(super) fn in_runs(self, run: i64, pitch: i64) -> Self {
        Self(self.dense(1).0.map(|digit| match digit.stride / run {
            0 => digit,
            runs => Digit::new(digit.size, runs * pitch),
        }))
    }

    /// With strides that include the steps through an image of these strides.
    pub(super) fn through(self, image: [i64; 2]) -> Self {
        Self(self.0.map(|digit| Digit {
            stride: digit.stride + digit.pixel[0] * image[0] + digit.pixel[1] * image[1],
            ..digit
        }))
    }

    /// How far apart neighbours lie. Where there are none, or they are one element, as far as can be.
    pub(super) fn spacing(self) -> i64 {
        Some(self.merged().0[0].stride.abs()).filter(|&stride| stride > 0).unwrap_or(i64::MAX)
    }

    pub(super) fn in_bytes(self, element_bytes: i64) -> abi::Index {
        let digits = self.0.map(|Digit { size, stride, pixel: [y, x] }| abi::Digit {
            size,
            stride: stride * element_bytes,
            divisor: abi::Divisor::new(size),
            y: y as i32,
            x: x as i32,
        });
        abi::Index { digits, count: self.count() }
    }
}
