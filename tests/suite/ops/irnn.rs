use rstest::rstest;
use tch::{Device, Kind, Tensor};
use tch_ops::{f_irnn, irnn_directions};

use crate::cases::{self, random_gradient};
use crate::support::{KINDS, assert_error, expand, leaf, on_each_device, values};

#[expand(on_each_device)]
#[rstest]
fn a_row_and_a_column_give_the_worked_example(device: Device) {
    let line = Tensor::from_slice(&[-1f32, 2., -3., 1.]).to(device);
    let [weight, bias] = [0.5, 0.25].map(|value| Tensor::full([4, 1], value, (Kind::Float, device)));
    let [alone, forth, back] = [[0., 2., 0., 1.], [0., 2.25, 0., 1.25], [0.375, 2.25, 0., 1.]];
    let scans =
        |shape: [i64; 4]| irnn_directions(&line.view(shape), &weight, &bias).map(|scan| values(&scan));
    assert_eq!(scans([1, 1, 1, 4]), [alone, forth, alone, back]);
    assert_eq!(scans([1, 1, 4, 1]), [back, alone, forth, alone]);
    assert_error(f_irnn(&line.view([1, 2, 2]), &weight, &bias), &["tch_ops::irnn", "`x`", "got [1, 2, 2]"]);
    assert_error(f_irnn(&line.view([1, 2, 1, 2]), &weight, &bias), &["`weight`", "[4, 2]", "got [4, 1]"]);
}

#[expand(on_each_device)]
#[rstest]
fn a_loss_may_use_one_direction(device: Device, #[values(0, 1, 2, 3)] direction: i64) {
    let case = cases::irnn(&[2, 3, 35, 40]);
    let results = case.check_with("one direction", &case.tensors(Kind::Float, device, 0), |index, output| {
        let gradient = output.zeros_like();
        gradient.narrow(1, 3 * direction, 3).copy_(&random_gradient(index, output).narrow(1, 0, 3));
        gradient
    });
    let used = results.gradients[1].abs().sum_dim_intlist(1, false, None).nonzero();
    assert_eq!(values(&used), [direction as f64]);
}

/// With these weights a state is carried through every tile of a line.
#[expand(on_each_device)]
#[rstest]
fn weights_near_one_carry_far(device: Device, #[values(0.99, -0.99)] weight: f64) {
    let mut case = cases::irnn(&[1, 2, 150, 200]);
    (case.inputs[1].mean, case.inputs[1].deviation, case.inputs[2].mean) = (weight, 0.002, 1.0);
    case.check("long memory", &case.tensors(Kind::Float, device, 0));
}

#[expand(on_each_device)]
#[rstest]
fn an_infinity_is_not_multiplied_by_a_masked_step(device: Device) {
    let inf = f64::INFINITY;
    for kind in KINDS {
        for (shape, expected) in [([1, 1, 1, 3], [0., 5., 0., inf]), ([1, 1, 3, 1], [inf, 0., 5., 0.])] {
            let x = Tensor::from_slice(&[1., 2., inf]).view(shape).to_kind(kind).to(device);
            let weight = leaf(&Tensor::ones([4, 1], (kind, device)));
            f_irnn(&x, &weight, &weight.zeros_like()).unwrap().sum(None).backward();
            assert_eq!(values(&weight.grad()), expected, "{kind:?}");
        }
    }
}
