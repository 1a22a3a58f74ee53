//! Cases of ncrelu, im2col, col2im, IRNN and batch norm.

use tch::Tensor;
use tch_ops::{BatchNormOptions, Window};

use super::case::Input;
use super::{Case, Exact, data, parameter};
use crate::reference;

pub fn window(stride: [i64; 2], padding: [i64; 2], dilation: [i64; 2]) -> Window {
    Window { stride, padding, dilation }
}

pub fn ncrelu(shape: &[i64]) -> Case {
    Case::new("ncrelu", vec![data(shape)], |t| tch_ops::f_ncrelu(&t[0]), |t, _| reference::ncrelu(&t[0]))
}

pub fn im2col(shape: &[i64], kernel: [i64; 2], window: Window) -> Case {
    let call = move |t: &[Tensor]| tch_ops::f_im2col(&t[0], kernel, window);
    Case::new("im2col", vec![data(shape)], call, move |t, _| reference::im2col(&t[0], kernel, window))
}

pub fn col2im(shape: &[i64], size: Option<[i64; 2]>, window: Window) -> Case {
    let call = move |t: &[Tensor]| tch_ops::f_col2im(&t[0], size, window);
    Case::new("col2im", vec![data(shape)], call, move |t, _| reference::col2im(&t[0], size, window))
}

/// About half of the weights are negative.
pub fn irnn(shape: &[i64]) -> Case {
    let inputs = vec![data(shape), parameter(&[4, shape[1]], 0.25), parameter(&[4, shape[1]], 0.5)];
    let case = Case::new(
        "irnn",
        inputs,
        |t| tch_ops::f_irnn(&t[0], &t[1], &t[2]),
        |t, _| reference::irnn(&t[0], &t[1], &t[2]),
    );
    Case { twice_differentiable: false, exact: Exact::InF32AndF64, ..case }
}

/// `features` holds any of `eval`, `affine`, `residual` and `relu`, or `six` for the operators with a ReLU6 instead of the last two.
/// The inputs are x, then the mean and the variance, the weight and the bias, and the residual, where present.
pub fn batch_norm(shape: &[i64], channel_dim: i64, features: &str) -> Case {
    let [eval, affine, six] = ["eval", "affine", "six"].map(|word| features.contains(word));
    let [residual, relu] = ["residual", "relu"].map(|word| !six && features.contains(word));
    let channels = [shape[channel_dim.rem_euclid(shape.len() as i64) as usize]];
    let mut inputs = vec![Input { mean: 0.5, ..data(shape) }];
    inputs.extend(
        eval.then(|| [parameter(&channels, 0.5), Input { mean: 2.0, ..parameter(&channels, 0.2) }])
            .into_iter()
            .flatten(),
    );
    // Large enough to pass 6.
    let (first_affine, scale) = (inputs.len(), if six { 6.0 } else { 1.0 });
    inputs.extend(
        affine
            .then(|| [parameter(&channels, scale), parameter(&channels, scale / 2.0)])
            .into_iter()
            .flatten(),
    );
    inputs.extend(residual.then(|| data(shape)));

    let options = BatchNormOptions { eps: 0.01, channel_dim, residual: None, relu };
    let call = move |t: &[Tensor]| {
        let [weight, bias] = [0, 1].map(|i| affine.then(|| &t[first_affine + i]));
        let options = BatchNormOptions { residual: t.last().filter(|_| residual), ..options };
        let three = |outputs| <[_; 3]>::from(outputs).into();
        match (eval, six) {
            (true, false) => {
                Ok(vec![tch_ops::f_batch_norm_eval(&t[0], weight, bias, &t[1], &t[2], options)?])
            }
            (true, true) => Ok(vec![tch_ops::f_batch_norm_eval_relu6(
                &t[0],
                weight,
                bias,
                &t[1],
                &t[2],
                options.eps,
                channel_dim,
            )?]),
            (false, false) => tch_ops::f_batch_norm(&t[0], weight, bias, options).map(three),
            (false, true) => {
                tch_ops::f_batch_norm_relu6(&t[0], weight, bias, options.eps, channel_dim).map(three)
            }
        }
    };
    let reference = move |t: &[Tensor], _: Option<&Tensor>| {
        let [weight, bias] = [0, 1].map(|i| affine.then(|| &t[first_affine + i]));
        let options = BatchNormOptions { residual: t.last().filter(|_| residual), ..options };
        let mut outputs = if eval {
            vec![reference::batch_norm_eval(&t[0], weight, bias, &t[1], &t[2], options)]
        } else {
            reference::batch_norm(&t[0], weight, bias, options).into()
        };
        if six {
            outputs[0] = outputs[0].relu6();
        }
        outputs
    };
    Case {
        operator: [["batch_norm", "batch_norm_relu6"], ["batch_norm_eval", "batch_norm_eval_relu6"]]
            [usize::from(eval)][usize::from(six)],
        inputs,
        call: Box::new(call),
        reference: Box::new(reference),
        twice_differentiable: false,
        autocast: false,
        has_free_batch: true,
        exact: Exact::Never,
        reads_output: false,
    }
}
