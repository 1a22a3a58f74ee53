//! The operator trait and its registration.

use std::ffi::c_void;
use std::sync::{Mutex, OnceLock};

use tch::Tensor;

use super::backward::{Backward, Saves};
use super::handle::{Handle, c_string};
use super::{Args, Stack, record};
use crate::sys::Status;
use crate::sys::ffi::{self, Cast, OperatorTable, Stage};
use crate::sys::lock;

use crate::{Error, Result};

/// An operator for libtorch's dispatcher. Once [`register`]ed, Rust, TorchScript and Python can call it.
///
/// All tensors of a call are on one device; the dispatcher's side checks that.
pub trait Operator: 'static {
    /// PyTorch's schema, with a namespace: `my_ops::scale(Tensor x, float factor=2.) -> Tensor`.
    ///
    /// Arguments are tensors, ints, floats, lists of those, bools or strings, each optional or not.
    /// The result is any number of new tensors, or one list of them.
    const SCHEMA: &'static str;

    /// Whether autocast converts the floating tensors to its low type.
    const AUTOCAST: bool = false;

    /// Whether 0-d CPU tensors may stand beside tensors of another device.
    const CPU_SCALARS: bool = false;

    /// Checks the arguments and allocates the outputs with [`empty`](super::empty), for every device.
    ///
    /// On Meta this is all that runs: read sizes with [`shape`](super::shape), and touch no data.
    fn outputs(args: &Args) -> Result<Vec<Tensor>>;

    /// Fills the outputs on the CPU, or replaces them with new tensors of the same shape, type and strides.
    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        let _ = (args, outputs);
        Err(Error::new("not implemented on the CPU"))
    }

    /// As [`cpu`](Self::cpu), on the GPU of the arguments, which is the current device meanwhile.
    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        let _ = (args, outputs);
        Err(Error::new("not implemented on CUDA"))
    }

    /// Which tensors [`backward`](Self::backward) reads. By default, all the arguments.
    fn saves(args: &Args) -> Result<Saves> {
        Ok(args.named_tensors().fold(Saves::nothing(), |saves, (name, _)| saves.argument(name)))
    }

    /// Sets the gradient of each argument that needs one. Written with differentiable operators,
    /// it gives second derivatives too, and `torch.compile` can trace it. For a kernel, implement
    /// [`BackwardKernel`](super::BackwardKernel) instead.
    fn backward(pass: &mut Backward) -> Result<()> {
        let _ = pass;
        Err(Error::new("has no derivative"))
    }
}

type Compute = fn(&Args, &mut [Tensor]) -> Result<()>;

/// An [`Operator`] without its type.
pub(crate) struct Definition {
    schema: &'static str,
    cast: Cast,
    cpu_scalars: bool,
    /// Whether `outputs` is the whole operator, made of other operators that autograd sees.
    is_composite: bool,
    outputs: fn(&Args) -> Result<Vec<Tensor>>,
    cpu: Compute,
    cuda: Compute,
    meta: Compute,
    pub(super) saves: fn(&Args) -> Result<Saves>,
    pub(super) backward: fn(&mut Backward) -> Result<()>,
    handle: OnceLock<Handle>,
}

impl Definition {
    pub const fn of<O: Operator>() -> Self {
        Self {
            schema: O::SCHEMA,
            cast: if O::AUTOCAST { Cast::AllToLow } else { Cast::Never },
            cpu_scalars: O::CPU_SCALARS,
            is_composite: false,
            outputs: O::outputs,
            cpu: O::cpu,
            cuda: O::cuda,
            meta: |_, _| Ok(()),
            saves: O::saves,
            backward: O::backward,
            handle: OnceLock::new(),
        }
    }

    pub const fn with_stages(mut self, cpu: Compute, meta: Compute) -> Self {
        (self.cpu, self.meta) = (cpu, meta);
        self
    }

    pub(super) fn with_schema(self, schema: &'static str) -> Self {
        Self { schema, ..self }
    }

    pub const fn autocast(mut self, cast: Cast) -> Self {
        self.cast = cast;
        self
    }

    pub const fn composite(mut self) -> Self {
        self.is_composite = true;
        self.meta = |_, _| Ok(());
        self
    }

    pub fn name(&self) -> &'static str {
        self.schema.split('(').next().unwrap_or_default().trim()
    }

    pub fn handle(&self) -> Result<&Handle> {
        if let Some(handle) = self.handle.get() {
            return Ok(handle);
        }
        let handle = Handle::find(self.name())?;
        Ok(self.handle.get_or_init(|| handle))
    }

    /// Returns false, and changes nothing, if the same schema is registered already.
    pub fn register(&'static self) -> Result<bool> {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        static TABLE: OperatorTable = OperatorTable {
            run: Some(run),
            record: Some(record::record),
            backward: Some(record::backward),
            drop: Some(record::drop_call),
        };
        let _lock = lock(&ONE_AT_A_TIME);
        let (schema, mut is_new) = (c_string(self.schema)?, false);
        let definition = std::ptr::from_ref(self).cast();
        // SAFETY: the table's functions read the pointer as a `Definition`, and this one lives for ever.
        unsafe {
            ffi::tch_ops_operator_register(
                schema.as_ptr(),
                self.cast,
                self.is_composite,
                &TABLE,
                definition,
                &mut is_new,
            )
        }
        .check()?;
        Ok(is_new)
    }

    pub(super) fn register_new(self) -> Result<Handle> {
        crate::sys::start()?;
        let definition = Box::leak(Box::new(self));
        if !definition.register()? {
            return Err(Error::new(format_args!("{} is already registered", definition.name())));
        }
        Handle::find(definition.name())
    }

    fn run(&'static self, stage: Stage, args: Args) -> Result<Vec<Tensor>> {
        let compute: Compute = match stage {
            Stage::Cpu => self.cpu,
            Stage::Cuda => self.cuda,
            Stage::Meta => self.meta,
        };
        args.check_one_device(self.cpu_scalars)?;
        let mut outputs = (self.outputs)(&args)?;
        compute(&args, &mut outputs)?;
        Ok(outputs)
    }
}

extern "C" fn run(definition: *const c_void, stage: Stage, stack: *mut c_void) -> Status {
    // SAFETY: `register` gave the bridge a static `Definition`, and the stack is lent for this call.
    let (definition, mut stack) = unsafe { (&*definition.cast::<Definition>(), Stack::borrow(stack)) };
    Status::of(definition.name(), || {
        let names = definition.handle()?.argument_names.clone();
        let args = Args { values: stack.take_last(names.len())?, names };
        definition.run(stage, args)?.iter().try_for_each(|output| stack.push_tensor(output))
    })
}

/// Registers an operator for the rest of the process's life. A name that is taken is an error.
pub fn register<O: Operator>() -> Result<Handle> {
    Definition::of::<O>().register_new()
}
