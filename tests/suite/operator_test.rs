//! `testing::OperatorTest` finds the faults that it is for, and `BackwardKernel` serves every kind of argument.

use std::sync::LazyLock;

use rstest::rstest;
use tch::{Device, Kind, Tensor};
use tch_ops::Result;
use tch_ops::autograd::{Context, Function};
use tch_ops::dispatch::{
    Args, BackwardKernel, Handle, KernelPass, Operator, Saves, Value, empty, register_with_backward, shape,
};
use tch_ops::testing::{Check, OperatorTest};

use crate::support::{CPU, assert_error, expand, leaf, on_each_device, random};

fn sample(seed: u64) -> Tensor {
    leaf(&random(&[2, 3, 4], seed, Kind::Double, CPU))
}

#[expand(on_each_device)]
#[rstest]
fn a_right_operator_passes(device: Device) {
    let test = OperatorTest::new(
        |t| Ok(vec![tch_ops::f_map("a * sin(b)", t)?]),
        [sample(0), sample(1)],
        |t| Ok(vec![&t[0] * t[1].sin()]),
    );
    test.batched(&[0, 1]).run_all(device).unwrap();
}

/// A square whose backward pass is right, but constant to autograd.
struct FlatSecondDerivative;

impl Function for FlatSecondDerivative {
    fn forward(&mut self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        context.save(&inputs[0]);
        Ok(vec![inputs[0].square()])
    }

    fn backward(&mut self, context: &Context, grads: &[Tensor]) -> Result<Vec<Option<Tensor>>> {
        Ok(vec![Some(&grads[0] * context.saved()[0].detach() * 2)])
    }
}

#[rstest]
#[case(Check::Types, |x: &Tensor| x.to_kind(Kind::Half).square().to_kind(x.kind()), "Float: element")]
#[case(Check::Types, |x: &Tensor| x * x.detach(), "the gradient of input 0")]
#[case(Check::Types, |x: &Tensor| x.copy().square() + x.detach().fill_(0), "input 0 was changed")]
#[case(Check::Layouts, |x: &Tensor| x.as_strided([2, 3, 4], [12, 4, 1], None).square(), "inputs, reversed")]
#[case(Check::Gradients, |x: &Tensor| FlatSecondDerivative.apply_one(&[x]).unwrap(), "gradgradcheck")]
#[case(Check::EmptyBatch, |x: &Tensor| if x.numel() == 0 { x.flatten(0, -1) } else { x.square() }, "the shape [0]")]
#[case(Check::Meta, |x: &Tensor| if x.device() == CPU { x.square() } else { x.sum(None) }, "but on Meta")]
#[case(Check::Tracing, |x: &Tensor| x * Tensor::from_slice(&crate::support::values(x)).view_as(x), "output 0")]
fn each_check_finds_its_fault(
    #[case] check: Check,
    #[case] square: fn(&Tensor) -> Tensor,
    #[case] found: &str,
) {
    let test = OperatorTest::new(|t| Ok(vec![square(&t[0])]), [sample(0)], |t| Ok(vec![t[0].square()]));
    assert_error(test.run(check, CPU), &[&format!("{check:?} on Cpu"), found]);
}

/// `exp(factor * (sum of terms + bias))`, and where that is above 1.
struct ExpOfSum;

impl Operator for ExpOfSum {
    const SCHEMA: &str = "test_kernel::exp_of_sum.list(Tensor[] terms, Tensor? bias, Tensor[] unused, *, \
                          float factor=0.5) -> (Tensor, Tensor)";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let x = &args.tensors("terms")?[0];
        Ok(vec![empty(x, &shape(x)?, Kind::Bool)?, empty(x, &shape(x)?, x.f_kind()?)?])
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        let terms = args.tensors("terms")?.iter().chain(args.optional_tensor("bias")?);
        let sum = terms.map(|term| term.to_kind(Kind::Double)).sum::<Tensor>();
        outputs[0].copy_(&sum.gt(0));
        Ok(outputs[1].f_copy_(&(sum * args.float("factor")?).exp())?)
    }

    fn saves(_: &Args) -> Result<Saves> {
        Ok(Saves::nothing().output(1).non_differentiable(0))
    }
}

impl BackwardKernel for ExpOfSum {
    fn backward_cpu(pass: &KernelPass) -> Result<()> {
        let value = pass.grad(1)? * pass.output(1)? * pass.args().float("factor")?;
        let wanted = pass.gradients("terms")?.into_iter().chain([pass.gradient("bias")?]).flatten();
        wanted.for_each(|gradient| gradient.shallow_clone().copy_(&value));
        Ok(())
    }
}

#[rstest]
fn a_backward_kernel_takes_lists_options_and_saved_outputs(#[values(2, 3)] count: u64) {
    static OPERATOR: LazyLock<Handle> = LazyLock::new(|| register_with_backward::<ExpOfSum>().unwrap());
    let call = |t: &[Tensor]| {
        let outputs = OPERATOR.call(&[t[..2].into(), t.get(2).into(), Value::Tensors(vec![])])?;
        Ok(outputs.iter().map(|output| output.tensors()[0].shallow_clone()).collect())
    };
    let reference =
        |t: &[Tensor]| Ok(vec![t.iter().sum::<Tensor>().gt(0), (t.iter().sum::<Tensor>() / 2).exp()]);
    let test = OperatorTest::new(call, (0..count).map(sample), reference);
    test.batched(&[0, 1, 2][..count as usize]).run_all(CPU).unwrap();
}
