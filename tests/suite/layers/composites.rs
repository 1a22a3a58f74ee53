use rstest::rstest;
use tch::nn::{self as theirs, Init, Module, ModuleT, OptimizerConfig, Path, VarStore};
use tch::{Device, Kind, Tensor};
use tch_ops::nn::{self, BatchNormConfig, ConvConfig, NormConfig};
use tch_ops::{Activation, ConvOptions, ConvTransposeOptions};

use super::{Build, shapes};
use crate::support::{CPU, assert_close, assert_error, assert_within, expand, on_each_device, random};

fn strided() -> ConvOptions {
    ConvOptions::default().stride([2]).padding([1]).groups(2)
}

fn their_strided() -> theirs::ConvConfig {
    theirs::ConvConfig { stride: 2, padding: 1, groups: 2, ..Default::default() }
}

fn upsampling() -> ConvConfig<ConvTransposeOptions> {
    ConvConfig::new(ConvTransposeOptions::default().stride([2]).output_padding([1]).groups(2))
}

fn their_upsampling() -> theirs::ConvTransposeConfig {
    theirs::ConvTransposeConfig { stride: 2, output_padding: 1, groups: 2, ..Default::default() }
}

#[expand(on_each_device)]
#[rstest]
#[case::conv1d(
    |path: Path| Box::new(nn::conv(path, 4, 6, &[3], ConvConfig::new(strided()))) as _,
    |path: Path| Box::new(theirs::conv1d(path, 4, 6, 3, their_strided())) as _,
    &[2, 4, 9]
)]
#[case::conv3d(
    |path: Path| Box::new(nn::conv(path, 4, 6, &[3; 3], ConvConfig::new(strided()))) as _,
    |path: Path| Box::new(theirs::conv3d(path, 4, 6, 3, their_strided())) as _,
    &[2, 4, 5, 6, 7]
)]
#[case::conv_transpose2d(
    |path: Path| Box::new(nn::conv_transpose(path, 4, 6, &[3; 2], upsampling())) as _,
    |path: Path| Box::new(theirs::conv_transpose2d(path, 4, 6, 3, their_upsampling())) as _,
    &[2, 4, 5, 6]
)]
#[case::layer_norm(
    |path: Path| Box::new(nn::layer_norm(path, 9, -1, Default::default())) as _,
    |path: Path| Box::new(theirs::layer_norm(path, vec![9], Default::default())) as _,
    &[2, 4, 9]
)]
#[case::group_norm(
    |path: Path| Box::new(nn::group_norm(path, 2, 4, Activation::None, Default::default())) as _,
    |path: Path| Box::new(theirs::group_norm(path, 2, 4, Default::default())) as _,
    &[2, 4, 5, 6]
)]
fn a_layer_takes_the_checkpoint_of_tchs(
    device: Device,
    #[case] ours: Build,
    #[case] peer: Build,
    #[case] shape: &[i64],
) {
    let (mut store, their_store) = (VarStore::new(device), VarStore::new(CPU));
    let (layer, peer) = (ours(store.root()), peer(their_store.root()));
    assert_eq!(shapes(&store), shapes(&their_store));
    for (seed, variable) in (1..).zip(their_store.trainable_variables()) {
        variable.detach().copy_(&random(&variable.size(), seed, Kind::Float, CPU));
    }
    let file = tempfile::NamedTempFile::with_suffix(".safetensors").unwrap();
    their_store.save(&file).unwrap();
    store.load(&file).unwrap();
    let x = random(shape, 0, Kind::Float, CPU);
    assert_close("output", &layer.forward_t(&x.to(device), true), &peer.forward_t(&x, true));
}

/// Exact in f32, to which cuDNN rounds it even for f64.
const MOMENTUM: f64 = 0.125;

type Network = Box<dyn Fn(&Tensor, bool) -> Tensor>;

fn fused_network(root: Path) -> Network {
    let unit = |name: &str, channels, options: ConvOptions, bias| {
        let (paths, conv) =
            ([&root / name / "conv", &root / name / "bn"], ConvConfig::new(options.padding([1])));
        let norm = nn::BatchNormConfig { momentum: MOMENTUM, ..Default::default() };
        nn::conv_batch_norm(paths, channels, 8, &[3, 3], conv.bias(bias), norm)
    };
    let stem = unit("stem", 3, ConvOptions::default().activation(Activation::Hardswish), true);
    let block = unit("block", 8, ConvOptions::default().groups(8).activation(Activation::Silu), false);
    let norm = nn::group_norm(&root / "norm", 2, 8, Activation::Gelu, Default::default());
    let head = nn::conv(
        &root / "head",
        8,
        3,
        &[1, 1],
        ConvConfig::new(ConvOptions::default().activation(Activation::Relu6)),
    );
    Box::new(move |x, train| {
        let y = stem.forward_t(x, train);
        head.forward_residual(&norm.forward(&block.forward_residual_t(&y, &y, train)), x)
    })
}

fn their_network(root: Path) -> Network {
    let unit = |name: &str, channels, groups, bias| {
        let config = theirs::ConvConfig { padding: 1, groups, bias, ..Default::default() };
        theirs::seq_t().add(theirs::conv2d(&root / name / "conv", channels, 8, 3, config)).add(
            theirs::batch_norm2d(
                &root / name / "bn",
                8,
                theirs::BatchNormConfig { momentum: MOMENTUM, ..Default::default() },
            ),
        )
    };
    let (stem, block) = (unit("stem", 3, 1, true), unit("block", 8, 8, false));
    let norm = theirs::group_norm(&root / "norm", 2, 8, Default::default());
    let head = theirs::conv2d(&root / "head", 8, 3, 1, Default::default());
    Box::new(move |x, train| {
        // On a GPU, libtorch's hardswish has its 1/6 in f32.
        let y = stem.forward_t(x, train);
        let y = &y * (&y + 3).relu6() / 6;
        (head.forward(&norm.forward(&(block.forward_t(&y, train) + y).silu()).gelu("none")) + x).relu6()
    })
}

#[expand(on_each_device)]
#[rstest]
fn a_fused_network_follows_tchs_loss_curve_and_running_statistics(device: Device) {
    let (mut store, mut their_store) = (VarStore::new(device), VarStore::new(device));
    let networks = [fused_network(store.root()), their_network(their_store.root())];
    assert_eq!(shapes(&store), shapes(&their_store));
    store.double();
    their_store.double();
    their_store.copy(&store).unwrap();
    let batch = |step: u64| random(&[4, 3, 6, 7], step % 2, Kind::Double, device) * 2;
    let curve = |network: &Network, store| {
        let mut optimizer = theirs::sgd(0.9, 0.0, 0.0, false).build(store, 0.05).unwrap();
        let step = |step| {
            let loss = (network(&batch(step), true) - batch(step).abs()).square().mean(None);
            optimizer.backward_step(&loss);
            loss.double_value(&[])
        };
        (0..30).map(step).collect::<Vec<_>>()
    };
    let (got, expected) = (curve(&networks[0], &store), curve(&networks[1], &their_store));
    assert!(got[28] < 0.9 * got[0], "{got:?}");
    assert_within("losses", &Tensor::from_slice(&got), &Tensor::from_slice(&expected), 1e-9);
    for (name, variable) in store.variables().iter().filter(|(name, _)| name.contains("running")) {
        assert_within(name, variable, &their_store.variables()[name], 1e-9);
    }
    assert_within("evaluation", &networks[0](&batch(99), false), &networks[1](&batch(99), false), 1e-9);
}

#[test]
fn start_values_follow_the_config() {
    let store = VarStore::new(CPU);
    let config = ConvConfig::default().ws_init(Init::Const(2.0)).bs_init(Init::Const(1.0));
    let conv = nn::conv(store.root() / "conv", 1, 1, &[3], config);
    let x = Tensor::from_slice(&[1f32, 1., 1., 3.]).view([1, 1, 4]);
    assert_eq!(Vec::<f32>::try_from(conv.forward(&x).view(-1)).unwrap(), [7., 11.]);
    let config = NormConfig::default().eps(0.0).ws_init(Init::Const(2.0)).bs_init(Init::Const(1.0));
    let norm = nn::layer_norm(store.root() / "norm", 2, -1, config);
    assert_eq!(Vec::<f32>::try_from(norm.forward(&conv.forward(&x)).view(-1)).unwrap(), [-1., 3.]);
    assert!(nn::layer_norm(store.root() / "plain", 2, -1, config.affine(false)).weight.is_none());
}

#[test]
fn a_bad_config_is_named_and_adds_no_variable() {
    let store = VarStore::new(CPU);
    let root = store.root();
    assert_error(nn::f_conv(&root, 4, 6, &[], Default::default()), &["nn::conv", "`kernel`", "got []"]);
    assert_error(nn::f_conv(&root, 4, 5, &[3], ConvConfig::new(strided())), &["`filters`", "got 5"]);
    assert_error(nn::f_conv(&root, 4, 6, &[3], ConvConfig::new(strided().stride([1, 2]))), &["`stride`"]);
    let config = ConvConfig::new(ConvTransposeOptions::default().output_padding([1]));
    assert_error(
        nn::f_conv_transpose(&root, 4, 6, &[3], config),
        &["nn::conv_transpose", "`output_padding`"],
    );
    let norm = BatchNormConfig { momentum: 2.0, ..Default::default() };
    assert_error(
        nn::f_conv_batch_norm([&root; 2], 4, 6, &[3], Default::default(), norm),
        &["momentum", "got 2"],
    );
    assert_error(nn::f_group_norm(&root, 3, 4, Activation::None, Default::default()), &["`groups`", "got 3"]);
    assert_error(nn::f_layer_norm(&root, 4, 1, NormConfig::default().eps(-1.0)), &["nn::layer_norm", "eps"]);
    assert!(store.is_empty());
}
