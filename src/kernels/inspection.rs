//! Watches and steers this thread's choices of kernels. `crate::inspect` is its public face.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_void};
use std::fmt;

use crate::cuda::Tf32;
use crate::sys::abi::launch::Card;
use crate::sys::ffi;

/// One problem, and the config that ran it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Choice {
    problem: String,
    configs: Vec<(String, &'static str)>,
    refused: Vec<(&'static str, &'static str)>,
    forced: Option<usize>,
}

impl Choice {
    pub(super) fn new(
        problem: String,
        configs: Vec<(String, &'static str)>,
        refused: Vec<(&'static str, &'static str)>,
    ) -> Self {
        Self { problem, configs, refused, forced: None }
    }

    /// The problem, in words.
    pub fn problem(&self) -> &str {
        &self.problem
    }

    /// The name of the config that ran.
    pub fn config(&self) -> &str {
        &self.configs[self.forced.unwrap_or(0)].0
    }

    /// Why that one.
    pub fn reason(&self) -> &str {
        if self.forced.is_some() { "it was forced" } else { self.configs[0].1 }
    }

    /// Whether [`Inspector::force`](crate::inspect::Inspector::force) chose it.
    pub fn is_forced(&self) -> bool {
        self.forced.is_some()
    }

    /// The names of all configs that can run the problem, best first.
    pub fn configs(&self) -> impl Iterator<Item = &str> {
        self.configs.iter().map(|(name, _)| name.as_str())
    }

    /// The config of this name, or else the best whose name starts with its words.
    fn find(&self, wanted: &str) -> Option<usize> {
        let continues = |name: &str| name.strip_prefix(wanted).is_some_and(|rest| rest.starts_with(' '));
        self.configs().position(|name| name == wanted).or_else(|| self.configs().position(continues))
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (problem, config, count) = (&self.problem, self.config(), self.configs.len());
        write!(f, "{problem}\n  chose `{config}`, of {count}: {}", self.reason())?;
        self.refused.iter().try_for_each(|(kernel, need)| write!(f, "\n  `{kernel}` needs {need}"))
    }
}

#[derive(Debug, Clone)]
pub enum Step {
    Choice(Choice),
    Launch(String),
}

#[derive(Default)]
pub struct Inspection {
    /// Each name, and whether it has served.
    pub forced: Vec<(String, bool)>,
    pub simulated: Option<(Card, Tf32)>,
    pub steps: Vec<Step>,
}

// The innermost is the last.
thread_local!(static INSPECTIONS: RefCell<Vec<Inspection>> = const { RefCell::new(Vec::new()) });

impl Inspection {
    /// Backward passes run on this thread meanwhile, and so are inspected too.
    pub fn during<T>(&mut self, work: impl FnOnce() -> T) -> T {
        struct Guard<'a>(&'a mut Inspection, bool);
        impl Drop for Guard<'_> {
            fn drop(&mut self) {
                *self.0 = INSPECTIONS.with_borrow_mut(Vec::pop).unwrap_or_default();
                ffi::tch_ops_backward_threads_swap(self.1);
            }
        }
        INSPECTIONS.with_borrow_mut(|all| all.push(std::mem::take(self)));
        let _guard = Guard(self, ffi::tch_ops_backward_threads_swap(false));
        work()
    }
}

pub fn is_active() -> bool {
    INSPECTIONS.with_borrow(|all| !all.is_empty())
}

pub fn simulated() -> Option<(Card, Tf32)> {
    INSPECTIONS.with_borrow(|all| all.iter().rev().find_map(|inspection| inspection.simulated))
}

fn record(step: Step) {
    INSPECTIONS
        .with_borrow_mut(|all| all.iter_mut().for_each(|inspection| inspection.steps.push(step.clone())));
}

/// Records the choice, and returns the index of the config that is to run.
pub(super) fn decide(mut choice: Choice) -> usize {
    choice.forced = INSPECTIONS.with_borrow_mut(|all| {
        let mut forced = all.iter_mut().rev().flat_map(|inspection| &mut inspection.forced);
        forced.find_map(|(name, has_served)| choice.find(name).inspect(|_| *has_served = true))
    });
    let index = choice.forced.unwrap_or(0);
    if !choice.configs.is_empty() {
        record(Step::Choice(choice));
    }
    index
}

pub(super) fn record_launch(kernel: impl FnOnce() -> String) {
    if is_active() {
        record(Step::Launch(kernel()));
    }
}

/// `gemm::wgmma_kernel<float, 128, 256>`, from the `__PRETTY_FUNCTION__` of a template over that kernel.
///
/// # Safety
/// `pretty` is a C string.
unsafe fn kernel_name(pretty: *const c_char) -> String {
    // SAFETY: the caller vouches for it.
    let pretty = unsafe { CStr::from_ptr(pretty) }.to_string_lossy();
    let name = pretty
        .split_once(" = ")
        .map_or(&*pretty, |(_, name)| name)
        .trim_end_matches(']')
        .replace("tch_ops::", "");
    // Each compiler has its own spelling of an anonymous namespace.
    let parts = name.split("::").filter(|part| {
        !["_GLOBAL__", "{anonymous", "(anonymous"].iter().any(|start| part.starts_with(start))
    });
    parts.collect::<Vec<_>>().join("::").replace(" >", ">")
}

pub(super) extern "C" fn observe_launch(kernel: *const c_char) {
    // SAFETY: a launcher gives its kernel's name.
    record_launch(|| unsafe { kernel_name(kernel) });
}

pub fn compiled_kernels() -> Vec<String> {
    extern "C" fn visit(names: *mut c_void, kernel: *const c_char) {
        // SAFETY: `names` is the vector below, and `kernel` a kernel's name.
        unsafe { (*names.cast::<Vec<String>>()).push(kernel_name(kernel)) }
    }
    let mut names = Vec::<String>::new();
    // SAFETY: the vector outlives the call. That fails only in a build without kernels.
    let _ = unsafe { ffi::tch_ops_for_each_kernel(visit, (&raw mut names).cast()) }.check();
    names.sort();
    names
}
