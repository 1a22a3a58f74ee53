use rstest::rstest;
use tch::nn::{Module, VarStore};
use tch::{Device, Kind, Tensor};
use tch_ops::nn::{self, SpatialIrnnConfig};

use super::shapes;
use crate::reference;
use crate::support::{assert_close, assert_error, expand, on_each_device, random, values};

#[expand(on_each_device)]
#[rstest]
fn it_has_spanets_variables_and_trains_them(
    device: Device,
    #[values(Kind::Float, Kind::BFloat16)] kind: Kind,
) {
    let store = VarStore::new(device);
    assert_error(
        nn::f_spatial_irnn(store.root(), 0, Default::default()),
        &["nn::spatial_irnn", "`channels`"],
    );
    let layer = nn::spatial_irnn(store.root(), 3, SpatialIrnnConfig { alpha: 0.5 });
    let (variables, sizes) = (store.variables(), shapes(&store));
    assert_eq!(
        (sizes.len(), &sizes["up_weight.weight"][..], &sizes["left_weight.bias"][..]),
        (8, &[3, 1, 1, 1][..], &[3][..])
    );
    let [weight, bias] = ["weight", "bias"].map(|name| {
        let each =
            ["up", "right", "down", "left"].map(|way| variables[&format!("{way}_weight.{name}")].view(3));
        Tensor::stack(&each, 0)
    });
    assert!(
        values(&weight) == [0.5; 12] && values(&bias).iter().all(|bias| bias.abs() <= 1.0 && *bias != 0.0)
    );

    let x = random(&[2, 3, 5, 6], 0, kind, device);
    let y = layer.forward(&x);
    assert_eq!(y.kind(), kind);
    assert_close("output", &y, &reference::irnn(&x.to_kind(Kind::Float), &weight, &bias));
    y.sum(None).backward();
    assert!(variables.values().all(|variable| variable.grad().kind() == Kind::Float));
}
