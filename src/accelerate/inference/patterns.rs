//! What is rewritten in a TorchScript model: convolutions and norms with their residuals and activations, means, and
//! elementwise chains.

use super::routed_map::{self, CHAINS, Chain};
use super::{routed_conv, routed_conv_norm, routed_mean, routed_norm};
use crate::dispatch::ScriptModule;
use crate::{Activation, Result};

/// How a graph spells each activation: the pattern's inputs that it adds, and its call on `%sum`. Those that end a
/// longer pattern come first.
const ENDINGS: [(Activation, &str, Option<&str>); 7] = [
    (Activation::Relu, "", Some("aten::relu(%sum)")),
    (Activation::Relu6, "", Some("aten::relu6(%sum)")),
    (Activation::Relu6, ", %is_0 : Scalar, %is_6 : Scalar", Some("aten::hardtanh(%sum, %is_0, %is_6)")),
    (Activation::Silu, "", Some("aten::silu(%sum)")),
    (Activation::Gelu, ", %is_none : str", Some("aten::gelu(%sum, %is_none)")),
    (Activation::Hardswish, "", Some("aten::hardswish(%sum)")),
    (Activation::None, "", None),
];

/// The same for a residual, with whether it is the first term.
const ADDITIONS: [(Option<&str>, bool); 3] = [
    (Some("aten::add(%sum, %residual, %is_1)"), false),
    (Some("aten::add(%residual, %sum, %is_1)"), true),
    (None, false),
];

/// One of libtorch's operators, and the routed one that also takes over what follows it.
struct Producer {
    name: &'static str,
    /// The arguments of libtorch's, with their types.
    inputs: &'static str,
    routed: &'static str,
    /// The routed one's arguments before the residual.
    arguments: &'static str,
    /// Whether it is rewritten with a residual, and with an activation.
    takes: fn(bool, bool) -> bool,
}

const fn convolution(name: &'static str) -> Producer {
    Producer {
        name,
        inputs: "%x : Tensor, %weight : Tensor, %bias : Tensor?, %stride : int[], %padding : int[], %dilation : int[], %groups : int",
        routed: routed_conv::NAME,
        arguments: "%x, %weight, %bias, %stride, %padding, %dilation, %groups",
        takes: |_, _| true,
    }
}

const CONVOLUTIONS: [Producer; 3] = [convolution("conv1d"), convolution("conv2d"), convolution("conv3d")];

const NORMS: [Producer; 3] = [
    // Those that follow no convolution, as in DenseNet. `%is_00` is the flag for training.
    Producer {
        name: "batch_norm",
        inputs: "%x : Tensor, %weight : Tensor?, %bias : Tensor?, %mean : Tensor, %var : Tensor, %is_00 : bool, %momentum : float, %eps : float, %cudnn : bool",
        routed: routed_norm::NAME,
        arguments: "%x, %weight, %bias, %eps, %mean, %var, %absent, %absent",
        takes: |adds, activates| adds || activates,
    },
    Producer {
        name: "group_norm",
        inputs: "%x : Tensor, %groups : int, %weight : Tensor?, %bias : Tensor?, %eps : float, %cudnn : bool",
        routed: routed_norm::NAME,
        arguments: "%x, %weight, %bias, %eps, %absent, %absent, %groups, %absent",
        takes: |adds, _| !adds,
    },
    Producer {
        name: "layer_norm",
        inputs: "%x : Tensor, %shape : int[], %weight : Tensor?, %bias : Tensor?, %eps : float, %cudnn : bool",
        routed: routed_norm::NAME,
        arguments: "%x, %weight, %bias, %eps, %absent, %absent, %absent, %shape",
        takes: |adds, activates| !adds && !activates,
    },
];

/// A pattern that has one spelling.
struct Fixed {
    name: &'static str,
    /// With their types.
    inputs: &'static [&'static str],
    /// The last one gives `%y`.
    calls: &'static [&'static str],
    routed: &'static str,
    arguments: &'static str,
}

const FIXED: [Fixed; 3] = [
    Fixed {
        name: "conv2d + layer_norm",
        inputs: &[
            convolution("conv2d").inputs,
            "%order : int[], %shape : int[], %scale : Tensor?, %offset : Tensor?, %eps : float, %cudnn : bool",
        ],
        calls: &[
            "%sums = aten::conv2d(%x, %weight, %bias, %stride, %padding, %dilation, %groups)",
            "%moved = aten::permute(%sums, %order)",
            "%y = aten::layer_norm(%moved, %shape, %scale, %offset, %eps, %cudnn)",
        ],
        routed: routed_conv_norm::NAME,
        arguments: "%x, %weight, %bias, %stride, %padding, %dilation, %groups, %order, %shape, %scale, %offset, %eps",
    },
    Fixed {
        name: "mean",
        inputs: &["%x : Tensor, %dims : int[], %keepdim : bool, %dtype : NoneType"],
        calls: &["%y = aten::mean(%x, %dims, %keepdim, %dtype)"],
        routed: routed_mean::NAME,
        arguments: "%x, %absent, %dims, %keepdim",
    },
    Fixed {
        name: "adaptive_avg_pool2d",
        inputs: &["%x : Tensor, %sides : int[]"],
        calls: &["%y = aten::adaptive_avg_pool2d(%x, %sides)"],
        routed: routed_mean::NAME,
        arguments: "%x, %sides, %absent, %absent",
    },
];

/// Each form that was found, and how often.
pub type Found = Vec<(String, usize)>;

fn tally(found: &mut Found, form: &str, count: usize) {
    match found.iter_mut().find(|(known, _)| known == form) {
        Some((_, total)) => *total += count,
        None if count > 0 => found.push((form.into(), count)),
        None => {}
    }
}

pub fn rewrite(module: &mut ScriptModule) -> Result<Found> {
    let mut found = vec![];
    for fixed in &FIXED {
        tally(&mut found, fixed.name, rewrite_fixed(module, fixed)?);
    }
    // A residual costs less in an epilogue than in a chain, so those go first.
    for producer in CONVOLUTIONS.iter().chain(&NORMS) {
        rewrite_producer(module, producer, &mut found)?;
    }
    for chain in &CHAINS {
        let count = rewrite_chain(module, chain, true)? + rewrite_chain(module, chain, false)?;
        tally(&mut found, chain.name, count);
    }
    Ok(found)
}

fn rewrite_fixed(module: &mut ScriptModule, fixed: &Fixed) -> Result<usize> {
    let Fixed { inputs, calls, routed, arguments, .. } = *fixed;
    let graph =
        |calls: &[&str]| format!("graph({}):\n  {}\n  return (%y)", inputs.join(", "), calls.join("\n  "));
    let replacement =
        graph(&["%absent : NoneType = prim::Constant()", &format!("%y : Tensor = {routed}({arguments})")]);
    module.rewrite(&graph(calls), &replacement, routed)
}

fn rewrite_chain(module: &mut ScriptModule, chain: &Chain, is_inner_first: bool) -> Result<usize> {
    let Chain { name, inner, outer, .. } = *chain;
    let (input, c) = if inner.contains("%c") { (", %c : Tensor", "%c") } else { ("", "%absent") };
    let (factor, alpha) = if outer == "aten::add" { (", %is_1 : Scalar", ", %is_1") } else { ("", "") };
    let header = format!("graph(%a : Tensor, %b : Tensor{input}{factor}):\n");
    let operands = if is_inner_first { "%inner, %a" } else { "%a, %inner" };
    let pattern = format!("{header}  %inner = {inner}\n  %y = {outer}({operands}{alpha})\n  return (%y)");
    let replacement = format!(
        "{header}  %absent : NoneType = prim::Constant()\n  %name : str = prim::Constant[value=\"{name}\"]()\n  \
         %order : bool = prim::Constant[value={}]()\n  %y : Tensor = {}(%name, %a, %b, {c}, %order)\n  return (%y)",
        u8::from(is_inner_first),
        routed_map::NAME
    );
    module.rewrite(&pattern, &replacement, routed_map::NAME)
}

fn rewrite_producer(module: &mut ScriptModule, producer: &Producer, found: &mut Found) -> Result<()> {
    let Producer { name, inputs, routed, arguments, takes } = *producer;
    let names: Vec<_> = inputs.split(", ").filter_map(|input| input.split(' ').next()).collect();
    let forms = ADDITIONS.into_iter().flat_map(|addition| ENDINGS.map(|ending| (addition, ending)));
    for ((addition, is_first), (activation, constants, ending)) in forms {
        if !takes(addition.is_some(), ending.is_some()) {
            continue;
        }
        let (operands, residual, term) = match addition {
            Some(_) => (", %residual : Tensor, %is_1 : Scalar", "%residual", " + residual"),
            None => ("", "%absent", ""),
        };
        let header = format!("graph({inputs}{operands}{constants}):\n");
        let (mut pattern, mut last) =
            (format!("{header}  %own = aten::{name}({})\n", names.join(", ")), "%own");
        for (result, call) in [("%sum", addition), ("%y", ending)] {
            if let Some(call) = call {
                pattern += &format!("  {result} = {}\n", call.replace("%sum", last));
                last = result;
            }
        }
        let replacement = format!(
            "{header}  %absent : NoneType = prim::Constant()\n  %name : str = prim::Constant[value=\"{activation}\"]()\n  \
             %order : bool = prim::Constant[value={}]()\n  \
             %y : Tensor = {routed}({arguments}, {residual}, %order, %name)\n  return (%y)",
            u8::from(is_first)
        );
        let count = module.rewrite(&format!("{pattern}  return ({last})"), &replacement, routed)?;
        let form = format!("{name}{term}{}", ending.map_or(String::new(), |_| format!(" + {activation}")));
        tally(found, &form, count);
    }
    Ok(())
}
