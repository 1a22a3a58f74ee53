//! Seeded random shapes, types and layouts against the reference.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rstest::rstest;
use tch::{Device, Kind};

use crate::cases::{self, Case};
use crate::generic::{LAYOUTS, arranged};
use crate::support::{CPU, CUDA, KINDS, needs};

/// `TCH_OPS_CASES` sets how many cases each property tries.
fn check<S: Strategy>(device: Device, shapes: S, case: impl Fn(S::Value) -> Case) {
    let cases = std::env::var("TCH_OPS_CASES").map_or(48, |count| count.parse().unwrap());
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 30,
        ..Config::default()
    };
    let property = |(shape, kind, layout): (S::Value, Kind, usize)| {
        let (case, (name, layout)) = (case(shape), LAYOUTS[layout]);
        case.check(name, &arranged(&case.tensors(kind, device, 0), layout));
        Ok(())
    };
    TestRunner::new(config).run(&(shapes, select(&KINDS[..]), 0..LAYOUTS.len()), property).unwrap();
}

/// Sides that are multiples of the vector widths, and sides that are not.
fn side(most: i64) -> impl Strategy<Value = i64> {
    prop_oneof![1..=most, (1..=most / 8).prop_map(|n| n * 8)]
}

fn image_or_volume() -> impl Strategy<Value = Vec<i64>> {
    prop_oneof![3 => vec(side(72), 2), 1 => vec(side(16), 3)]
}

#[rstest]
fn msd_conv(#[values(CPU, CUDA)] device: Device) {
    needs!(device);
    let shapes = (1..3i64, 1..20i64, image_or_volume(), 1..10i64, 0..20i64, any::<[bool; 2]>());
    check(device, shapes, |(batch, channels, sides, outputs, dilation, [bias, relu])| {
        let dilation = 1 + dilation % sides.iter().min().unwrap();
        cases::msd_conv(&[&[batch, channels], &sides[..]].concat(), outputs, dilation, bias, relu)
    });
}

#[rstest]
fn msd_block(#[values(CPU, CUDA)] device: Device) {
    needs!(device);
    let shapes = (1..3i64, 1..12i64, image_or_volume(), vec((1..3i64, 0..17i64), 1..14));
    check(device, shapes, |(batch, channels, sides, layers)| {
        let smallest = sides.iter().min().unwrap();
        let (widths, dilations): (Vec<_>, Vec<_>) =
            layers.into_iter().map(|(width, d)| (width, 1 + d % smallest)).unzip();
        cases::msd_block(&[&[batch, channels], &sides[..]].concat(), &widths, &dilations)
    });
}
