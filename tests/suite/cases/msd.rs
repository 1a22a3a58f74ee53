//! Cases of the MSD operators.

use super::{Case, Exact, case, data, parameter};
use crate::reference;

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
    Case { twice_differentiable: false, autocast: true, exact: Exact::IfSparse, reads_output: true, ..case }
}
