//! Cases of the convolutions.

use tch_ops::Window;

use super::{Case, data, parameter};
use crate::reference;

/// Padded so that stride 1 keeps the size.
pub fn same(kernel: [i64; 2], stride: [i64; 2]) -> Window {
    Window { stride, padding: kernel.map(|side| side / 2), ..Default::default() }
}

pub fn depthwise(shape: &[i64], multiplier: i64, kernel: [i64; 2], window: Window, bias: bool) -> Case {
    let (channels, filters) = (shape[1], shape[1] * multiplier);
    let mut inputs = vec![
        data(shape),
        parameter(&[filters, 1, kernel[0], kernel[1]], ((kernel[0] * kernel[1]) as f64).powf(-0.5)),
    ];
    inputs.extend(bias.then(|| parameter(&[filters], 0.5)));
    let case = Case::new(
        "depthwise_conv2d",
        inputs,
        move |t| tch_ops::f_depthwise_conv2d(&t[0], &t[1], t.get(2), window),
        move |t, _| reference::conv2d(&t[0], &t[1], t.get(2), window, channels),
    );
    Case { autocast: true, ..case }
}

pub fn depthwise_same(shape: &[i64], kernel: [i64; 2], stride: [i64; 2]) -> Case {
    depthwise(shape, 1, kernel, same(kernel, stride), true)
}

/// A case with a batch of one, without that axis.
pub fn unbatched(mut case: Case) -> Case {
    case.inputs[0].shape.remove(0);
    let reference = case.reference;
    case.reference = Box::new(move |inputs, stored| {
        let mut inputs: Vec<_> = inputs.iter().map(tch::Tensor::shallow_clone).collect();
        inputs[0] = inputs[0].unsqueeze(0);
        vec![reference(&inputs, stored)[0].squeeze_dim(0)]
    });
    case
}
