//! Arithmetic that the configs share.

use std::ffi::c_void;

use tch::Kind;

use crate::sys::abi::index::{Axis, Divisor};
use crate::sys::abi::launch::Grid;

/// The SMs of an H100 SXM. Sums are split for this many on every card, so a smaller share of one gives the same bits.
pub const TUNED_SMS: i64 = 132;

/// The most terms that a thread adds in f32, one after the other, where a config can choose.
pub const LONGEST_THREAD_SUM: i64 = 4096;

pub fn ceil_div(a: i64, b: i64) -> i64 {
    (a + b - 1) / b
}

pub fn round_up(a: i64, b: i64) -> i64 {
    ceil_div(a, b) * b
}

pub fn next_power_of_two(value: i64) -> i64 {
    (value as u64).next_power_of_two() as i64
}

/// The smallest number from `value` on that leaves this remainder.
pub fn round_to(value: i64, remainder: i64, modulus: i64) -> i64 {
    value + (remainder - value).rem_euclid(modulus)
}

/// The size of the fewest, most even pieces of at most `most`.
pub fn even_piece(total: i64, most: i64) -> i64 {
    ceil_div(total, ceil_div(total, most.max(1)))
}

/// For values that a config has found to fit.
pub fn small<const N: usize>(values: [i64; N]) -> [i32; N] {
    values.map(|value| value as i32)
}

pub fn bytes_of(kind: Kind) -> i64 {
    kind.elt_size_in_bytes() as i64
}

pub fn type_name(kind: Kind) -> &'static str {
    match kind {
        Kind::Half => "f16",
        Kind::BFloat16 => "bf16",
        Kind::Double => "f64",
        _ => "f32",
    }
}

pub fn describe_window<const N: usize>(axes: [Axis; N]) -> String {
    let lists = [
        ("kernel", axes.map(|axis| axis.kernel)),
        ("stride", axes.map(|axis| axis.stride)),
        ("padding", axes.map(|axis| axis.padding)),
        ("dilation", axes.map(|axis| axis.dilation)),
    ];
    lists
        .map(|(name, values)| format!("{name} {}", values.map(|value| value.to_string()).join("x")))
        .join(", ")
}

/// How many threads share the `count` partial sums of each result, in `csrc/common/partial_sums.cuh`. Each takes about
/// four, until the card is full. A warp reads whole sectors, unless there is so little that only latency counts.
pub fn partial_sum_sharers(results: i64, count: i64) -> i32 {
    let most = if results < 8 || results.saturating_mul(count) <= 1 << 17 { 256 } else { 32 };
    let mut sharers = 1;
    while sharers < most && 4 * sharers < count && results * sharers < 1024 * TUNED_SMS {
        sharers *= 2;
    }
    sharers as i32
}

/// The most bytes, up to 16, that divide each of some addresses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Alignment(u8);

impl Alignment {
    pub const FULL: Self = Self(16);

    pub fn of(addresses: impl IntoIterator<Item = *mut c_void>) -> Self {
        Self(1 << addresses.into_iter().fold(16, |bits, address| bits | address.addr()).trailing_zeros())
    }

    /// The widest vector that starts at such an address, and that divides `count`.
    pub fn vector(self, kind: Kind, count: i64) -> i64 {
        (1 << (count.wrapping_mul(bytes_of(kind)) | i64::from(self.0)).trailing_zeros()) / bytes_of(kind)
    }

    /// Those of the widths of `with_vector` in `csrc/common/launch.cuh` that fit, widest first.
    pub fn vectors(self, kind: Kind, count: i64) -> impl Iterator<Item = i64> + Clone {
        let most = self.vector(kind, count).max(1);
        [8, 4, 1].into_iter().filter(move |&width| width <= most)
    }
}

impl Divisor {
    /// From 2^31 on it is meaningless, and a kernel divides plainly.
    pub fn new(divisor: i64) -> Self {
        let shift = (divisor as u64).next_power_of_two().ilog2();
        let factor = (((1u128 << shift) - divisor as u128) << 32) / divisor as u128 + 1;
        Self { divisor: divisor as u32, factor: factor as u32, shift }
    }
}

impl Grid {
    pub fn new(blocks: i64, threads: [i64; 2], shared_bytes: i64) -> Self {
        Self { blocks, threads: threads.map(|count| count as u32), shared_bytes: shared_bytes as u32 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_divisor_divides_exactly_below_2_31() {
        for divisor in (1..300).chain([65_535, 65_537, 1 << 30, (1 << 31) - 1]) {
            let Divisor { factor, shift, .. } = Divisor::new(divisor);
            let last = ((1 << 31) - 1) / divisor * divisor;
            for index in [0, 1, divisor - 1, divisor, last - 1, last, (1 << 31) - 1] {
                assert_eq!((((index * i64::from(factor)) >> 32) + index) >> shift, index / divisor);
            }
        }
    }
}
