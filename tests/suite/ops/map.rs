use proptest::prelude::*;
use proptest::sample::select;
use rstest::rstest;
use tch::{Device, Kind, Tensor};
use tch_ops::autograd::{Retain, Tolerance, grad, gradgradcheck};
use tch_ops::cuda::Graph;
use tch_ops::{f_map, f_map_dtype, f_map_reduce, map, map_dtype, map_reduce_dtype};

use crate::cases::{Case, data, parameter};
use crate::properties::runner;
use crate::support::{
    CPU, CUDA, as_f64, assert_close, assert_error, expand, in_own_process, leaf, on_each_device, random,
    values,
};

#[rstest]
#[case("", "got the end at column 1")]
#[case("a +", "got the end at column 4")]
#[case("a ** 2", "got `*` at column 4\n  a ** 2\n     ^")]
#[case("(a", "expected `)`")]
#[case("a b", "an operator or the end, got `b` at column 3")]
#[case("a + mish(a)", "got `mish` at column 5")]
#[case("a * c", "one of the 2 inputs that were given, got `c` at column 5")]
#[case("pow(a)", "`pow` takes 2 arguments, got `)` at column 6")]
#[case("exp(a, b)", "`exp` takes 1 argument, got `,`")]
#[case("0 < a < 1", "parentheses between two comparisons, got `<` at column 7")]
#[case("1.2.3", "a finite number, got `1.2.3`")]
#[case("1e999", "a finite number")]
#[case("a + é", "got `é` at column 5")]
#[case("a; }\0", "got `;` at column 2")]
fn a_bad_expression_is_pointed_at(#[case] expression: &str, #[case] expected: &str) {
    let x = Tensor::from(1.0);
    assert_error(f_map(expression, &[&x, &x]), &["tch_ops::map", "`expression`", expected]);
}

#[expand(on_each_device)]
#[rstest]
fn the_limits_are_reached_and_not_passed(device: Device) {
    let x = leaf(&Tensor::from_slice(&[0.5, -1.0]).to(device));
    let nested = |depth| "sin(a*".repeat(depth) + "a" + &")".repeat(depth);
    let (got, expected) = (map(&nested(64), &[&x]), (0..64).fold(x.shallow_clone(), |y, _| (&x * y).sin()));
    let derivatives = |y: Tensor| {
        let next =
            |y: &Tensor| grad(&[y], &[y.ones_like()], &[&x], Retain::HigherOrder).unwrap().remove(0).unwrap();
        Tensor::stack(&[next(&next(&y)), next(&y), y], 0)
    };
    assert_close("two derivatives", &derivatives(got), &derivatives(expected));
    assert_error(f_map(&nested(65), &[&x]), &["nesting of at most 64"]);
    assert_error(f_map(&("-".repeat(4000) + "a"), &[&x]), &["nesting of at most 64", "column 66"]);

    let long = "a+".repeat(2047) + "a ";
    assert_eq!(values(&map(&long, &[&x])), [1024., -2048.]);
    assert_error(f_map(&(long + " "), &[&x]), &["at most 4096 characters", "column 4097"]);
    assert_eq!(values(&map("a+b+c+d+e+f+g+h", &[&x; 8])), [4., -8.]);
    assert_error(f_map("a", &[&x; 9]), &["`inputs`", "1 to 8", "got 9"]);
    assert_error(f_map::<Tensor>("1", &[]), &["tch_ops::map"]);
    assert_error(f_map_reduce("a", &[&x], "median", &[], false), &["`reduction`", "got \"median\""]);
}

/// On a GPU these run from a table. With 120 terms only the derivatives do, and must find the same maximum.
#[expand(on_each_device)]
#[rstest]
fn long_expressions_have_two_derivatives(
    device: Device,
    #[values(120, 290)] terms: i32,
    #[values("sum", "max")] reduction: &str,
) {
    let exponent = |term: i32| f64::from(term + 3001) / 1000.0;
    let text: String = (0..terms).map(|term| format!("pow(a,{})+", exponent(term))).collect();
    let text = text + "sin(b*cos(2))*exp(.3)";
    let [a, b] = [0, 1].map(|seed| leaf(&random(&[3, 8], seed, Kind::Double, device).sigmoid()));
    let [p, q] = [&a, &b].map(|input| leaf(&as_f64(input)));
    let whole = (0..terms).map(|term| p.pow_tensor_scalar(exponent(term))).sum::<Tensor>()
        + (&q * 2f64.cos()).sin() * 0.3f64.exp();
    let expected =
        if reduction == "max" { whole.amax(1, false) } else { whole.sum_dim_intlist(1, false, None) };
    let derivatives = |y: Tensor, inputs: [&Tensor; 2]| {
        let next = |y: &Tensor| {
            let both = grad(&[y], &[y.ones_like()], &inputs, Retain::HigherOrder).unwrap();
            both.into_iter().flatten().sum::<Tensor>()
        };
        Tensor::cat(&[next(&next(&y)), next(&y), y.unsqueeze(1)], 1)
    };
    let got = f_map_reduce(&text, &[&a, &b], reduction, &[1], false).unwrap();
    assert_close("two derivatives", &derivatives(got, [&a, &b]), &derivatives(expected, [&p, &q]));
}

/// More than the 256 that are kept.
#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn old_kernels_are_unloaded_unless_a_graph_replays_them() {
    if !in_own_process(&[]) {
        return;
    }
    let mut x = Tensor::from_slice(&[1f32, 2.]).to(CUDA);
    let (mut graph, captured) = Graph::capture(CUDA, || f_map("a * a - 1", &[&x])).unwrap();
    let plus = |x: &Tensor, number: i32| values(&map(&format!("a + {number}"), &[x]))[0];
    std::thread::scope(|scope| {
        for first in 0..4 {
            let x = x.shallow_clone();
            scope.spawn(move || {
                (first..280).step_by(4).for_each(|n| assert_eq!(plus(&x, n), f64::from(n + 1)))
            });
        }
    });
    let _ = x.fill_(3.0);
    graph.replay().unwrap();
    assert_eq!((values(&captured), plus(&x, 0)), (vec![8.0; 2], 3.0));
}

#[expand(on_each_device)]
#[rstest]
fn kinks_follow_pytorch(device: Device) {
    let (a, b) =
        (leaf(&Tensor::zeros([1], (Kind::Float, device))), leaf(&Tensor::zeros([3], (Kind::Float, device))));
    let y = map("abs(a) + 10 * relu(a) + 100 * max(a, 0) + 1000 * min(0, a) + (a >= 0)", &[&a, &b]);
    y.mean(None).backward();
    assert_eq!([values(&y), values(&a.grad()), values(&b.grad())], [vec![1.0; 3], vec![550.0], vec![0.0; 3]]);
}

#[expand(on_each_device)]
#[rstest]
fn a_scalar_changes_between_calls_and_has_two_derivatives(device: Device) {
    let x = leaf(&random(&[2, 3], 0, Kind::Double, device));
    for value in [0.5, -3.0] {
        let scalar = leaf(&Tensor::from(value));
        assert_close("output", &map("sin(a * b)", &[&x, &scalar]), &(&x * value).sin());
        gradgradcheck(|t| Ok(vec![f_map("sin(a * b)", t)?]), &[&x, &scalar], Tolerance::default()).unwrap();
    }
}

#[expand(on_each_device)]
#[rstest]
#[case("clamp(a, b, c)", |t: &[Tensor]| t[0].clamp_tensor(Some(&t[1]), Some(&t[2])))]
#[case("atan2(a, b)", |t: &[Tensor]| t[0].atan2(&t[1]))]
#[case("floor(a) + 4 * round(b) + 16 * sign(c)", |t: &[Tensor]| t[0].floor() + t[1].round() * 4 + t[2].sign() * 16)]
#[case("softplus(a) + silu(b) + gelu(c)", |t: &[Tensor]| t[0].softplus() + t[1].silu() + t[2].gelu("none"))]
fn ties_halves_and_extremes_follow_pytorch(
    device: Device,
    #[case] expression: &str,
    #[case] reference: fn(&[Tensor]) -> Tensor,
) {
    let points = Tensor::from_slice(&[-800.0, -1.5, 0.0, 0.5, 2.5, 20.0, 800.0]);
    let both = |device: Device, function: &dyn Fn(&[Tensor]) -> Tensor| {
        let inputs: Vec<_> =
            Tensor::meshgrid_indexing(&[&points; 3], "ij").iter().map(|t| leaf(&t.to(device))).collect();
        let y = function(&inputs);
        let gradients = grad(&[&y], &[y.ones_like()], &inputs, Retain::Nothing).unwrap().into_iter();
        gradients
            .map(|gradient| gradient.unwrap_or_else(|| y.zeros_like()))
            .chain([y.detach()])
            .collect::<Vec<_>>()
    };
    for (got, expected) in both(device, &|t| map(expression, t)).iter().zip(both(CPU, &reference)) {
        assert_close(expression, got, &expected);
    }
}

#[expand(on_each_device)]
#[rstest]
fn masks_labels_and_bytes_mix_with_floats(
    device: Device,
    #[values(Kind::Bool, Kind::Uint8, Kind::Int16, Kind::Int64, Kind::Half, Kind::Double)] input: Kind,
    #[values(Kind::BFloat16, Kind::Float, Kind::Double)] result: Kind,
) {
    // The difference survives only if 1001 is not rounded to the result's type on the way.
    let whole = Tensor::from_slice(&[1001i64, 0, 1003]).to_kind(input).to(device);
    let (offset, x) = (values(&whole)[0] - 1.0, leaf(&random(&[2, 3], 0, Kind::BFloat16, device)));
    let (expression, factor) =
        (format!("(a - {offset}) * (a != 0) * b"), (as_f64(&whole) - offset) * as_f64(&whole).ne(0));
    let y = map_dtype(&expression, &[&whole, &x], result);
    assert_eq!(y.kind(), result);
    assert_close("map", &y, &(&factor * as_f64(&x)));
    let total = map_reduce_dtype(&expression, &[&whole, &x], "sum", &[0], false, result);
    assert_close("map_reduce", &total, &(&factor * as_f64(&x)).sum_dim_intlist(0, false, None));
    total.sum(None).backward();
    assert_close("gradient", &x.grad(), &factor.expand([2, 3], false));
}

#[test]
fn a_typed_expression_refuses_other_types() {
    let x = Tensor::from(1.0);
    assert_error(f_map_dtype("a", &[&x], Kind::Int64), &["tch_ops::map.dtype", "`dtype`"]);
    assert_error(
        f_map_dtype("a", &[x.to_kind(Kind::ComplexFloat)], Kind::Float),
        &["`inputs[0]`", "ComplexFloat"],
    );
}

#[derive(Debug, Clone)]
enum Tree {
    Input(usize),
    Number(f64),
    Call(&'static str, Vec<Tree>),
}

impl Tree {
    fn text(&self) -> String {
        match self {
            Tree::Input(index) => ["a", "b", "c"][*index].into(),
            Tree::Number(value) => value.to_string(),
            Tree::Call(form, arguments) => {
                arguments.iter().fold(form.to_string(), |text, tree| text.replacen('#', &tree.text(), 1))
            }
        }
    }

    fn evaluate(&self, inputs: &[Tensor]) -> Tensor {
        let (form, t): (_, Vec<_>) = match self {
            Tree::Input(index) => return inputs[*index].shallow_clone(),
            Tree::Number(value) => return Tensor::from(*value),
            Tree::Call(form, arguments) => {
                (form, arguments.iter().map(|tree| tree.evaluate(inputs)).collect())
            }
        };
        (FORMS.iter().find(|known| known.0 == *form).unwrap().1)(&t)
    }
}

/// Each keeps its function's argument in range.
type Form = (&'static str, fn(&[Tensor]) -> Tensor);
const FORMS: [Form; 32] = [
    ("-#", |t| -&t[0]),
    ("abs(#)", |t| t[0].abs()),
    ("sqrt(abs(#) + .5)", |t| (t[0].abs() + 0.5).sqrt()),
    ("rsqrt(2 + sin(#))", |t| (t[0].sin() + 2).rsqrt()),
    ("exp(cos(#))", |t| t[0].cos().exp()),
    ("expm1(tanh(#))", |t| t[0].tanh().expm1()),
    ("log(1e-1 + sigmoid(#))", |t| (t[0].sigmoid() + 0.1).log()),
    ("log1p(relu(#))", |t| t[0].relu().log1p()),
    ("erf(#)", |t| t[0].erf()),
    ("clamp(#, # - .31, .4 + #)", |t| {
        // libtorch's gradient of the bounds fails unless they are broadcast already.
        let t = Tensor::broadcast_tensors(t);
        t[0].clamp_tensor(Some(&t[1] - 0.31), Some(&t[2] + 0.4))
    }),
    ("floor(# + .03)", |t| (&t[0] + 0.03).floor()),
    ("round(# + .03)", |t| (&t[0] + 0.03).round()),
    ("sign(# + .03)", |t| (&t[0] + 0.03).sign()),
    ("softplus(#)", |t| t[0].softplus()),
    ("silu(#)", |t| t[0].silu()),
    ("gelu(#)", |t| t[0].gelu("none")),
    ("atan2(#, 2 + sin(#))", |t| t[0].atan2(&(t[1].sin() + 2))),
    ("pow(#, 2)", |t| t[0].square()),
    ("pow(#, 3.)", |t| t[0].pow_tensor_scalar(3)),
    ("(# + #)", |t| &t[0] + &t[1]),
    ("(# - # - #)", |t| &t[0] - &t[1] - &t[2]),
    ("(# + # * #)", |t| &t[0] + &t[1] * &t[2]),
    ("(# / (2 + sin(#)) / 4 * #)", |t| &t[0] / (t[1].sin() + 2) / 4 * &t[2]),
    ("pow(2 + sin(#), cos(#))", |t| (t[0].sin() + 2).pow(&t[1].cos())),
    ("min(#, #)", |t| t[0].minimum(&t[1])),
    ("max(#, #)", |t| t[0].maximum(&t[1])),
    ("where(# > .3 + #, #, #)", |t| t[2].where_self(&t[0].gt_tensor(&(&t[1] + 0.3)), &t[3])),
    ("(# < .3)", |t| t[0].lt(0.3).to_kind(Kind::Double)),
    ("(relu(#) <= 0)", |t| t[0].relu().le(0).to_kind(Kind::Double)),
    ("(relu(#) >= .3)", |t| t[0].relu().ge(0.3).to_kind(Kind::Double)),
    ("(relu(#) == 0)", |t| t[0].relu().eq(0).to_kind(Kind::Double)),
    ("(relu(#) != 0)", |t| t[0].relu().ne(0).to_kind(Kind::Double)),
];

#[expand(on_each_device)]
#[rstest]
fn random_expressions_match_the_built_ins(device: Device) {
    let leaves = prop_oneof![4 => (0..3usize).prop_map(Tree::Input), 1 => (1..40).prop_map(|n| Tree::Number(f64::from(n) / 7.0))];
    let trees = leaves.prop_recursive(4, 24, 3, |inner| {
        let forms = select(FORMS.map(|form| form.0).to_vec());
        forms.prop_flat_map(move |form| {
            proptest::collection::vec(inner.clone(), form.matches('#').count())
                .prop_map(move |trees| Tree::Call(form, trees))
        })
    });
    let property = |tree: Tree| {
        // The first terms give each input a gradient with a scale to compare by.
        let text = format!("a + b + c + {}", tree.text());
        let inputs = vec![data(&[3, 4, 5]), parameter(&[4, 1], 1.0), parameter(&[3, 1, 5], 1.0)];
        let case = Case::new(
            "map",
            inputs,
            move |t| f_map(&text, t),
            move |t, _| &t[0] + &t[1] + &t[2] + tree.evaluate(t),
        );
        case.check("random", &case.tensors(Kind::Double, device, 0));
        Ok(())
    };
    runner(if device == CPU { 400 } else { 24 }).run(&trees, property).unwrap();
}

#[test]
fn random_text_is_evaluated_or_pointed_at() {
    let x = Tensor::from_slice(&[1.0, 2.0]);
    let texts =
        prop_oneof!["\\PC{0,20}", "(a|b|z|1|\\.|e|-|\\+|\\*|/|<|=|!|\\(|\\)|,| |exp|max|where){0,12}"];
    let property = |text: String| {
        match f_map(&text, &[&x, &x]) {
            Ok(y) => assert_eq!(y.size(), [2]),
            error => assert_error(error, &["`expression`", "at column"]),
        }
        Ok(())
    };
    runner(5000).run(&texts, property).unwrap();
}
