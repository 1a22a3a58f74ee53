//! The rule's verdict on a convolution of a rewritten graph. Its *endings* are the passes that would follow another
//! library's kernel, and that our epilogue takes over: a bias, a residual, an activation.

use super::call::Call;
use super::features::problem;
use crate::accelerate::routes::Pass;
use crate::accelerate::{mode, rule};
use crate::cuda::Tf32;
use crate::ops::conv::check::ConvCall;
use crate::ops::conv_nd::check::ConvNdCall;
use crate::sys::abi::launch::Card;
use crate::{Result, Window};

/// Of the families that `scripts/routing/samples.py` derives, which have these features too.
pub const PREFIX: &str = "fused-";
pub const FEATURES: [&str; 2] = ["endings", "trains"];

/// What surrounds a convolution in its graph.
#[derive(Clone, Copy)]
pub struct Setting {
    pub has_bias: bool,
    pub endings: i64,
    /// Whether its gradients would be ours too.
    pub trains: bool,
}

pub fn is_faster(
    conv: ConvNdCall,
    card: &Card,
    Setting { has_bias, endings, trains }: Setting,
) -> Result<bool> {
    if mode::is_forced_off() {
        return Ok(false);
    }
    let x = conv.x.shallow_clone();
    let call = match conv.slides[..] {
        [down, across] => {
            let planar = ConvCall::new(&x, conv.weight, Window::from([down, across]), Some(conv.groups))?;
            Call::Planar(ConvCall { allows_tf32: Some(Tf32::switches()?.convolution), ..planar })
        }
        _ if conv.is_depthwise() => Call::Depthwise(conv),
        _ => return Ok(false),
    };
    let mut problem = problem(&call, Pass::Forward, card, has_bias, &[&x])?;
    let is_faster_alone = rule::judge(&problem, Pass::Forward, card).0;
    problem.family.insert_str(0, PREFIX);
    problem.features.extend(FEATURES.into_iter().zip([endings.clamp(1, 2), trains.into()]));
    let is_faster_fused = rule::judge(&problem, Pass::Forward, card).0;
    Ok(match (endings, trains) {
        (0, false) => is_faster_alone,
        (0, true) => is_faster_alone && is_faster_fused,
        (_, false) => is_faster_alone || is_faster_fused,
        (_, true) => is_faster_fused,
    })
}
