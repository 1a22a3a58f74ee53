use rstest::rstest;
use tch::{Device, Kind, Tensor};
use tch_ops::{f_ncrelu, ncrelu};

use crate::support::{assert_error, expand, leaf, on_each_device, values};

#[expand(on_each_device)]
#[rstest]
fn the_second_half_keeps_its_sign_and_zero_belongs_to_the_first(device: Device) {
    let x = leaf(&Tensor::from_slice(&[2f32, -3., 0.]).view([1, 3]).to(device));
    let y = ncrelu(&x);
    assert_eq!(values(&y), [2., 0., 0., 0., -3., 0.]);
    (y * Tensor::arange_start(1, 7, (Kind::Float, device))).sum(None).backward();
    assert_eq!(values(&x.grad()), [1., 5., 3.]);
    assert_error(f_ncrelu(&x.get(0)), &["tch_ops::ncrelu", "`x`", "[N, C, …]", "got [3]"]);
}
