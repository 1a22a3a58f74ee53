//! Seeded random layers, which nothing was tuned for.

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use tch::Kind::{BFloat16 as BF16, Float as F32};

use crate::any_rank::{Filters, Layer};
use crate::cases::{Case, Layout, irnn, msd_block};
use crate::products::shift_conv2d;

fn pick<T: Copy>(random: &mut StdRng, values: &[T]) -> T {
    *values.choose(random).expect("there are values")
}

/// Of any rank, kernel up to 51, stride, dilation, multiplier, layout and type, and transposed or not.
pub fn depthwise_layer(random: &mut StdRng) -> Case {
    let rank = pick(random, &[1, 2, 2, 2, 3]);
    let kernels =
        [&[3, 5, 9, 15, 31, 51][..], &[1, 2, 3, 3, 4, 5, 7, 9, 13, 31, 51], &[1, 2, 3, 3, 5, 7]][rank - 1];
    let (side, is_square) = (pick(random, kernels), random.gen_bool(0.7));
    let kernel: Vec<i64> = (0..rank).map(|_| if is_square { side } else { pick(random, kernels) }).collect();
    let (stride, dilation) =
        pick(random, &[(1, 1), (1, 1), (1, 1), (2, 1), (2, 1), (3, 1), (1, 2), (1, 6), (2, 2)]);
    let (multiplier, is_transposed) = (pick(random, &[1, 1, 1, 2, 3]), random.gen_bool(0.2));
    let (kind, layout) = (pick(random, &[F32, BF16]), pick(random, &[Layout::Nchw, Layout::Nhwc]));

    let sides: Vec<i64> =
        (0..rank).map(|_| random.gen_range([100..=4000, 7..=112, 6..=40][rank - 1].clone())).collect();
    let channels = random.gen_range(2..=48) * pick(random, &[1, 8, 8]);
    // About as many values as a layer of a network has, whatever its other sizes.
    let batch =
        (pick(random, &[1 << 18, 1 << 23]) / (channels * sides.iter().product::<i64>())).clamp(1, 256);
    let shape = [&[batch, channels], &sides[..]].concat();
    Layer { shape, filters: Filters::Depthwise(multiplier), kernel, stride, dilation, is_transposed }
        .case(kind, layout)
}

fn round_up(size: i64) -> i64 {
    (size + 15) / 16 * 16
}

pub fn msd_network(random: &mut StdRng) -> Case {
    let [batch, channels] = [&[1, 2, 4][..], &[1, 1, 3, 5]].map(|values| pick(random, values));
    let [height, width] = [0; 2].map(|_| random.gen_range(90..=520));
    let [depth, features, reach] =
        [&[30, 50][..], &[1, 1, 2, 4], &[5, 10, 10, 16, 32]].map(|values| pick(random, values));
    let kind = pick(random, &[F32, BF16]);
    let rounded = msd_block([batch, channels, round_up(height), round_up(width)], depth, features, 10, kind);
    Case {
        rounded: Some(rounded.into()),
        ..msd_block([batch, channels, height, width], depth, features, reach, kind)
    }
}

pub fn irnn_layer(random: &mut StdRng) -> Case {
    let [batch, channels] = [&[1, 4, 16][..], &[16, 32, 64]].map(|values| pick(random, values));
    let ([height, width], kind) = ([0; 2].map(|_| random.gen_range(30..=400)), pick(random, &[F32, BF16]));
    let rounded = irnn([batch, channels, round_up(height), round_up(width)], kind);
    Case { rounded: Some(rounded.into()), ..irnn([batch, channels, height, width], kind) }
}

pub fn shift_layer(random: &mut StdRng) -> Case {
    let [batch, side, stride] =
        [&[32, 128][..], &[7, 14, 19, 28, 32, 38, 56], &[1, 1, 2]].map(|values| pick(random, values));
    let [channels, filters] = [0; 2].map(|_| 4 * random.gen_range(4..=96));
    let (kind, layout) = (pick(random, &[F32, BF16]), pick(random, &[Layout::Nchw, Layout::Nhwc]));
    let case = |[channels, side, filters]: [i64; 3]| {
        shift_conv2d([batch, channels, side, side], filters, stride, kind, layout)
    };
    let sizes = [channels, side, filters];
    Case { rounded: Some(case(sizes.map(round_up)).into()), ..case(sizes) }
}

pub fn sweep(count: usize, draw: fn(&mut StdRng) -> Case) -> Vec<Case> {
    let mut random = StdRng::seed_from_u64(0);
    (0..count).map(|_| draw(&mut random)).collect()
}
