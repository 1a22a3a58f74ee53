//! What is rewritten in a TorchScript model: convolutions with their residuals and activations, and elementwise chains.

use super::routed_conv;
use super::routed_map::{self, CHAINS, Chain};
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

const ADDITIONS: [Option<&str>; 3] =
    [Some("aten::add(%conv, %residual, %is_1)"), Some("aten::add(%residual, %conv, %is_1)"), None];

const ARGUMENTS: &str = "%x, %weight, %bias, %stride, %padding, %dilation, %groups";
const INPUTS: &str = "%x : Tensor, %weight : Tensor, %bias : Tensor?, %stride : int[], %padding : int[], %dilation : int[], %groups : int";

/// Each form that was found, and how often.
pub type Found = Vec<(String, usize)>;

/// Unless `all`, it takes only the convolutions that the rule can judge.
pub fn rewrite(module: &mut ScriptModule, all: bool) -> Result<Found> {
    let mut found = vec![];
    // A residual costs less in a convolution's epilogue, so those go first.
    rewrite_convolutions(module, all, &mut found)?;
    for chain in &CHAINS {
        let count = rewrite_chain(module, chain, true)? + rewrite_chain(module, chain, false)?;
        found.extend((count > 0).then(|| (chain.name.into(), count)));
    }
    Ok(found)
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

fn rewrite_convolutions(module: &mut ScriptModule, all: bool, found: &mut Found) -> Result<()> {
    let forms = ADDITIONS.into_iter().flat_map(|addition| ENDINGS.map(|ending| (addition, ending)));
    for ((addition, (activation, constants, ending)), rank) in
        forms.flat_map(|form| [1, 2, 3].map(|rank| (form, rank)))
    {
        if !all && rank != routed_conv::JUDGED_RANK {
            continue;
        }
        let (operands, residual, term) = match addition {
            Some(_) => (", %residual : Tensor, %is_1 : Scalar", "%residual", " + residual"),
            None => ("", "%absent", ""),
        };
        let header = format!("graph({INPUTS}{operands}{constants}):\n");
        let (mut pattern, mut last) =
            (format!("{header}  %conv = aten::conv{rank}d({ARGUMENTS})\n"), "%conv");
        for (name, call) in [("%sum", addition), ("%y", ending)] {
            if let Some(call) = call {
                pattern += &format!("  {name} = {}\n", call.replace("%sum", last));
                last = name;
            }
        }
        let replacement = format!(
            "{header}  %absent : NoneType = prim::Constant()\n  %name : str = prim::Constant[value=\"{activation}\"]()\n  \
             %y : Tensor = {}({ARGUMENTS}, {residual}, %name)\n  return (%y)",
            routed_conv::NAME
        );
        let count =
            module.rewrite(&format!("{pattern}  return ({last})"), &replacement, routed_conv::NAME)?;
        let form =
            format!("conv{rank}d{term}{}", ending.map_or(String::new(), |_| format!(" + {activation}")));
        match found.iter_mut().find(|(known, _)| *known == form) {
            Some((_, total)) => *total += count,
            None if count > 0 => found.push((form, count)),
            None => {}
        }
    }
    Ok(())
}
