//! The table of calls. Together its rows reach every kernel and each of its edges, as `choices.rs` checks.

use rstest_reuse::template;

use super::*;

type Row = (&'static str, fn() -> Case);

/// A row in a group `…_fixed` has no batch axis whose size could change alone.
macro_rules! table {
    (tiny $tiny:tt tiny_fixed $tiny_fixed:tt medium $medium:tt medium_fixed $medium_fixed:tt large $large:tt large_fixed $large_fixed:tt) => {
        table!(functions TINY: true $tiny false $tiny_fixed);
        table!(functions MEDIUM: true $medium false $medium_fixed);
        table!(functions LARGE: true $large false $large_fixed);
        table!(template tiny_rows: $tiny $tiny_fixed);
        table!(template tiny_and_medium_rows: $tiny $tiny_fixed $medium $medium_fixed);
        table!(template batched_rows: $tiny $medium $large);
        table!(template all_rows: $tiny $tiny_fixed $medium $medium_fixed $large $large_fixed);
    };
    (functions $list:ident: $($has_free_batch:literal { $($row:ident = $case:expr;)* })*) => {
        const $list: &[Row] =
            &[$($((stringify!($row), || Case { has_free_batch: $has_free_batch, ..$case }),)*)*];
    };
    (template $name:ident: $({ $($row:ident = $case:expr;)* })*) => {
        #[template]
        #[rstest]
        $($(#[case::$row(crate::cases::row(stringify!($row)))])*)*
        pub(crate) fn $name(#[case] case: Case) {}
    };
}

pub fn rows() -> impl Iterator<Item = (&'static str, Case)> {
    [TINY, MEDIUM, LARGE].concat().into_iter().map(|(name, case)| (name, case()))
}

pub fn row(name: &str) -> Case {
    [TINY, MEDIUM, LARGE].concat().into_iter().find(|row| row.0 == name).unwrap().1()
}

/// Finite differences take a call for each element, and the sweeps of layouts a hundred calls. A row skips only what
/// its size forbids.
#[test]
fn each_row_is_in_the_group_of_its_size() {
    let mut misplaced = vec![];
    for (group, sizes) in [(TINY, 0..600), (MEDIUM, 600..150_000), (LARGE, 150_000..usize::MAX)] {
        for (name, case) in group {
            let case = case();
            let inputs = case.tensors(tch::Kind::Float, tch::Device::Cpu, 0);
            let size: usize =
                inputs.iter().chain(&(case.call)(&inputs).unwrap()).map(tch::Tensor::numel).sum();
            misplaced.extend((!sizes.contains(&size)).then_some((*name, size)));
        }
    }
    assert_eq!(misplaced, []);
}

table! {
    tiny {
        add = elementwise("add", &[&[2, 3, 8], &[8]]);
        add_0d = elementwise("add", &[&[5, 7], &[]]);
        amax = reduction("amax", &[2, 3, 8], &[2], true);
        amax_unit_axis = reduction("amax", &[16, 1, 8], &[1], false);
        batch_norm = batch_norm(&[3, 4, 2, 4], 1, "affine");
        batch_norm_relu = batch_norm(&[18, 4], -1, "affine relu");
        batch_norm_fused = batch_norm(&[2, 8, 3, 3], 1, "affine residual relu");
        batch_norm_eval = batch_norm(&[2, 3, 4], 1, "eval affine residual");
        batch_norm_eval_fused = batch_norm(&[2, 4, 3, 3], 1, "eval residual relu");
        batch_norm_relu6 = batch_norm(&[3, 4, 2, 4], 1, "affine six");
        batch_norm_eval_relu6 = batch_norm(&[18, 4], 1, "eval affine six");
        batch_norm_act = batch_norm_act(&[3, 4, 2, 4], 1, "affine residual hardswish");
        batch_norm_act_relu = batch_norm_act(&[18, 4], -1, "affine residual relu");
        batch_norm_act_eval = batch_norm_act(&[2, 3, 8], 1, "eval affine silu");
        batch_norm_act_eval_relu6 = batch_norm_act(&[18, 4], 1, "eval affine relu6");
        batch_norm_act_residual_relu6 = batch_norm_act(&[2, 4, 8], 1, "affine residual relu6");
        batch_norm_act_eval_residual = batch_norm_act(&[2, 3, 8], 1, "eval affine residual gelu");
        conv_1d = conv(&[2, 4, 11], 6, geometry(&[[3, 2, 1, 2]], 2), "bias relu");
        conv_residual = conv(&[2, 3, 5, 4], 4, geometry(&[[3, 2, 1, 1], [2, 1, 0, 1]], 1), "bias residual relu6");
        conv_gelu = conv(&[2, 3, 9], 3, geometry(&[[4, 1, 2, 1]], 3), "gelu");
        conv_3d = conv(&[2, 4, 4, 3, 3], 2, geometry(&[[2, 2, 1, 2], [2, 1, 0, 1], [3, 2, 1, 1]], 2), "bias");
        conv_3d_depthwise = conv(&[2, 2, 4, 3, 3], 4, geometry(&[[3, 1, 1, 1], [2, 1, 0, 1], [2, 2, 1, 1]], 2), "residual");
        conv_batch_norm = conv_batch_norm(&[2, 3, 5, 4], 4, geometry(&[[3, 1, 1, 1], [2, 1, 0, 1]], 1), "residual silu");
        conv_transpose_1d = conv_transpose(&[2, 4, 5], 6, geometry(&[[3, 2, 1, 3, 2]], 2), true);
        conv_transpose_2d = conv_transpose(&[2, 3, 3, 4], 2, geometry(&[[4, 2, 1, 1, 0], [2, 3, 0, 1, 1]], 1), false);
        conv_transpose_depthwise = conv_transpose(&[2, 2, 3, 3], 6, geometry(&[[2, 2, 0, 1], [3, 1, 1, 1]], 2), false);
        conv_transpose_3d = conv_transpose(&[2, 2, 3, 2, 2], 2, geometry(&[[3, 2, 1, 1, 1], [2, 1, 0, 1, 0], [2, 2, 0, 1, 0]], 1), true);
        group_norm = group_norm(&[2, 6, 3, 4], 2, "affine silu");
        group_norm_features = group_norm(&[4, 24], 3, "");
        group_norm_instances = group_norm(&[2, 3, 7], 3, "affine relu6");
        layer_norm = layer_norm(&[2, 3, 8], -1, "affine");
        layer_norm_channels = layer_norm(&[2, 8, 3, 2], 1, "affine");
        col2im = col2im(&[2, 2, 2, 3, 2, 4], Some([5, 6]), window([2, 1], [0, 0], [1, 1]));
        conv2d = conv2d(&[2, 4, 5, 4], 6, [3, 2], window([2, 1], [1, 1], [1, 2]), 2, "bias relu");
        conv2d_pointwise = conv2d(&[2, 8, 2, 4], 8, [1, 1], Default::default(), 1, "");
        depthwise = depthwise_same(&[2, 2, 4, 4], [3, 3], [1, 1]);
        depthwise_general = depthwise(&[2, 2, 5, 6], 2, [2, 3], window([2, 1], [1, 2], [1, 2]), false);
        exp = elementwise("exp", &[&[2, 3, 8]]);
        im2col = im2col(&[2, 2, 4, 5], [3, 2], window([2, 1], [1, 2], [1, 2]));
        irnn = irnn(&[2, 2, 3, 8]);
        log = elementwise("log", &[&[2, 8]]);
        map = map([&[2, 3, 8], &[3, 1], &[8]]);
        map_mean = map_reduce([&[2, 3, 8], &[3, 8], &[3, 1]], "mean", &[1]);
        map_min = map_reduce([&[2, 3, 8], &[3, 1], &[8]], "min", &[1]);
        matmul = matmul(&[2, 3, 8], &[8, 5]);
        matmul_vector = matmul(&[2, 3, 4], &[4]);
        matmul_broadcast = matmul(&[2, 1, 3, 4], &[3, 4, 2]);
        matmul_inner_0 = matmul(&[2, 5, 0], &[0, 7]);
        msd_conv = msd_conv(&[2, 3, 5, 8], 2, 2, true, true);
        msd_conv_plain = msd_conv(&[2, 2, 4, 5], 1, 3, false, false);
        msd_conv_3d = msd_conv(&[2, 2, 3, 4, 4], 2, 2, true, true);
        msd_block = msd_block(&[2, 2, 4, 4], &[1, 2, 1], &[1, 3, 2]);
        msd_block_3d = msd_block(&[2, 1, 3, 2, 3], &[2, 1], &[1, 2]);
        msd_conv_dilation_of_the_size = msd_conv(&[1, 2, 7, 7], 1, 7, true, true);
        mul = elementwise("mul", &[&[2, 1, 8], &[3, 8]]);
        ncrelu = ncrelu(&[2, 8, 2, 3]);
        permute = permute(&[2, 3, 2, 4], &[0, 2, -1, 1]);
        pow = elementwise("pow", &[&[2, 3, 8], &[3, 1]]);
        relu = elementwise("relu", &[&[2, 8]]);
        reshape = reshape(&[2, 3, 4], &[-1, 6, 2]);
        shift = shift(&[2, 8, 4, 4], 1, None);
        shift_border = shift(&[2, 3, 4, 5], 2, Some([1, 0]));
        shift_wrapped_border = shift(&[2, 5, 8, 3], 2, Some([1, 1]));
        shift_conv2d = shift_conv2d(&[2, 8, 2, 8], 8, 1, [1, 1], None);
        shift_conv2d_border = shift_conv2d(&[2, 3, 4, 5], 2, 1, [1, 2], Some([1, 1]));
        shift_conv2d_stride = shift_conv2d(&[2, 3, 5, 4], 2, 1, [2, 3], None);
        slice = slice(&[2, 3, 5], &[0, 1, -1], &[0, 2, -1]);
        slice_outside = slice(&[3, 4], &[0, 6], &[0, 5]);
        sub = elementwise("sub", &[&[2, 3, 8], &[3, 1]]);
        sum = reduction("sum", &[2, 3, 8], &[-2], false);
    }
    tiny_fixed {
        exp_0d = elementwise("exp", &[&[]]);
        conv_unbatched = unbatched(conv(&[1, 2, 3, 4, 4], 3, geometry(&[[2, 1, 0, 1]; 3], 1), "bias"));
        conv_transpose_unbatched = unbatched(conv_transpose(&[1, 3, 7], 3, geometry(&[[4, 2, 1, 1]], 3), false));
        conv2d_unbatched = unbatched(conv2d_same(&[1, 3, 5, 4], 4, 3, 2, 1));
        depthwise_unbatched = unbatched(depthwise_same(&[1, 2, 4, 5], [3, 3], [1, 1]));
        im2col_unbatched = im2col(&[3, 8, 8], [3, 3], window([2, 2], [0, 0], [1, 1]));
        mul_0d = elementwise("mul", &[&[], &[]]);
        sum_0d = reduction("sum", &[], &[-1], true);
    }
    medium {
        batch_norm_7 = batch_norm(&[37, 24, 7, 7], 1, "affine residual relu");
        batch_norm_few_rows = batch_norm(&[3, 724, 2, 2], 1, "affine relu");
        batch_norm_middle_axis = batch_norm(&[3, 6, 5, 4, 2], 3, "");
        batch_norm_rank_9 = batch_norm(&[2, 3, 2, 2, 2, 2, 2, 2, 2], 1, "affine");
        batch_norm_act_7 = batch_norm_act(&[37, 24, 7, 7], 1, "affine silu");
        conv_wide_gelu = conv(&[2, 72, 9, 16], 136, geometry(&[[1, 1, 0, 1]; 2], 1), "bias residual gelu");
        conv_odd_planes_gelu = conv(&[3, 44, 9, 11], 77, geometry(&[[1, 1, 0, 1]; 2], 1), "bias residual gelu");
        conv_odd_planes_groups = conv(&[3, 72, 7, 10], 38, geometry(&[[1, 1, 0, 1]; 2], 2), "relu");
        conv_dense_relu6 = conv(&[2, 40, 11, 13], 75, geometry(&[[3, 1, 1, 1], [2, 1, 0, 1]], 1), "bias residual relu6");
        conv_halo_silu = conv(&[2, 88, 11, 13], 24, geometry(&[[2, 1, 2, 3], [3, 1, 0, 1]], 1), "bias residual silu");
        conv_groups_hardswish = conv(&[2, 32, 9, 12], 32, geometry(&[[3, 2, 1, 1]; 2], 4), "bias hardswish");
        conv_depthwise_silu = conv(&[2, 12, 11, 16], 12, geometry(&[[3, 1, 1, 1]; 2], 12), "bias residual silu");
        conv_depthwise_relu = conv(&[2, 12, 11, 16], 12, geometry(&[[3, 1, 2, 2], [3, 1, 1, 1]], 12), "bias relu");
        conv_depthwise_gelu = conv(&[2, 12, 11, 16], 12, geometry(&[[3, 1, 1, 1]; 2], 12), "bias gelu");
        conv_3d_vectors = conv(&[2, 16, 4, 5, 6], 16, geometry(&[[3, 1, 1, 1]; 3], 2), "bias residual relu");
        conv_3d_flat = conv(&[2, 8, 3, 5, 6], 8, geometry(&[[1, 1, 0, 1], [3, 1, 1, 1], [3, 1, 1, 1]], 1), "silu");
        conv_batch_norm_dense = conv_batch_norm(&[3, 64, 11, 9], 104, geometry(&[[3, 1, 1, 1]; 2], 1), "affine residual");
        conv_batch_norm_odd_planes = conv_batch_norm(&[3, 132, 9, 7], 22, geometry(&[[1, 1, 0, 1]; 2], 1), "affine residual");
        conv_batch_norm_depthwise = conv_batch_norm(&[3, 70, 9, 15], 70, geometry(&[[3, 1, 1, 1], [3, 1, 2, 2]], 70), "affine silu");
        conv_batch_norm_depthwise_5 = conv_batch_norm(&[3, 12, 9, 15], 12, geometry(&[[5, 1, 2, 1]; 2], 12), "affine");
        conv_batch_norm_depthwise_strided = conv_batch_norm(&[3, 132, 9, 15], 132, geometry(&[[3, 2, 1, 1]; 2], 132), "affine silu");
        conv_batch_norm_depthwise_strided_5 = conv_batch_norm(&[3, 12, 13, 10], 12, geometry(&[[5, 2, 2, 1]; 2], 12), "affine");
        conv_batch_norm_stem = conv_batch_norm(&[3, 3, 21, 19], 13, geometry(&[[3, 2, 1, 1]; 2], 1), "affine");
        conv_batch_norm_grouped = conv_batch_norm(&[3, 80, 7, 9], 40, geometry(&[[3, 1, 1, 1]; 2], 5), "affine silu");
        conv_batch_norm_line = conv_batch_norm(&[3, 8, 40], 8, geometry(&[[3, 1, 1, 1]], 1), "affine gelu");
        conv_transpose_up = conv_transpose(&[2, 48, 7, 9], 40, geometry(&[[2, 2, 0, 1]; 2], 1), true);
        conv_transpose_up_lines = conv_transpose(&[3, 72, 5, 9], 64, geometry(&[[3, 3, 0, 1], [2, 2, 0, 1]], 1), true);
        conv_filter_bank_stride = conv(&[3, 1, 1100], 20, geometry(&[[70, 3, 9, 1]], 1), "bias residual gelu");
        conv_3d_dilated = conv(&[2, 8, 11, 3, 4], 8, geometry(&[[4, 2, 3, 2], [3, 1, 1, 1], [1, 1, 0, 1]], 1), "bias");
        conv_transpose_gaps = conv_transpose(&[2, 80, 5, 6], 80, geometry(&[[2, 3, 0, 1, 1], [3, 2, 1, 1, 1]], 2), true);
        conv_transpose_up_3d = conv_transpose(&[2, 16, 3, 4, 5], 8, geometry(&[[2, 2, 0, 1]; 3], 1), true);
        conv2d_filter_bank = conv2d(&[2, 1, 1, 900], 72, [1, 251], Default::default(), 1, "bias");
        conv2d_dense = conv2d(&[3, 64, 14, 14], 64, [3, 3], window([1, 1], [1, 1], [1, 1]), 1, "bias relu");
        conv2d_odd_at_stride_2 = conv2d_same(&[2, 72, 15, 13], 136, 3, 2, 1);
        conv2d_unequal_strides = conv2d(&[2, 40, 17, 19], 48, [3, 2], window([3, 2], [4, 0], [2, 3]), 1, "");
        conv2d_pointwise_wide = conv2d(&[3, 72, 8, 12], 264, [1, 1], Default::default(), 1, "bias relu");
        conv2d_pointwise_7 = conv2d_same(&[9, 136, 7, 7], 40, 1, 1, 1);
        conv2d_pointwise_stride = conv2d_same(&[2, 64, 14, 15], 128, 1, 2, 1);
        conv2d_pointwise_odd = conv2d_same(&[2, 35, 20, 21], 1, 1, 1, 1);
        conv2d_squeeze = conv2d(&[1, 1152, 1, 1], 48, [1, 1], Default::default(), 1, "bias relu");
        conv2d_wide_groups = conv2d_same(&[2, 128, 9, 10], 144, 3, 1, 2);
        conv2d_far_padding = conv2d(&[1, 40, 3, 4], 40, [2, 1], window([9, 1], [130, 0], [1, 1]), 1, "bias");
        conv2d_stem = conv2d_same(&[2, 3, 38, 45], 64, 7, 2, 1);
        conv2d_patchify = conv2d(&[2, 3, 24, 28], 96, [4, 4], window([4, 4], [0, 0], [1, 1]), 1, "bias");
        conv2d_one_channel = conv2d_same(&[3, 1, 28, 28], 10, 5, 1, 1);
        conv2d_narrow_stride_and_dilation = conv2d(&[2, 8, 23, 20], 8, [3, 3], window([2, 2], [0, 1], [2, 3]), 1, "");
        conv2d_few_filters = conv2d_same(&[1, 136, 19, 33], 3, 3, 1, 1);
        conv2d_groups_of_3 = conv2d(&[3, 21, 40, 23], 14, [3, 3], window([2, 2], [0, 0], [1, 1]), 7, "bias");
        conv2d_groups_of_16 = conv2d_same(&[21, 64, 7, 7], 64, 3, 2, 4);
        conv2d_long_row = conv2d(&[1, 4, 1, 3001], 6, [1, 9], window([1, 1], [0, 4], [1, 1]), 1, "bias");
        conv2d_depthwise = conv2d(&[2, 8, 9, 12], 8, [3, 3], window([1, 1], [1, 1], [1, 1]), 8, "bias relu");
        depthwise_3_unpadded = depthwise(&[2, 6, 29, 36], 1, [3, 3], window([2, 2], [0, 0], [1, 1]), true);
        depthwise_3_overpadded = depthwise(&[2, 6, 9, 12], 1, [3, 3], window([1, 1], [5, 9], [1, 1]), true);
        depthwise_5_stride = depthwise_same(&[19, 7, 14, 14], [5, 5], [2, 2]);
        depthwise_5_stride_even = depthwise_same(&[3, 8, 27, 56], [5, 5], [2, 2]);
        depthwise_13 = depthwise_same(&[21, 3, 7, 7], [13, 13], [1, 1]);
        depthwise_31 = depthwise_same(&[5, 2, 32, 32], [31, 31], [1, 1]);
        depthwise_tiles = depthwise_same(&[2, 2, 56, 70], [9, 27], [1, 1]);
        depthwise_51x5 = depthwise_same(&[2, 3, 28, 28], [51, 5], [1, 1]);
        depthwise_5x51 = depthwise_same(&[2, 3, 14, 41], [5, 51], [1, 1]);
        depthwise_large_padding = depthwise(&[2, 2, 20, 24], 1, [8, 10], window([1, 1], [0, 45], [1, 1]), true);
        depthwise_multiplier = depthwise(&[5, 13, 17, 19], 3, [4, 3], window([3, 2], [2, 3], [2, 4]), true);
        depthwise_one_channel = depthwise(&[2, 1, 17, 19], 4, [3, 3], Default::default(), true);
        depthwise_13_planes = depthwise(&[3, 16, 14, 15], 1, [13, 12], window([1, 1], [6, 7], [1, 1]), true);
        depthwise_wide_planes = depthwise(&[2, 8, 5, 120], 1, [2, 35], window([1, 1], [3, 30], [7, 2]), false);
        depthwise_9_planes = conv(&[2, 24, 18, 26], 24, geometry(&[[9, 1, 4, 1]; 2], 24), "bias residual silu");
        depthwise_7_stride = depthwise_same(&[2, 24, 23, 30], [7, 7], [2, 2]);
        depthwise_dilated = depthwise(&[2, 16, 24, 19], 1, [5, 5], window([1, 1], [4, 4], [2, 2]), true);
        depthwise_far_taps = depthwise(&[2, 11, 33, 33], 1, [3, 3], window([1, 1], [12, 12], [12, 12]), false);
        depthwise_1d_3 = conv(&[5, 6, 72], 6, geometry(&[[3, 1, 1, 1]], 6), "bias");
        depthwise_1d_9 = conv(&[7, 5, 200], 5, geometry(&[[9, 1, 4, 1]], 5), "bias residual silu");
        depthwise_row_5 = depthwise_same(&[3, 3, 19, 24], [1, 5], [1, 1]);
        depthwise_1d_31 = conv(&[9, 16, 150], 16, geometry(&[[31, 1, 15, 1]], 16), "bias");
        depthwise_3d_3 = conv(&[2, 12, 7, 10, 14], 12, geometry(&[[3, 1, 1, 1]; 3], 12), "bias");
        depthwise_3d_vectors = conv(&[2, 3, 9, 13, 24], 3, geometry(&[[3, 1, 0, 1], [3, 1, 2, 1], [3, 1, 1, 1]], 3), "bias relu6");
        depthwise_3d_5 = conv(&[3, 2, 7, 11, 16], 2, geometry(&[[5, 1, 2, 1]; 3], 2), "bias");
        depthwise_3d_strides = conv(&[2, 8, 9, 7, 10], 8, geometry(&[[4, 2, 2, 1], [3, 2, 1, 1], [3, 2, 1, 1]], 8), "bias");
        depthwise_column = depthwise(&[2, 8, 31, 9], 1, [11, 1], window([1, 1], [7, 0], [2, 1]), true);
        depthwise_3d_phases = conv(&[2, 4, 9, 11, 13], 8, geometry(&[[5, 2, 2, 1], [3, 3, 2, 2], [4, 2, 3, 2]], 4), "");
        depthwise_up_3 = conv_transpose(&[2, 8, 9, 12], 8, geometry(&[[3, 2, 1, 1, 1]; 2], 8), true);
        depthwise_up_4 = conv_transpose(&[2, 16, 9, 12], 16, geometry(&[[4, 2, 1, 1]; 2], 16), true);
        depthwise_up_1d = conv_transpose(&[3, 4, 40], 8, geometry(&[[19, 3, 5, 1, 2]], 4), true);
        depthwise_up_3d = conv_transpose(&[2, 3, 4, 5, 6], 6, geometry(&[[2, 2, 0, 1, 0], [3, 1, 1, 3, 2], [3, 2, 1, 1, 0]], 3), true);
        depthwise_3_stride_vectors = depthwise_same(&[2, 12, 17, 22], [3, 3], [2, 2]);
        group_norm_vectors = group_norm(&[3, 40, 8, 12], 4, "affine hardswish");
        group_norm_odd = group_norm(&[5, 21, 7, 7], 1, "affine relu");
        group_norm_volume = group_norm(&[2, 8, 9, 10, 12], 2, "affine gelu");
        im2col_stem = im2col(&[3, 3, 30, 32], [7, 7], window([2, 2], [3, 3], [1, 1]));
        im2col_dilated = im2col(&[1, 9, 29, 37], [4, 5], window([4, 3], [7, 2], [6, 2]));
        im2col_gaps = im2col(&[2, 1, 17, 20], [2, 1], window([5, 3], [0, 2], [1, 1]));
        im2col_one_window = im2col(&[2, 3, 3, 4], [9, 10], window([1, 1], [3, 3], [1, 1]));
        irnn_one_pixel = irnn(&[70, 3, 1, 1]);
        irnn_13 = irnn(&[2, 5, 13, 13]);
        irnn_skewed_last_vector = irnn(&[1, 8, 33, 63]);
        irnn_long_row = irnn(&[1, 2, 1, 3000]);
        irnn_long_column = irnn(&[1, 2, 3001, 1]);
        layer_norm_96 = layer_norm(&[3, 47, 96], -1, "affine");
        layer_norm_768 = layer_norm(&[19, 768], 1, "affine");
        layer_norm_several_warps = layer_norm(&[5, 2600], 1, "");
        layer_norm_odd = layer_norm(&[3, 23, 197], 2, "affine");
        layer_norm_long = layer_norm(&[3, 9001], 1, "affine");
        layer_norm_image = layer_norm(&[3, 44, 10, 12], 1, "affine");
        layer_norm_middle_axis = layer_norm(&[2, 3, 5, 37, 3], 3, "affine");
        map_scalar = map([&[5, 16, 24, 24], &[16, 1, 1], &[]]);
        map_min_long = reduced_distance([&[2, 20_001], &[20_001]], "min", &[1]);
        matmul_odd = matmul(&[129, 67], &[67, 133]);
        matmul_linear = matmul(&[3, 2, 40, 72], &[72, 136]);
        matmul_inner_1 = matmul(&[136, 1], &[1, 72]);
        msd_conv_one_row = msd_conv(&[2, 3, 1, 129], 2, 1, true, true);
        msd_conv_one_column = msd_conv(&[2, 3, 129, 1], 2, 1, true, true);
        msd_conv_many_channels = msd_conv(&[1, 37, 35, 44], 11, 5, true, true);
        msd_conv_wide = msd_conv(&[1, 2, 9, 2100], 1, 7, true, false);
        msd_conv_wide_odd = msd_conv(&[1, 2, 5, 1134], 1, 3, false, false);
        msd_block_deep_odd = msd_block(&[1, 3, 67, 35], &[1; 19], &[16, 1, 4, 7]);
        msd_block_widths = msd_block(&[1, 11, 18, 36], &[2, 3, 1, 12, 2, 2, 4], &[3, 1, 2]);
        msd_block_large_dilations = msd_block(&[1, 10, 33, 40], &[1; 11], &[33, 1, 17, 2, 3, 4, 5, 6, 7, 8, 9]);
        msd_block_widest_halo = msd_block(&[1, 10, 70, 72], &[1; 5], &[64, 2, 40]);
        msd_block_width_4 = msd_block(&[1, 3, 10, 12], &[4; 8], &[1, 2, 3]);
        msd_block_split_channels = msd_block(&[1, 70, 9, 43], &[1; 6], &[1, 9, 3]);
        msd_block_padded_3d = msd_block(&[1, 4, 5, 6, 37], &[2, 3, 2], &[5, 1, 3]);
        msd_block_one_row = msd_block(&[2, 3, 1, 300], &[1; 16], &[1]);
        msd_block_deep_3d = msd_block(&[2, 1, 7, 11, 36], &[1; 18], &[1, 2, 3, 7]);
        msd_block_widths_3d = msd_block(&[1, 2, 5, 34, 9], &[2, 3, 2], &[5, 1, 3]);
        ncrelu_volume = ncrelu(&[3, 4, 5, 7, 9]);
        permute_tiles = permute(&[3, 72, 136], &[0, 2, 1]);
        permute_last_3 = permute(&[2, 3, 20, 24], &[0, 2, 3, 1]);
        pow_rank_8 = elementwise("pow", &[&[2, 1, 2, 1, 3, 1, 2, 1], &[3, 2, 2, 1, 2, 2, 3]]);
        shift_far = shift(&[2, 24, 9, 8], 11, None);
        shift_tiles_border = shift(&[1, 16, 20, 24], 3, Some([2, 1]));
        shift_conv_few_filters = shift_conv2d(&[3, 144, 9, 16], 16, 1, [1, 1], None);
        shift_conv_reach_4 = shift_conv2d(&[3, 136, 20, 8], 40, 4, [1, 1], None);
        shift_conv_beyond_the_image = shift_conv2d(&[2, 64, 7, 16], 24, 20, [1, 1], None);
        shift_conv_wrapped = shift_conv2d(&[3, 40, 12, 14], 72, 3, [1, 1], None);
        shift_conv_wrapped_far = shift_conv2d(&[2, 96, 8, 9], 16, 10, [1, 1], None);
        shift_conv_odd = shift_conv2d(&[2, 37, 13, 15], 19, 1, [2, 1], None);
        shift_conv_stride = shift_conv2d(&[2, 72, 37, 23], 40, 2, [2, 3], None);
        shift_conv_stride_far = shift_conv2d(&[3, 12, 9, 12], 8, 5, [2, 2], None);
        shift_conv_narrow = shift_conv2d(&[3, 172, 9, 7], 84, 2, [2, 1], None);
        shift_tiny_planes = shift(&[3, 20, 3, 2], 1, None);
        shift_odd_planes_border = shift(&[3, 12, 7, 7], 2, Some([1, 1]));
        shift_conv_border = shift_conv2d(&[2, 40, 12, 16], 24, 2, [1, 2], Some([1, 2]));
        shift_vectors_border = shift(&[2, 3, 9, 16], 2, Some([1, 2]));
        slice_pad = slice(&[3, 5, 56, 56], &[0, 0, -1, -1], &[0, 0, 1, 1]);
    }
    medium_fixed {
        batch_norm_chwn = batch_norm(&[5, 14, 14, 64], 0, "affine relu");
        col2im_unbatched = col2im(&[5, 3, 6, 9, 16], None, window([2, 1], [1, 2], [1, 3]));
        map_max = map_reduce([&[20, 9, 40], &[9, 1], &[40]], "max", &[0]);
        matmul_17 = matmul(&[45, 17, 17], &[45, 17, 17]);
        matmul_batches = matmul(&[3, 1, 72, 64], &[1, 2, 64, 80]);
        matmul_columns = matmul(&[72, 64], &[24, 64, 1]);
        matmul_shared_rows = matmul(&[16, 4, 1, 32], &[4, 32, 40]);
        matmul_rank_6 = matmul(&[2, 1, 2, 1, 24, 16], &[3, 1, 2, 16, 24]);
        matmul_dot = matmul(&[70_001], &[70_001]);
        matmul_dot_vectors = matmul(&[70_000], &[70_000]);
        matmul_few_rows = matmul(&[3, 2500], &[2500, 40]);
        matmul_row = matmul(&[264], &[3, 264, 72]);
        mul_interleaved = elementwise("mul", &[&[1, 3, 1, 7, 1], &[2, 1, 5, 1, 8]]);
        permute_odd_tiles = permute(&[67, 2, 3, 129], &[3, 2, 1, 0]);
        permute_rank_8 = permute(&[2, 3, 2, 3, 2, 2, 3, 2], &[7, 5, 3, 1, 6, 4, 2, 0]);
    }
    large {
        batch_norm_odd_parts = batch_norm(&[3, 3, 111, 77], 1, "affine residual relu");
        batch_norm_million = batch_norm(&[4, 2, 500, 500], 1, "affine");
        batch_norm_14 = batch_norm(&[9, 136, 14, 14], 1, "affine relu");
        batch_norm_features = batch_norm(&[1134, 300], 1, "affine residual");
        batch_norm_many_channels = batch_norm(&[5, 70_000], 1, "affine");
        batch_norm_eval_parts = batch_norm(&[5, 8, 64, 72], 1, "eval affine relu");
        batch_norm_relu6_parts = batch_norm(&[5, 8, 64, 72], 1, "affine six");
        batch_norm_act_small_cluster = batch_norm_act(&[11, 552, 7, 7], 1, "affine residual relu6");
        batch_norm_act_parts = batch_norm_act(&[5, 8, 64, 72], 1, "affine residual gelu");
        conv2d_narrow_dilated = conv2d(&[2, 32, 36, 40], 32, [3, 3], window([1, 1], [2, 2], [2, 2]), 1, "bias relu");
        conv2d_groups_of_4 = conv2d_same(&[2, 128, 14, 28], 128, 3, 1, 32);
        conv_long_signal = conv(&[1, 1, 8400], 20, geometry(&[[131, 1, 4, 1]], 1), "bias");
        conv2d_many_samples = conv2d_same(&[70_000, 2, 2, 2], 3, 3, 1, 1);
        depthwise_3 = depthwise_same(&[3, 10, 56, 56], [3, 3], [1, 1]);
        depthwise_3_wide = depthwise_same(&[2, 2, 75, 301], [3, 3], [1, 1]);
        depthwise_7 = depthwise_same(&[5, 70, 14, 28], [7, 7], [1, 1]);
        depthwise_7_planes = depthwise_same(&[2, 40, 19, 61], [7, 7], [1, 1]);
        depthwise_audio = depthwise_same(&[2, 4, 40, 400], [7, 3], [2, 1]);
        depthwise_3_stride = depthwise_same(&[2, 6, 112, 112], [3, 3], [2, 2]);
        depthwise_5 = depthwise_same(&[37, 144, 7, 7], [5, 5], [1, 1]);
        depthwise_many_samples = depthwise_same(&[70_000, 2, 2, 2], [3, 3], [1, 1]);
        exp_large = elementwise("exp", &[&[3, 129, 1134]]);
        group_norm_many_samples = group_norm(&[70_000, 4, 2], 1, "affine");
        group_norm_wide = group_norm(&[2, 1048, 6, 8], 8, "affine silu");
        im2col_many_planes = im2col(&[35_000, 2, 2, 2], [2, 1], Default::default());
        irnn_odd_tiles = irnn(&[1, 3, 97, 129]);
        irnn_skewed = irnn(&[2, 8, 37, 131]);
        irnn_tiles = irnn(&[2, 2, 131, 200]);
        irnn_many_planes = irnn(&[35_000, 2, 2, 3]);
        layer_norm_many_rows = layer_norm(&[70_000, 8], 1, "affine");
        layer_norm_many_tiles = layer_norm(&[2, 5, 131, 133], 1, "affine");
        matmul_tiles = matmul(&[520, 200], &[200, 264]);
        matmul_column = matmul(&[2, 300, 264], &[264]);
        matmul_deep = matmul(&[72, 4104], &[4104, 40]);
        matmul_many_tiles = matmul(&[2056, 16], &[16, 2312]);
        msd_conv_many_channels_3d = msd_conv(&[2, 70, 5, 9, 36], 4, 2, true, false);
        msd_conv_wide_dilation = msd_conv(&[1, 1, 258, 1028], 1, 257, true, false);
        msd_conv_large = msd_conv(&[2, 3, 520, 528], 1, 9, true, false);
        msd_conv_large_3d = msd_conv(&[1, 1, 66, 92, 92], 1, 4, true, false);
        msd_conv_many_samples = msd_conv(&[70_000, 1, 2, 2], 1, 2, true, false);
        msd_block_deep = msd_block(&[2, 1, 40, 68], &[1; 26], &[1, 2, 3, 4, 5, 6, 7, 8, 9, 10]);
        msd_block_deep_aligned = msd_block(&[2, 3, 45, 72], &[1; 24], &[1, 14, 3, 10, 5, 6, 7]);
        msd_block_very_deep = msd_block(&[8, 1, 12, 12], &[1; 130], &[1, 2, 4]);
        mul_outer = elementwise("mul", &[&[300, 1], &[1, 520]]);
        mul_channels = elementwise("mul", &[&[9, 144, 28, 28], &[144, 1, 1]]);
        ncrelu_features = ncrelu(&[70_000, 3]);
        shift_tiles = shift(&[2, 72, 19, 40], 2, None);
        shift_conv_wide = shift_conv2d(&[2, 72, 11, 24], 264, 2, [1, 1], None);
        shift_many_planes = shift(&[35_000, 2, 2, 3], 1, None);
        sum_short_rows = reduction("sum", &[70_000, 3], &[1], true);
    }
    large_fixed {
        amax_channels = reduction("amax", &[33, 5, 40, 72], &[0, -1, 2], false);
        matmul_unaligned = matmul(&[3, 201, 331], &[3, 331, 403]);
        matmul_attention = matmul(&[6, 197, 64], &[6, 64, 197]);
        map_sum = map_reduce([&[6, 40, 520], &[6, 40, 520], &[40, 1]], "sum", &[1, 2]);
        matmul_many_small = matmul(&[100_000, 8, 8], &[100_000, 8, 8]);
        sum_all = reduction("sum", &[1030, 2056], &[], false);
        sum_columns = reduction("sum", &[4099, 264], &[0], false);
    }
}
