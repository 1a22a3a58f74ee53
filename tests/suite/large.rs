//! Tensors of more than 2^31 elements, and the scratch memory of backward passes.

use rstest::rstest;
use tch::{Kind, Tensor};
use tch_ops::autograd::{Retain, grad};
use tch_ops::cuda::{memory_stats, reset_peak_memory};

use crate::cases::{self, Case, random_gradient, window};
use crate::generic::{LAYOUTS, arranged};
use crate::support::{CUDA, assert_close, leaf, own_gpu, tolerance};

/// The batch is copies of a small one, so each copy must give what that one gives alone.
#[rstest]
#[case::ncrelu(cases::ncrelu(&[1, 8, 64, 64]))]
#[case::irnn(cases::irnn(&[1, 8, 64, 64]))]
#[case::im2col(cases::im2col(&[1, 8, 64, 64], [2, 1], window([2, 1], [0, 0], [1, 1])))]
#[case::batch_norm(cases::batch_norm(&[2, 8, 64, 64], 1, "affine"))]
#[case::layer_norm(cases::layer_norm(&[1, 64, 32, 32], 1, "affine"))]
#[case::group_norm(cases::group_norm(&[1, 16, 64, 64], 4, "affine silu"))]
#[case::conv2d(cases::conv2d(&[1, 64, 32, 32], 64, [3, 3], cases::same([3, 3], [1, 1]), 1, ""))]
#[case::conv2d_groups(cases::conv2d(&[1, 16, 64, 64], 16, [3, 3], cases::same([3, 3], [1, 1]), 4, ""))]
#[case::shift_conv2d(cases::shift_conv2d(&[1, 64, 32, 32], 64, 1, [1, 1], None))]
#[case::shift_conv2d_stride(cases::shift_conv2d(&[1, 64, 32, 32], 8, 1, [1, 2], None))]
#[case::matmul(cases::matmul(&[1, 512, 64], &[64, 72]))]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn huge_batches_pass_2_31_elements(#[case] case: Case, #[values(0, 2)] layout: usize) {
    let _gpu = own_gpu();
    let small = arranged(&case.tensors(Kind::BFloat16, CUDA, 0), LAYOUTS[layout].1);
    let one = case.run(&small);
    let copies = (1 << 31) / small[0].numel().max(one.outputs[0].numel()) as i64 + 9;
    let repeat = |tensor: &Tensor| {
        LAYOUTS[layout].1(
            &tensor.unsqueeze(0).expand([&[copies], &tensor.size()[..]].concat(), false).flatten(0, 1),
        )
    };
    let inputs: Vec<_> = small
        .iter()
        .zip(&case.inputs)
        .map(|(t, input)| if input.batched { leaf(&repeat(&t.detach())) } else { leaf(t) })
        .collect();
    let y = (case.call)(&inputs).unwrap().remove(0);
    let incoming = repeat(&random_gradient(0, &one.outputs[0]));
    let gradients = grad(&[&y], &[incoming], &inputs, Retain::Nothing).unwrap();

    let assert_copies = |what: &str, got: &Tensor, expected: &Tensor| {
        let worst =
            (got.detach().unflatten(0, [copies, -1]) - expected.detach()).abs_().max().double_value(&[]);
        assert!(
            worst <= tolerance(got.kind()) * expected.abs().max().double_value(&[]),
            "{what} is off by {worst}"
        );
    };
    assert_copies("the output", &y, &one.outputs[0]);
    for ((got, expected), input) in gradients.iter().flatten().zip(&one.gradients).zip(&case.inputs) {
        if input.batched {
            assert_copies("a gradient", got, expected)
        } else {
            assert_close("a parameter's gradient", got, &(expected * copies))
        }
    }
}

/// `share` is the most scratch allowed, in inputs.
#[rstest]
#[case::ncrelu(cases::ncrelu(&[8, 16, 32, 32]), 0.0)]
#[case::im2col(cases::im2col(&[8, 16, 32, 32], [3, 3], Default::default()), 0.0)]
#[case::irnn(cases::irnn(&[8, 16, 32, 32]), 1.0)]
#[case::irnn_single_pixels(cases::irnn(&[4096, 16, 1, 1]), 1.0)]
#[case::irnn_single_rows(cases::irnn(&[64, 16, 1, 33]), 1.0)]
#[case::batch_norm(cases::batch_norm(&[8, 16, 64, 64], 1, "affine residual relu"), 1.0)]
#[case::batch_norm_small_maps(cases::batch_norm(&[32, 512, 7, 7], 1, "affine relu"), 1.0)]
#[case::depthwise_7(cases::depthwise_same(&[128, 384, 14, 14], [7, 7], [1, 1]), 0.1)]
#[case::depthwise_31(cases::depthwise_same(&[64, 384, 32, 32], [31, 31], [1, 1]), 0.1)]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn backward_scratch_peaks_within_its_share(#[case] case: Case, #[case] share: f64) {
    let _gpu = own_gpu();
    let inputs = case.tensors(Kind::BFloat16, CUDA, 0);
    let y = (case.call)(&inputs).unwrap().remove(0);
    let incoming = y.ones_like();
    reset_peak_memory(CUDA).unwrap();
    let _gradients = grad(&[&y], &[&incoming], &inputs, Retain::Graph).unwrap();
    let stats = memory_stats(CUDA).unwrap();
    let scratch = stats.peak_allocated - stats.allocated;
    assert!(scratch as f64 <= share * 2.0 * inputs[0].numel() as f64, "{scratch} bytes");
}
