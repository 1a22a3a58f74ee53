//! Users' own dispatcher operators.

use std::sync::LazyLock;

use rstest::rstest;
use tch::{CModule, Device, Kind, Tensor};
use tch_ops::autograd::{Tolerance, gradcheck, gradgradcheck};
use tch_ops::dispatch::{
    Args, Backward, Dim, Handle, Operator, Saves, Value, empty, empty_in_order, register, shape,
};
use tch_ops::{Error, Result};

use crate::support::{
    CPU, assert_error, expand, fixture, in_own_process, leaf, on_each_device, random, values,
};

/// `factor * x * x`
struct ScaledSquare;

impl Operator for ScaledSquare {
    const SCHEMA: &str = "my_ops::scaled_square(Tensor x, float factor=2.) -> Tensor";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let x = args.tensor("x")?;
        assert!(!args.float("factor")?.is_nan(), "a NaN factor");
        Ok(vec![empty(x, &shape(x)?, x.kind())?])
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Ok(outputs[0].f_copy_(&(args.tensor("x")?.square() * args.float("factor")?))?)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::cpu(args, outputs)
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        let gradient = pass.grad(0)? * pass.args().tensor("x")? * (2.0 * pass.args().float("factor")?);
        pass.set("x", gradient)
    }
}

static SCALED_SQUARE: LazyLock<Handle> = LazyLock::new(|| register::<ScaledSquare>().unwrap());

#[expand(on_each_device)]
#[rstest]
fn it_runs_with_defaults_and_has_two_derivatives(device: Device) {
    let x = leaf(&Tensor::from_slice(&[1.0, -3.0]).to(device));
    assert_eq!(values(&SCALED_SQUARE.call_for_tensor(&[(&x).into()]).unwrap()), [2.0, 18.0]);
    let call = |t: &[Tensor]| Ok(vec![SCALED_SQUARE.call_for_tensor(&[(&t[0]).into(), 0.5.into()])?]);
    gradcheck(call, &[&x], Tolerance::default()).unwrap();
    gradgradcheck(call, &[&x], Tolerance::default()).unwrap();
}

#[test]
fn torchscript_can_hold_it() {
    let mut call = |t: &[Tensor]| vec![SCALED_SQUARE.call_for_tensor(&[(&t[0]).into(), 3.0.into()]).unwrap()];
    let file = tempfile::NamedTempFile::with_prefix("model").unwrap();
    CModule::create_by_tracing("M", "forward", &[Tensor::from(1.0)], &mut call).unwrap().save(&file).unwrap();
    let x = leaf(&Tensor::from(2.0));
    let y = CModule::load(&file).unwrap().forward_ts(&[&x]).unwrap();
    y.backward();
    assert_eq!((values(&y), values(&x.grad())), (vec![12.0], vec![12.0]));
}

#[test]
fn bad_calls_are_errors() {
    let x = Tensor::from(1.0);
    assert_error(SCALED_SQUARE.call(&[]), &["scaled_square", "missing value for argument 'x'"]);
    assert_error(SCALED_SQUARE.call(&[(&x).into(), "two".into()]), &["'float'", "'factor'", "'str'"]);
    assert_error(SCALED_SQUARE.call(&[(&x).into(), 1.0.into(), 1.0.into()]), &["at most 2"]);
    assert_error(
        SCALED_SQUARE.call(&[(&x).into(), f64::NAN.into()]),
        &["my_ops::scaled_square", "panicked: a NaN factor"],
    );
    assert_error(Handle::find("my_ops::absent"), &["my_ops::absent"]);
    assert_eq!(values(&SCALED_SQUARE.call_for_tensor(&[x.into()]).unwrap()), [2.0]);
}

macro_rules! operator_without_outputs {
    ($schema:literal) => {{
        struct Bare;
        impl Operator for Bare {
            const SCHEMA: &str = $schema;
            fn outputs(_: &Args) -> Result<Vec<Tensor>> {
                Ok(vec![])
            }
            fn cpu(_: &Args, _: &mut [Tensor]) -> Result<()> {
                Ok(())
            }
        }
        register::<Bare>()
    }};
}

#[test]
fn bad_registrations_are_errors() {
    LazyLock::force(&SCALED_SQUARE);
    assert_error(register::<ScaledSquare>(), &["my_ops::scaled_square is already registered"]);
    assert_error(
        operator_without_outputs!("my_ops::scaled_square(Tensor y) -> Tensor"),
        &["already registered"],
    );
    assert_error(operator_without_outputs!("tch_ops::msd_conv(Tensor y) -> Tensor"), &["already registered"]);
    assert_error(operator_without_outputs!("bare(Tensor x) -> Tensor"), &["needs a namespace"]);
    assert_error(operator_without_outputs!("my_ops::broken(Tensor x -> Tensor"), &["expected"]);
    assert_error(
        operator_without_outputs!("my_ops::place(Tensor x, Device d) -> Tensor"),
        &["Device", "not supported"],
    );
    assert_error(operator_without_outputs!("my_ops::count(Tensor x) -> int"), &["must return new tensors"]);
    let short = operator_without_outputs!("my_ops::short(Tensor x) -> Tensor").unwrap();
    assert_error(short.call(&[Tensor::from(1.0).into()]), &["has 1 outputs, but the operator gave 0"]);
    assert_eq!(values(&SCALED_SQUARE.call_for_tensor(&[Tensor::from(1.0).into()]).unwrap()), [2.0]);
}

/// Breaks the rule that outputs are new: both are its input.
struct Twice;

impl Operator for Twice {
    const SCHEMA: &str = "my_ops::twice(Tensor x) -> (Tensor, Tensor)";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        Ok(vec![args.tensor("x")?.shallow_clone(), args.tensor("x")?.shallow_clone()])
    }

    fn cpu(_: &Args, _: &mut [Tensor]) -> Result<()> {
        Ok(())
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        pass.set("x", pass.grad(0)? * 10 + pass.grad(1)?)
    }
}

#[test]
fn an_input_given_as_an_output_keeps_its_history_and_an_unused_output_has_zeros() {
    let (twice, x) = (register::<Twice>().unwrap(), leaf(&Tensor::from(2.0)));
    for (index, total) in [(0, 10.0), (1, 11.0)] {
        twice.call(&[(&x).into()]).unwrap()[index].tensors()[0].backward();
        assert!(x.is_leaf());
        assert_eq!(values(&x.grad()), [total]);
    }
}

/// Gives x and its floor as an integer, and if `broken` an undefined tensor in place of the first.
struct WithFloor;

impl Operator for WithFloor {
    const SCHEMA: &str = "my_ops::with_floor(Tensor x, bool broken) -> Tensor[]";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let x = args.tensor("x")?;
        Ok(vec![if args.bool("broken")? { Tensor::new() } else { x.copy() }, x.to_kind(Kind::Int64)])
    }

    fn cpu(_: &Args, _: &mut [Tensor]) -> Result<()> {
        Ok(())
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        pass.set("x", pass.grad(0)? + pass.grad(1)?)
    }
}

#[test]
fn an_integer_output_has_zeros_and_an_undefined_one_is_an_error() {
    let (operator, x) = (register::<WithFloor>().unwrap(), leaf(&Tensor::from(2.5)));
    assert_error(
        operator.call(&[(&x).into(), true.into()]),
        &["my_ops::with_floor", "output 0 is undefined"],
    );
    operator.call(&[(&x).into(), false.into()]).unwrap()[0].tensors()[0].backward();
    assert_eq!(values(&x.grad()), [1.0]);
}

#[test]
fn a_chain_of_100_000_calls_is_dropped_without_recursion() {
    let x = leaf(&Tensor::from(1.0));
    let step = |y: Tensor, _| SCALED_SQUARE.call_for_tensor(&[y.into(), 1.0.into()]).unwrap();
    assert_eq!(values(&(0..100_000).fold(x, step)), [1.0]);
}

/// Each term times its factor, and the first term's sign.
struct EveryType;

impl Operator for EveryType {
    const SCHEMA: &str = "my_ops::every_type(Tensor? absent, Tensor[] terms, float[] factors, str text, int[] sizes, \
                          bool flag, int? count) -> Tensor[]";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        assert!(args.optional_tensor("absent")?.is_none() && !args.has("count")? && args.bool("flag")?);
        assert_eq!((args.str("text")?, args.ints("sizes")?), ("héllo", vec![-1, i64::MIN]));
        assert_error(args.int("text"), &["`text`", "an int", "got a string"]);
        assert_error(args.int("other"), &["no argument `other`"]);
        let terms = args.tensors("terms")?;
        terms.iter().chain(&terms[..1]).map(|term| empty(term, &shape(term)?, term.kind())).collect()
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        let terms = args.tensors("terms")?;
        let results = terms
            .iter()
            .zip(args.floats("factors")?)
            .map(|(term, &factor)| term * factor)
            .chain([terms[0].sign()]);
        outputs.iter_mut().zip(results).for_each(|(output, result)| *output = result);
        Ok(())
    }

    fn saves(args: &Args) -> Result<Saves> {
        Ok(Saves::nothing().non_differentiable(args.tensors("terms")?.len()))
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        assert_error(pass.args().tensors("terms"), &["not saved"]);
        let factors = pass.args().floats("factors")?.iter().enumerate();
        let gradients =
            factors.map(|(i, &factor)| Ok(Some(pass.grad(i)? * factor))).collect::<Result<_, Error>>()?;
        pass.set_each("terms", gradients)
    }
}

#[test]
fn every_argument_type_arrives() {
    let operator = register::<EveryType>().unwrap();
    let call = |terms: &[Tensor]| {
        let factors = &[2.0, -3.0][..];
        let arguments = [
            Value::None,
            terms.into(),
            factors.into(),
            "héllo".into(),
            [-1, i64::MIN].into(),
            true.into(),
            Value::None,
        ];
        Ok(operator.call(&arguments)?[0].tensors().iter().map(Tensor::shallow_clone).collect::<Vec<_>>())
    };
    let terms = [0, 1].map(|seed| leaf(&random(&[2], seed, Kind::Double, CPU)));
    assert_eq!(
        call(&terms).unwrap().iter().map(Tensor::requires_grad).collect::<Vec<_>>(),
        [true, true, false]
    );
    gradcheck(call, &terms, Tolerance::default()).unwrap();
}

#[test]
fn sizes_are_checked_and_laid_out() {
    assert_eq!([7, -7].map(|n| (Dim::from(n) / 2).get().unwrap()), [3, -4]);
    assert_error((Dim::from(1) / 0).get(), &["1 / 0"]);
    let (like, huge) = (Tensor::from(0.0), Dim::from(i64::MAX) + 1 - 5);
    assert_error(empty(&like, &[huge], Kind::Float), &["overflows"]);
    assert_error(empty(&like, &[i64::MAX.into(), 4.into()], Kind::Float), &["overflow"]);
    let sizes = [2, 3, 4, 5].map(Dim::from);
    assert_eq!(empty_in_order(&like, &sizes, &[0, 2, 3, 1], Kind::Half).unwrap().stride(), [60, 1, 15, 3]);
    assert_error(empty_in_order(&like, &sizes, &[0, 2, 2, 1], Kind::Half), &["`order`"]);
}

/// The library is built from `tests/fixtures/foreign_operator.cpp` by the system's compiler.
#[test]
fn load_library_makes_foreign_operators_known() {
    if !in_own_process(&[]) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("libforeign.so");
    // SAFETY: the only library that loads is the one built below.
    let load = |path: &std::path::Path| unsafe { tch_ops::load_library(path) };
    assert_error(load(&library), &["cannot load", "libforeign.so"]);
    assert_error(load(&fixture("foreign_operator.cpp")), &["cannot load", "foreign_operator.cpp"]);
    assert_error(CModule::load(fixture("foreign_model.pt")), &["foreign::twice"]);

    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let torch = maps.lines().find_map(|line| line[line.find('/')?..].strip_suffix("/lib/libc10.so")).unwrap();
    let mut compiler = std::process::Command::new("g++");
    compiler.args(["-std=c++20", "-shared", "-fPIC", &format!("-I{torch}/include"), "-o"]).arg(&library);
    assert!(compiler.arg(fixture("foreign_operator.cpp")).status().unwrap().success());
    load(&library).unwrap();
    let y = CModule::load(fixture("foreign_model.pt")).unwrap().forward_ts(&[Tensor::from(4.0)]).unwrap();
    assert_eq!(values(&y), [8.0]);
}
