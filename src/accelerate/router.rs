//! Decides who serves each call of a routed operator, and remembers it.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::OnceLock;

use tch::Tensor;

use super::mode::{self, Acceleration};
use super::report::{self, Counter, ReportRow};
use super::routes::{self, Pass, Route, card_of, enter_device};
use super::rule::{self, Problem};
use crate::dispatch::{Args, Intercepted, Outputs, Override, register_override};
use crate::inspect::Gpu;
use crate::sys::abi::launch::Card;
use crate::sys::ffi::Stage;
use crate::{Error, Result};

/// How many signatures a thread remembers. A network has a few hundred for each input size.
const MOST_CACHED: usize = 8192;
/// The most words of a signature. The backward pass of a 3D batch norm has about 50.
const LONGEST_SIGNATURE: usize = 96;

static ON_CPU: OnceLock<Result<()>> = OnceLock::new();

fn install_on(device: Stage) -> Result<()> {
    routes::ALL.iter().try_for_each(|route| register_override(route.operator, device, route))
}

/// Once. Until then libtorch's table is untouched.
pub fn install() -> Result<()> {
    static INSTALLED: OnceLock<Result<()>> = OnceLock::new();
    INSTALLED.get_or_init(|| install_on(Stage::Cuda)).clone()
}

pub fn install_on_cpu() -> Result<()> {
    ON_CPU.get_or_init(|| install_on(Stage::Cpu)).clone()
}

/// What is done with the calls of one signature.
struct Decision {
    /// The passes that our kernels serve.
    ours: Vec<Pass>,
    /// One for each pass of the call.
    counters: Vec<Counter>,
}

thread_local! {
    static DECISIONS: RefCell<HashMap<Box<[i64]>, Rc<Decision>>> = RefCell::default();
    /// What our own code asks of libtorch is not routed again.
    static IS_SERVING: Cell<bool> = const { Cell::new(false) };
}

/// Routes on the CPU decide as for an H100.
pub fn deciding_card(x: &Tensor) -> Result<Card> {
    match x.device().is_cuda() {
        true => card_of(x).inspect_err(|error| mode::warn_of_missing_kernels(error)),
        false => ON_CPU.get().map(|_| Gpu::H100.card()).ok_or_else(|| Error::new("it is not on a GPU")),
    }
}

impl Route {
    fn problem_of(&self, args: &Args, pass: Pass) -> Result<(Problem, Card)> {
        args.check_one_device(false)?;
        let x = args.tensor(self.input)?;
        let (card, _device) = (deciding_card(x)?, enter_device(x)?);
        Ok(((self.problem)(args, pass, &card)?, card))
    }

    fn decide(&self, args: &Args, mode: Acceleration) -> Result<Decision> {
        let (layer, mut decision) = ((self.layer)(args)?, Decision { ours: vec![], counters: vec![] });
        for pass in (self.passes)(args)? {
            let row = match self.problem_of(args, pass) {
                Err(obstacle) => ReportRow::new(&layer, pass, false, obstacle),
                Ok((problem, card)) => {
                    let (is_ours, reason) = match mode {
                        Acceleration::Always => (true, format!("{}: the mode is always", problem.family)),
                        _ => rule::judge(&problem, pass, &card),
                    };
                    ReportRow::new(&layer, pass, is_ours, reason).about(&problem)
                }
            };
            decision.ours.extend(row.is_ours.then_some(pass));
            decision.counters.push(report::counter(row));
        }
        Ok(decision)
    }

    fn decision(&'static self, call: &Intercepted, mode: Acceleration) -> Option<Rc<Decision>> {
        // A reset of the report retires the decisions' counters.
        let own = [std::ptr::from_ref(self).addr() as i64, mode as i64, report::generation()];
        let mut words = [0; LONGEST_SIGNATURE];
        words[..own.len()].copy_from_slice(&own);
        let length = own.len() + call.signature(&mut words[own.len()..])?.len();
        let key = &words[..length];
        // A thread's storage is gone while it exits.
        if let Some(known) = DECISIONS.try_with(|known| known.borrow().get(key).cloned()).ok()? {
            return Some(known);
        }
        let decision = Rc::new(self.decide(&call.args().ok()?, mode).ok()?);
        DECISIONS.with_borrow_mut(|known| {
            if known.len() >= MOST_CACHED {
                known.clear();
            }
            known.insert(key.into(), decision.clone())
        });
        Some(decision)
    }

    fn run(&self, call: &Intercepted, ours: &[Pass]) -> Result<Outputs> {
        let args = call.args()?;
        let _device = enter_device(args.tensor(self.input)?)?;
        IS_SERVING.set(true);
        let outputs = crate::sys::without_panic(|| (self.serve)(call, &args, ours));
        IS_SERVING.set(false);
        outputs
    }

    fn report_failure(&self, call: &Intercepted, error: &Error) -> Result<()> {
        let args = call.args()?;
        // Later sentences hold figures, such as the free memory, that would make each failure a row of its own.
        let cause = error.to_string().split(". ").next().map(String::from).unwrap_or_default();
        for pass in (self.passes)(&args)? {
            let reason = format_args!("our kernel failed: {cause}");
            report::counter(ReportRow::new(&(self.layer)(&args)?, pass, false, reason)).count();
        }
        Ok(())
    }
}

impl Override for Route {
    /// Any failure leaves the call to libtorch, so that a program sees only libtorch's own errors.
    fn serve(&'static self, call: &Intercepted) -> Option<Outputs> {
        let mode = mode::get();
        if mode == Acceleration::Off || IS_SERVING.get() {
            return None;
        }
        let decision = self.decision(call, mode)?;
        let outputs = (!decision.ours.is_empty()).then(|| self.run(call, &decision.ours)).transpose();
        match &outputs {
            Ok(_) => decision.counters.iter().for_each(Counter::count),
            Err(error) => self.report_failure(call, error).ok()?,
        }
        outputs.ok()?
    }
}
