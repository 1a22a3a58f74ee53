//! The operators through which Rust, TorchScript and Python set the mode, read the report and ask the rule.

use std::sync::OnceLock;

use super::routes::conv::fused::{self, Setting};
use super::{mode, report, router};
use crate::Result;
use crate::dispatch::{Command, Value};
use crate::ops::conv_nd::check::ConvNdCall;

fn text(text: impl ToString) -> Result<Option<Value>> {
    Ok(Some(Value::Str(text.to_string())))
}

pub static SET_MODE: Command = Command {
    schema: "tch_ops::set_acceleration(str mode) -> ()",
    run: |args| mode::set(args.str("mode")?.parse()?).map(|()| None),
};

pub static MODE: Command = Command { schema: "tch_ops::acceleration() -> str", run: |_| text(mode::get()) };

static REPORT: Command =
    Command { schema: "tch_ops::acceleration_report() -> str", run: |_| text(report::current()) };

pub static RESET_REPORT: Command = Command {
    schema: "tch_ops::reset_acceleration_report() -> ()",
    run: |_| {
        report::reset();
        Ok(None)
    },
};

pub static ROWS: Command =
    Command { schema: "tch_ops::_acceleration_rows() -> str", run: |_| text(report::current().encode()) };

/// For tests on a machine without a GPU. For the rest of the process, calls on the CPU are decided as on an H100, and
/// served by this crate's CPU paths.
static ROUTE_CPU: Command =
    Command { schema: "tch_ops::_route_cpu() -> ()", run: |_| router::install_on_cpu().map(|()| None) };

/// For the backend of `torch.compile`. `x` and the weight may be on Meta, since `beside` names the device. What we cannot
/// run is not faster.
static IS_CONV_FASTER: Command = Command {
    schema: "tch_ops::_is_conv_faster(Tensor x, Tensor weight, int[] stride, int[] padding, int[] dilation, int groups, \
             bool has_bias, int endings, bool trains, Tensor beside) -> bool",
    run: |args| {
        let setting = Setting {
            has_bias: args.bool("has_bias")?,
            endings: args.int("endings")?,
            trains: args.bool("trains")?,
        };
        let verdict = router::deciding_card(args.tensor("beside")?)
            .and_then(|card| fused::is_faster(ConvNdCall::of(args, false)?, &card, setting));
        Ok(Some(Value::Bool(verdict.unwrap_or(false))))
    },
};

/// For `python -m tch_ops`.
static KERNELS: Command = Command {
    schema: "tch_ops::_kernels() -> str",
    run: |_| {
        let built = crate::build_info();
        text(match built.why_no_cuda {
            Some(reason) => format!("none, since {reason}"),
            None => format!("{}, by nvcc {}", built.architectures.join(" "), built.nvcc.unwrap_or_default()),
        })
    },
};

pub fn register_all() -> Result<()> {
    static ALL: [&Command; 8] =
        [&SET_MODE, &MODE, &REPORT, &RESET_REPORT, &ROWS, &ROUTE_CPU, &IS_CONV_FASTER, &KERNELS];
    static REGISTERED: OnceLock<Result<()>> = OnceLock::new();
    let register =
        || crate::sys::start().and_then(|()| ALL.iter().try_for_each(|command| command.register()));
    REGISTERED.get_or_init(register).clone()
}

/// The command's text, which is empty if it gives none.
pub fn call(command: &Command, arguments: &[Value]) -> Result<String> {
    register_all()?;
    Ok(if let Some(Value::Str(text)) = command.call(arguments)? { text } else { String::new() })
}
