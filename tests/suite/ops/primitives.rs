use rstest::rstest;
use tch::{Device, Kind, Tensor};
use tch_ops::autograd::{Retain, grad};
use tch_ops::{amax, f_add, f_amax, f_permute, f_reshape, f_slice, f_sum, mul, pow, sum};

use crate::support::{
    CPU, CUDA, assert_close, assert_error, expand, leaf, on_each_device, own_gpu, random, values,
};

#[expand(on_each_device)]
#[rstest]
fn bad_arguments_are_named(device: Device) {
    let x = random(&[2, 3], 0, Kind::Float, device);
    assert_error(f_add(&x, &x.tr()), &["tch_ops::add", "`b`", "broadcasts with [2, 3]", "got [3, 2]"]);
    for dims in [&[2][..], &[-3], &[1, -1], &[0, 0], &[i64::MIN]] {
        assert_error(f_sum(&x, dims, false), &["tch_ops::sum", "`dims`", &format!("got {dims:?}")]);
        assert_error(f_permute(&x, dims), &["`order`", "each of the 2 axes once"]);
    }
    let empty = x.narrow(1, 0, 0);
    assert_error(f_amax(&empty, &[1], false), &["tch_ops::amax", "the empty axis 1"]);
    assert_eq!(
        (values(&sum(&empty, &[1], false)), amax(&empty, &[0], false).size()),
        (vec![0.0; 2], vec![0])
    );
    for shape in [&[4][..], &[-1, -1], &[-2, 3], &[0, -1], &[4, -1]] {
        assert_error(
            f_reshape(&x, shape),
            &["tch_ops::reshape", "`shape`", "6 elements", &format!("got {shape:?}")],
        );
    }
    assert_error(f_slice(&x, &[0], &[1]), &["`starts`", "2 axes"]);
    assert_error(f_slice(&x, &[0, 2], &[1, 1]), &["`stops`", "got [1, 1]"]);
    assert_error(f_slice(&x, &[0, i64::MIN], &[1, i64::MAX]), &["tch_ops::slice", "overflows"]);
    assert_eq!(values(&f_slice(&x, &[0, i64::MAX - 1], &[1, i64::MAX]).unwrap()), [0.0]);
}

#[expand(on_each_device)]
#[rstest]
fn many_ties_share_a_gradient_that_is_not_zero(device: Device) {
    let x = leaf(&Tensor::ones([70_000], (Kind::Half, device)));
    amax(&x, &[], false).backward();
    assert!(x.grad().equal(&x.full_like(1.0 / 70_000.0)) && x.grad().double_value(&[0]) > 0.0);
}

#[expand(on_each_device)]
#[rstest]
fn pow_has_pytorchs_gradients_at_base_zero(device: Device) {
    let run = |power: fn(&Tensor, &Tensor) -> Tensor| {
        let exponents = leaf(&Tensor::from_slice(&[0f32, 1., 2., 3., 0.5, -1.]).to(device));
        let base = leaf(&exponents.zeros_like());
        let y = power(&base, &exponents);
        y.sum(None).backward();
        [y, base.grad(), exponents.grad()].map(|tensor| values(&tensor))
    };
    assert_eq!(run(pow), run(|a, b| a.pow(b)));
}

#[expand(on_each_device)]
#[rstest]
fn a_cpu_scalar_of_any_type_stands_beside_a_tensor(device: Device) {
    // Neither the scalar nor its gradient fits f16.
    let (x, scalar) =
        (leaf(&Tensor::full([300, 400], 0.75, (Kind::Half, device))), leaf(&Tensor::from(80_000.0)));
    let y = mul(&scalar, &x);
    assert_eq!((y.kind(), y.device(), y.double_value(&[0, 0])), (Kind::Half, device, 60_000.0));
    let gradient = grad(&[&y], &[y.ones_like()], &[&scalar], Retain::Nothing).unwrap().remove(0).unwrap();
    assert_eq!((gradient.kind(), gradient.device(), values(&gradient)), (Kind::Double, CPU, vec![90_000.0]));
}

#[expand(on_each_device)]
#[rstest]
fn reshape_is_a_view_and_permute_is_not(device: Device) {
    let x = random(&[2, 3], 0, Kind::Float, device);
    assert_eq!(f_reshape(&x, &[-1]).unwrap().data_ptr(), x.data_ptr());
    assert_ne!(f_permute(&x, &[0, 1]).unwrap().data_ptr(), x.data_ptr());
    assert!(f_permute(&x, &[1, 0]).unwrap().is_contiguous());
}

#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn huge_sum_of_2_31_and_5_elements() {
    let _gpu = own_gpu();
    let count = (1 << 31) + 5;
    let x = Tensor::zeros([count], (Kind::Float, CUDA));
    for (index, value) in [(0, 1), (1 << 30, 10), (count - 5, 100), (count - 1, 1000)] {
        let _ = x.narrow(0, index, 1).fill_(value);
    }
    assert_eq!([values(&sum(&x, &[], false)), values(&amax(&x, &[], false))], [[1111.0], [1000.0]]);
    assert_eq!(values(&tch_ops::slice(&mul(&x, &x), &[-1], &[count + 1]).narrow(0, -3, 3)), [0.0, 1e6, 0.0]);
    assert_close("ones", &sum(&x.ones_like(), &[], false), &Tensor::from(count as f64));
    let matrix = x.narrow(0, 5, 1 << 31).view([1 << 15, 1 << 16]);
    assert!(tch_ops::permute(&matrix, &[1, 0]).equal(&matrix.tr()));
}
