//! The table of operators and cases. Every row runs through every test of `generic.rs`.

mod case;

pub use case::{Case, Results, data, parameter, random_gradient};
use rstest_reuse::template;

use crate::reference;

/// One small case or more per operator: these also go through the slow tests, such as gradcheck.
#[template]
#[rstest]
#[case::msd_conv(cases::msd_conv(&[2, 3, 5, 8], 2, 2, true, true))]
#[case::msd_conv_plain(cases::msd_conv(&[2, 2, 4, 5], 1, 3, false, false))]
#[case::msd_conv_3d(cases::msd_conv(&[2, 2, 3, 4, 4], 2, 2, true, true))]
#[case::msd_block(cases::msd_block(&[2, 2, 4, 4], &[1, 2, 1], &[1, 3, 2]))]
#[case::msd_block_3d(cases::msd_block(&[2, 1, 3, 2, 3], &[2, 1], &[1, 2]))]
fn small_cases(#[case] case: Case) {}

/// Shapes that reach each kernel and each of its edges.
#[template]
#[rstest]
#[case::msd_conv_dilation_of_the_size(cases::msd_conv(&[1, 2, 7, 7], 1, 7, true, true))]
#[case::msd_conv_one_row(cases::msd_conv(&[2, 3, 1, 129], 2, 1, true, true))]
#[case::msd_conv_one_column(cases::msd_conv(&[2, 3, 129, 1], 2, 1, true, true))]
#[case::msd_conv_many_channels(cases::msd_conv(&[1, 37, 35, 44], 11, 5, true, true))]
#[case::msd_conv_wide(cases::msd_conv(&[1, 2, 9, 2100], 1, 7, true, false))]
#[case::msd_conv_wide_odd(cases::msd_conv(&[1, 2, 5, 1134], 1, 3, false, false))]
#[case::msd_conv_wide_dilation(cases::msd_conv(&[1, 1, 258, 1028], 1, 257, true, false))]
#[case::msd_conv_large(cases::msd_conv(&[2, 3, 520, 528], 1, 9, true, false))]
#[case::msd_conv_large_3d(cases::msd_conv(&[1, 1, 66, 92, 92], 1, 4, true, false))]
#[case::msd_conv_many_samples(cases::msd_conv(&[70_000, 1, 2, 2], 1, 2, true, false))]
#[case::msd_block_deep(cases::msd_block(&[2, 1, 40, 68], &[1; 26], &[1, 2, 3, 4, 5, 6, 7, 8, 9, 10]))]
#[case::msd_block_deep_odd(cases::msd_block(&[1, 3, 67, 35], &[1; 19], &[16, 1, 4, 7]))]
#[case::msd_block_widths(cases::msd_block(&[1, 11, 18, 36], &[2, 3, 1, 12, 2, 2, 4], &[3, 1, 2]))]
#[case::msd_block_large_dilations(cases::msd_block(&[1, 10, 33, 40], &[1; 11], &[33, 1, 17, 2, 3, 4, 5, 6, 7, 8, 9]))]
#[case::msd_block_one_row(cases::msd_block(&[2, 1, 1, 300], &[1; 16], &[1]))]
#[case::msd_block_very_deep(cases::msd_block(&[1, 1, 4, 4], &[1; 130], &[1, 2, 4]))]
#[case::msd_block_deep_3d(cases::msd_block(&[2, 1, 7, 11, 36], &[1; 18], &[1, 2, 3, 7]))]
#[case::msd_block_widths_3d(cases::msd_block(&[1, 2, 5, 34, 9], &[2, 3, 2], &[5, 1, 3]))]
fn shape_cases(#[case] case: Case) {}

fn msd_weight(outputs: i64, channels: i64, rank: usize) -> case::Input {
    let shape = &[outputs, channels, 3, 3, 3][..rank];
    parameter(shape, (shape[1..].iter().product::<i64>() as f64).powf(-0.5))
}

pub fn msd_conv(shape: &[i64], outputs: i64, dilation: i64, bias: bool, relu: bool) -> Case {
    let mut inputs = vec![data(shape), msd_weight(outputs, shape[1], shape.len())];
    inputs.extend(bias.then(|| parameter(&[outputs], 0.1)));
    let case = Case::new(
        "msd_conv",
        inputs,
        move |t| tch_ops::f_msd_conv(&t[0], &t[1], t.get(2), dilation, relu),
        move |t, _| reference::msd_conv(&t[0], &t[1], t.get(2), dilation, relu),
    );
    Case { twice_differentiable: false, autocast: true, ..case }
}

/// The inputs are x, the bias and the weights. The layers cycle through the dilations.
pub fn msd_block(shape: &[i64], widths: &[i64], dilations: &[i64]) -> Case {
    let mut inputs = vec![data(shape), parameter(&[widths.iter().sum()], 0.1)];
    for (layer, &width) in widths.iter().enumerate() {
        inputs.push(msd_weight(width, shape[1] + widths[..layer].iter().sum::<i64>(), shape.len()));
    }
    let dilations: Vec<_> = dilations.iter().copied().cycle().take(widths.len()).collect();
    let same = dilations.clone();
    let case = Case::new(
        "msd_block",
        inputs,
        move |t| tch_ops::f_msd_block(&t[0], &t[2..], &t[1], &dilations),
        move |t, stored| reference::msd_block(&t[0], &t[2..], &t[1], &same, stored),
    );
    Case { twice_differentiable: false, autocast: true, ..case }
}
