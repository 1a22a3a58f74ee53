//! libtorch's layer norm and group norm. Their statistics have its types and shapes, so a forward and a backward pass
//! may have different servers.

use tch::{Kind, Tensor};

use super::{
    INPUT, Pass, Route, alignment, card_of, crossed, describe, is_plain, needs, on_device_of, output_mask,
};
use crate::accelerate::rule::{self, Problem};
use crate::dispatch::{Args, Dims, Outputs, empty, same_shape, sizes};
use crate::kernels::copy::arranged;
use crate::kernels::sample_norm::{self, Over, SamplePass};
use crate::ops::norms::cpu;
use crate::tensor::check::{self, accumulator};
use crate::tensor::layout::Layout;
use crate::{Activation, Result};

pub const LAYER_FORWARD: Route = Route {
    operator: "aten::native_layer_norm",
    input: INPUT,
    layer: |args| {
        let last = args.ints("normalized_shape")?;
        Ok(format!("layer-norm {}, over {}", describe(args.tensor(INPUT)?)?, crossed(&last)))
    },
    passes: |_| Ok(vec![Pass::Forward]),
    problem: |args, pass, _| Layer::of_layer_norm(args)?.problem(args, pass),
    serve: |_, args, _| Layer::of_layer_norm(args)?.forward(args),
};

pub const LAYER_BACKWARD: Route = Route {
    operator: "aten::native_layer_norm_backward",
    passes: |_| Ok(vec![Pass::Backward]),
    serve: |_, args, _| Layer::of_layer_norm(args)?.backward(args),
    ..LAYER_FORWARD
};

pub const GROUP_FORWARD: Route = Route {
    operator: "aten::native_group_norm",
    input: INPUT,
    layer: |args| Ok(format!("group-norm {}, {} groups", describe(args.tensor(INPUT)?)?, args.int("group")?)),
    passes: |_| Ok(vec![Pass::Forward]),
    problem: |args, pass, _| Layer::of_group_norm(args)?.problem(args, pass),
    serve: |_, args, _| Layer::of_group_norm(args)?.forward(args),
};

pub const GROUP_BACKWARD: Route = Route {
    operator: "aten::native_group_norm_backward",
    passes: |_| Ok(vec![Pass::Backward]),
    serve: |_, args, _| Layer::of_group_norm(args)?.backward(args),
    ..GROUP_FORWARD
};

/// `values` counts those that share their statistics, `rows` the statistics, and `inputs` all values; `alignment` is that of the innermost runs, in bytes.
pub const FEATURES: [&str; 8] =
    ["bytes", "is_plain", "alignment", "channels", "inner", "values", "rows", "inputs"];

/// `read` is what the pass reads besides x.
fn problem(x: &Tensor, over: Over, [outer, channels, inner]: [i64; 3], read: &Tensor) -> Result<Problem> {
    needs(x.numel() > 0, "the input is empty")?;
    let (family, rows, run) = match over {
        Over::Axis(_) => ("layer-norm", outer, channels),
        Over::Groups(groups, _) => ("group-norm", outer * groups, if inner == 1 { channels } else { inner }),
    };
    let (bytes, inputs) = (x.f_kind()?.elt_size_in_bytes() as i64, x.numel() as i64);
    let is_plain = is_plain(Layout::Contiguous, x)? && is_plain(Layout::Contiguous, read)?;
    let values: [i64; FEATURES.len()] =
        [bytes, is_plain.into(), alignment(run, bytes), channels, inner, inputs / rows, rows, inputs];
    Ok(Problem { family: family.into(), features: FEATURES.into_iter().zip(values).collect() })
}

/// The rule's verdict on a call on a GPU that does not come through libtorch's operator.
pub fn is_forward_faster(x: &Tensor, over: Over) -> Result<bool> {
    let axis = if let Over::Axis(axis) = over { axis } else { 1 };
    needs(axis < x.dim(), "the input has too few axes")?;
    let sizes = Layout::Contiguous.around(&x.size(), axis);
    if let Over::Groups(groups, _) = over {
        check::divides_channels(groups, sizes[1])?;
    }
    Ok(rule::judge(&problem(x, over, sizes, x)?, Pass::Forward, &card_of(x)?).0)
}

/// One call of either norm, in either direction.
struct Layer<'a> {
    x: &'a Tensor,
    over: Over,
    /// What the kernels take x for: `[outer, channels, inner]`.
    sizes: [i64; 3],
    parameters: [Option<&'a Tensor>; 2],
    parameter_shape: Dims,
    /// The shape and the type of the statistics.
    statistics: (Dims, Kind),
}

impl<'a> Layer<'a> {
    fn of_layer_norm(args: &'a Args) -> Result<Self> {
        let (x, last) = (args.tensor(INPUT)?, args.dims("normalized_shape")?);
        let (kind, mut shape) = check::floating_shape(INPUT, x, last.len().., "with the normalised axes")?;
        let first = shape.len() - last.len();
        needs(!last.is_empty() && same_shape(&shape[first..], last)?, "the last axes have other sizes")?;
        let [outer, channels] = <[_; 2]>::from(x.size().split_at(first)).map(|sizes| sizes.iter().product());
        shape[first..].fill(1.into());
        Ok(Self {
            x,
            over: Over::Axis(1),
            sizes: [outer, channels, 1],
            parameters: [args.optional_tensor("weight")?, args.optional_tensor("bias")?],
            parameter_shape: last.iter().cloned().collect(),
            statistics: (shape, accumulator(kind)),
        })
    }

    fn of_group_norm(args: &'a Args) -> Result<Self> {
        let (x, groups) = (args.tensor(INPUT)?, args.int("group")?);
        let (kind, shape) = check::floating_shape(INPUT, x, 2.., "[N, C, …]")?;
        let sizes = Layout::Contiguous.around(&x.size(), 1);
        needs(sizes == [args.int("N")?, args.int("C")?, args.int("HxW")?], "the sizes are not the input's")?;
        check::divides_channels(groups, sizes[1])?;
        needs(x.is_contiguous() && Layout::suggested_by(x)? == Layout::Contiguous, "the input is not NCHW")?;
        // The backward operator has no bias.
        let bias = args.tensor_if_declared("bias")?;
        Ok(Self {
            x,
            over: Over::Groups(groups, Activation::None),
            sizes,
            parameters: [args.optional_tensor("weight")?, bias],
            parameter_shape: shape[1..2].into(),
            statistics: ([shape[0].clone(), groups.into()].into_iter().collect(), kind),
        })
    }

    /// The parameter whose shape and type libtorch gives to each one's gradient.
    fn models_of_gradients(&self) -> [Option<&Tensor>; 2] {
        if let Over::Groups(..) = self.over { [self.parameters[0]; 2] } else { self.parameters }
    }

    fn problem(&self, args: &Args, pass: Pass) -> Result<Problem> {
        let (x, kind) = (self.x, self.x.f_kind()?);
        for parameter in self.parameters.into_iter().flatten() {
            check::has_kind_and_shape("parameter", parameter, kind, &self.parameter_shape)?;
            needs(parameter.is_contiguous(), "a parameter is strided")?;
        }
        problem(x, self.over, self.sizes, if pass == Pass::Backward { self.check_backward(args)? } else { x })
    }

    /// Gives the incoming gradient.
    fn check_backward<'b>(&self, args: &'b Args) -> Result<&'b Tensor> {
        let (grad, asked) = (args.tensor("grad_out")?, output_mask(args)?);
        check::has_kind_and_shape("grad", grad, self.x.f_kind()?, &sizes(self.x)?)?;
        needs(grad.is_contiguous() || matches!(self.over, Over::Axis(_)), "the gradient is not NCHW")?;
        needs(asked.contains(&true), "no gradient is asked for")?;
        for (model, is_asked) in self.models_of_gradients().into_iter().zip(&asked[1..]) {
            needs(model.is_some() || !is_asked, "a parameter is missing")?;
        }
        for name in ["mean", "rstd"] {
            check::has_kind_and_shape(name, args.tensor(name)?, self.statistics.1, &self.statistics.0)?;
            needs(args.tensor(name)?.is_contiguous(), "a statistic is strided")?;
        }
        Ok(grad)
    }

    /// `outputs` are the result or the gradient of x, and the parameters' gradients.
    fn run(
        &self,
        eps: f64,
        grad: Option<&Tensor>,
        statistics: [&Tensor; 2],
        outputs: [Option<&Tensor>; 3],
    ) -> Result<()> {
        let view = |tensor: &Tensor| -> Result<Tensor> {
            let is_cuda = tensor.device().is_cuda();
            let dense =
                if is_cuda { arranged(Layout::Contiguous, tensor)? } else { tensor.f_contiguous()? };
            Ok(dense.f_view(self.sizes)?)
        };
        let (x, grad, output) =
            (view(self.x)?, grad.map(view).transpose()?, outputs[0].map(view).transpose()?);
        let [weight, bias] = self.parameters.map(|given| given.map(|given| given.f_view(-1)).transpose());
        let [mean, inverse] = statistics.map(|statistic| statistic.f_view([self.sizes[0], -1, 1]));
        let parameters = [weight?, bias?];
        let pass = SamplePass {
            over: self.over,
            layout: Layout::Contiguous,
            eps,
            x: &x,
            grad: grad.as_ref(),
            parameters: parameters.each_ref().map(Option::as_ref),
            statistics: [&mean?, &inverse?],
            output: output.as_ref(),
            parameter_gradients: [outputs[1], outputs[2]],
        };
        on_device_of(&x, [sample_norm::run, cpu::run], |run| run(&pass))
    }

    fn forward(&self, args: &Args) -> Result<Outputs> {
        let (eps, statistic) = (args.float("eps")?, || empty(self.x, &self.statistics.0, self.statistics.1));
        let [output, mean, inverse] = [Layout::Contiguous.empty_like(self.x)?, statistic()?, statistic()?];
        self.run(eps, None, [&mean, &inverse], [Some(&output), None, None])?;
        Ok([output, mean, inverse].map(Some).into())
    }

    fn backward(&self, args: &Args) -> Result<Outputs> {
        let ([weight, bias], mut gradients) = (self.models_of_gradients(), [const { None }; 3]);
        for ((gradient, model), is_asked) in
            gradients.iter_mut().zip([Some(self.x), weight, bias]).zip(output_mask(args)?)
        {
            *gradient =
                model.filter(|_| is_asked).map(|model| Layout::Contiguous.empty_like(model)).transpose()?;
        }
        let (grad, statistics) = (args.tensor("grad_out")?, [args.tensor("mean")?, args.tensor("rstd")?]);
        self.run(0.0, Some(grad), statistics, gradients.each_ref().map(Option::as_ref))?;
        Ok(gradients.into())
    }
}
