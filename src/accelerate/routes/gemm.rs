//! libtorch's matrix products. Linear layers and `matmul` end in these three, and so do their backward passes.

use tch::{Kind, Tensor};

use super::{Pass, Route, alignment, crossed, family_of, is_one, kind_name, needs, on_device_of};
use crate::Result;
use crate::accelerate::rule::Problem;
use crate::cuda::Tf32;
use crate::dispatch::{Args, Outputs, empty};
use crate::kernels::{Machine, gemm};
use crate::ops::matmul;
use crate::sys::abi::launch::Card;
use crate::tensor::check;

pub const MM: Route = Route {
    operator: "aten::mm",
    input: "mat2",
    layer,
    passes: |_| Ok(vec![Pass::Forward]),
    problem: |args, _, card| problem(args, 2, card),
    serve: |_, args, _| serve(args),
};

pub const ADDMM: Route = Route { operator: "aten::addmm", ..MM };

pub const BMM: Route = Route { operator: "aten::bmm", problem: |args, _, card| problem(args, 3, card), ..MM };

/// The two matrices, and `addmm`'s term.
fn operands(args: &Args) -> Result<(&Tensor, &Tensor, Option<&Tensor>)> {
    let (first, b) = (args.tensor("self")?, args.tensor("mat2")?);
    Ok(if args.declares("mat1") { (args.tensor("mat1")?, b, Some(first)) } else { (first, b, None) })
}

fn layer(args: &Args) -> Result<String> {
    let (a, b, bias) = operands(args)?;
    let [kind, a, b] = [kind_name(a)?, crossed(&a.size()), crossed(&b.size())];
    Ok(format!("gemm {kind} {a} by {b}{}", if bias.is_some() { ", bias" } else { "" }))
}

/// Of checked matrices. libtorch's is contiguous too.
fn product_of(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let mut shape = crate::dispatch::sizes(a)?;
    shape[a.dim() - 1] = b.size()[b.dim() - 1].into();
    empty(a, &shape, a.f_kind()?)
}

/// `inputs` counts the elements of both matrices, and `products` the multiply-adds; `alignment` is the least of their rows' and the result's, in bytes.
pub const FEATURES: [&str; 12] = [
    "bytes",
    "tensor_cores",
    "alignment",
    "a_k_major",
    "b_k_major",
    "bias",
    "batch",
    "m",
    "n",
    "k",
    "inputs",
    "products",
];

fn problem(args: &Args, rank: usize, card: &Card) -> Result<Problem> {
    let (a, b, bias) = operands(args)?;
    let kind = check::floating("a", a)?;
    check::has_kind("b", b, kind)?;
    needs(a.dim() == rank && b.dim() == rank, "an operand has another number of axes")?;
    let [[batch, m, k], [other_batch, depth, n]] = [a, b].map(|matrix| {
        let sizes = matrix.size();
        [sizes[..rank - 2].iter().product(), sizes[rank - 2], sizes[rank - 1]]
    });
    needs((batch, k) == (other_batch, depth), "the sizes do not match")?;
    needs(a.numel() > 0 && b.numel() > 0, "a matrix is empty")?;
    if let Some(bias) = bias {
        check::has_kind_and_shape("bias", bias, kind, &[n.into()])?;
        needs(bias.is_contiguous(), "the bias is strided")?;
        needs(is_one(args, "alpha") && is_one(args, "beta"), "it has a factor")?;
    }

    let is_tf32 = kind == Kind::Float && Tf32::switches()?.matmul;
    let machine = Machine { kind, is_tf32, has_wgmma: card.has_wgmma != 0 };
    let config = gemm::best_config(&[a.shallow_clone(), b.shallow_clone(), product_of(a, b)?], machine)?;
    let (bytes, [a_steps, b_steps]) = (machine.element_bytes(), [a.stride(), b.stride()]);
    let steps = a_steps.iter().chain(&b_steps).filter(|&&step| step != 1).fold(n, |bits, step| bits | step);
    let addresses = [a, b].map(|matrix| matrix.data_ptr().addr() as i64);
    let values: [i64; FEATURES.len()] = [
        bytes,
        machine.has_tensor_cores().into(),
        alignment(steps, bytes).min(alignment(addresses[0] | addresses[1], 1)),
        (a_steps[rank - 1] == 1).into(),
        (b_steps[rank - 2] == 1).into(),
        bias.is_some().into(),
        batch,
        m,
        n,
        k,
        (a.numel() + b.numel()) as i64,
        (a.numel() as i64).saturating_mul(n),
    ];
    Ok(Problem { family: family_of(&config), features: FEATURES.into_iter().zip(values).collect() })
}

fn serve(args: &Args) -> Result<Outputs> {
    let (a, b, bias) = operands(args)?;
    let y = product_of(a, b)?;
    on_device_of(a, [gemm::matmul, matmul::with_bias_on_cpu], |run| {
        run([a, b, &y].map(Tensor::shallow_clone), bias)
    })?;
    Ok(vec![Some(y)])
}
