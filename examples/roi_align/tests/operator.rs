//! The rules for every operator, on the GPU if there is one. `tests/python/test_roi_align.py` compares with torchvision.

use roi_align::{Pooling, roi_align};
use rstest::rstest;
use tch::{Device, Kind, Tensor};
use tch_ops::autograd::{Retain, grad};
use tch_ops::testing::{Check, OperatorTest};

/// Inside, over an edge, tiny, and out of order.
fn inputs() -> [Tensor; 2] {
    let x = (Tensor::arange(2 * 2 * 5 * 6, (Kind::Double, Device::Cpu)) * 1.7).sin().view([2, 2, 5, 6]);
    let boxes = [[1f32, 1.25, 0.5, 9.5, 7.75], [0., -4.25, 3.25, 14.5, 12.25], [1., 3.25, 3.5, 3.75, 4.25]];
    [x.set_requires_grad(true), Tensor::from_slice2(&boxes)]
}

/// The paper's definition, sample by sample, with libtorch's bilinear interpolation.
fn reference(x: &Tensor, boxes: &Tensor, pooling: Pooling) -> Tensor {
    let pool = |corners: Vec<f64>| {
        let axis = |axis: usize| {
            let (pixels, bins) = (x.size()[2 + axis] as f64, pooling.size[axis]);
            let start = corners[2 - axis] * pooling.scale - f64::from(pooling.aligned) / 2.0;
            let length =
                ((corners[4 - axis] - corners[2 - axis]) * pooling.scale).max(f64::from(!pooling.aligned));
            let samples =
                if pooling.samples > 0 { pooling.samples } else { (length / bins as f64).ceil() as i64 };
            let at = (Tensor::arange(bins * samples, tch::kind::DOUBLE_CPU) + 0.5) * length
                / (bins * samples)
                + start;
            (&at / (pixels - 1.0) * 2 - 1, at.ge(-1) * at.le(pixels))
        };
        let ((ys, is_y_near), (xs, is_x_near)) = (axis(0), axis(1));
        let grid = Tensor::stack(&Tensor::meshgrid_indexing(&[xs, ys], "xy"), -1).unsqueeze(0);
        let samples = x.narrow(0, corners[0] as i64, 1).grid_sampler(&grid, 0, 1, true);
        (samples * is_y_near.unsqueeze(1) * is_x_near).adaptive_avg_pool2d(pooling.size)
    };
    Tensor::cat(&Vec::<Vec<f64>>::try_from(boxes).unwrap().into_iter().map(pool).collect::<Vec<_>>(), 0)
}

const POOLING: Pooling = Pooling { size: [2, 3], scale: 0.5, samples: 2, aligned: true };

#[rstest]
fn it_keeps_the_rules(
    #[values(POOLING, Pooling { samples: -1, aligned: false, ..POOLING })] pooling: Pooling,
    #[values(
        Check::Types,
        Check::Layouts,
        Check::Gradients,
        Check::EmptyBatch,
        Check::Meta,
        Check::Tracing,
        Check::Streams,
        Check::Graphs
    )]
    check: Check,
) {
    let test = OperatorTest::new(
        |t| Ok(vec![roi_align(&t[0], &t[1], pooling)?]),
        inputs(),
        |t| Ok(vec![reference(&t[0], &t[1], pooling)]),
    );
    test.batched(&[0, 1]).fixed_type(&[1]).run(check, Device::cuda_if_available()).unwrap();
}

#[test]
fn a_second_derivative_is_an_error() {
    let [x, boxes] = inputs();
    let y = roi_align(&x, &boxes, POOLING).unwrap();
    let dx = grad(&[&y], &[y.ones_like()], &[&x], Retain::HigherOrder).unwrap().remove(0).unwrap();
    let error = grad(&[&dx], &[dx.ones_like()], &[&x], Retain::Nothing).unwrap_err();
    assert!(error.to_string().contains("no second derivative"), "{error}");
}

#[rstest]
fn a_box_of_no_image_gives_zeros(#[values(-1.0, 2.0, f32::NAN)] image: f32) {
    let [x, boxes] = [inputs()[0].detach(), Tensor::from_slice2(&[[image, 0., 0., 4., 4.]])];
    let [x, boxes] = [x, boxes].map(|tensor| tensor.to(Device::cuda_if_available()));
    assert_eq!(roi_align(&x, &boxes, POOLING).unwrap().count_nonzero(None).int64_value(&[]), 0);
}

#[test]
fn bad_arguments_are_named() {
    let [x, boxes] = inputs();
    let message = |x: &Tensor, boxes: &Tensor, pooling| roi_align(x, boxes, pooling).unwrap_err().to_string();
    assert!(message(&x.get(0), &boxes, POOLING).contains("argument `x`"));
    assert!(message(&x, &boxes.narrow(1, 0, 4), POOLING).contains("argument `boxes`"));
    assert!(message(&x, &boxes, Pooling { size: [0, 2], ..POOLING }).contains("argument `size`"));
}
