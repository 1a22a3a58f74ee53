//! Declarations of the bridge's functions. Each is described where it is defined, in `csrc/bridge`.

use std::ffi::{c_char, c_void};

use torch_sys::C_tensor;

use super::Status;
pub(crate) use super::abi::bridge::*;
use super::abi::launch::{Module, ModuleLaunch, Target};

/// A C++ object that Rust only points to.
pub(crate) type Handle = *mut c_void;

impl From<&[usize]> for Indices {
    fn from(indices: &[usize]) -> Self {
        Self { first: indices.as_ptr(), count: indices.len() }
    }
}

unsafe extern "C" {
    pub fn tch_ops_error_new(text: *const u8, length: usize) -> Status;
    pub fn tch_ops_error_free(error: *mut c_char);

    pub safe fn tch_ops_stack_new(capacity: usize) -> *mut c_void;
    pub fn tch_ops_stack_free(stack: *mut c_void);
    pub fn tch_ops_stack_length(stack: *const c_void) -> usize;
    pub fn tch_ops_stack_truncate(stack: *mut c_void, length: usize);
    pub fn tch_ops_stack_push(stack: *mut c_void, value: &RawValue) -> Status;
    pub fn tch_ops_stack_read(
        stack: *const c_void,
        index: usize,
        element: i64,
        value: &mut RawValue,
    ) -> Status;
    pub fn tch_ops_size_free(size: Handle);
    pub fn tch_ops_size_apply(
        operation: u8,
        left: &RawValue,
        right: &RawValue,
        result: &mut RawValue,
    ) -> Status;
    pub fn tch_ops_size_describe(size: Handle, text: &mut *mut c_char) -> Status;
    pub fn tch_ops_tensor_extents(
        tensor: *const C_tensor,
        strides: bool,
        values: *mut RawValue,
        rank: usize,
    ) -> Status;
    fn tch_ops_tensor_on_meta(like: *const C_tensor, result: &mut *mut C_tensor) -> Status;
    fn tch_ops_tensor_is_same(a: *const C_tensor, b: *const C_tensor) -> bool;
    pub fn tch_ops_tensor_empty(
        like: *const C_tensor,
        kind: i32,
        sizes: *const RawValue,
        strides: *const RawValue,
        rank: usize,
        result: &mut *mut C_tensor,
    ) -> Status;

    pub fn tch_ops_operator_register(
        schema: *const c_char,
        cast: Cast,
        composite: bool,
        table: &'static OperatorTable,
        definition: *const c_void,
        is_new: &mut bool,
    ) -> Status;
    pub fn tch_ops_operator_find(
        name: *const c_char,
        overload: *const c_char,
        op: &mut Handle,
        names: *mut c_void,
    ) -> Status;
    pub fn tch_ops_operator_free(op: Handle);
    pub fn tch_ops_operator_complete(op: Handle, stack: *mut c_void) -> Status;
    pub fn tch_ops_operator_call(op: Handle, stack: *mut c_void) -> Status;

    pub fn tch_ops_command_register(
        schema: *const c_char,
        run: extern "C" fn(*const c_void, *mut c_void) -> Status,
        command: *const c_void,
    ) -> Status;

    pub fn tch_ops_override_register(
        op: Handle,
        device: Stage,
        serve: extern "C" fn(*const c_void, *mut c_void, *const c_void, &mut bool) -> Status,
        state: *const c_void,
    ) -> Status;
    pub fn tch_ops_override_call_original(original: *const c_void, stack: *mut c_void) -> Status;
    pub fn tch_ops_override_signature(
        original: *const c_void,
        stack: *const c_void,
        words: *mut i64,
        length: &mut usize,
    ) -> Status;
    fn tch_ops_tensor_suggests_channels_last(tensor: *const C_tensor, suggests: &mut bool) -> Status;
    fn tch_ops_cudnn_reserve_bytes(x: *const C_tensor, bytes: &mut usize) -> Status;

    pub fn tch_ops_script_load(
        path: *const c_char,
        gpu: i32,
        kind: i32,
        channels_last: bool,
        module: &mut Handle,
        has_state: &mut bool,
    ) -> Status;
    pub fn tch_ops_script_rewrite(
        module: Handle,
        pattern: *const c_char,
        replacement: *const c_char,
        result: *const c_char,
        count: &mut i64,
    ) -> Status;
    pub fn tch_ops_script_run(module: Handle, stack: *mut c_void) -> Status;
    pub fn tch_ops_script_free(module: Handle);

    pub fn tch_ops_function_apply(state: *mut c_void, table: &FunctionTable, stack: *mut c_void) -> Status;
    pub fn tch_ops_run_backward(stack: *mut c_void, keep_graph: bool, create_graph: bool) -> Status;
    pub safe fn tch_ops_backward_threads_swap(enabled: bool) -> bool;
    pub safe fn tch_ops_is_tracing() -> bool;
    pub safe fn tch_ops_is_grad_enabled() -> bool;

    fn tch_ops_gradient_set(variable: *const C_tensor, gradient: *const C_tensor) -> Status;
    fn tch_ops_gradient_hook(
        variable: *const C_tensor,
        run: extern "C" fn(*const c_void) -> Status,
        drop: extern "C" fn(*mut c_void),
        state: *mut c_void,
    ) -> Status;
    fn tch_ops_generator_swap(gpu: i32, next: *const C_tensor, state: &mut *mut C_tensor) -> Status;

    pub safe fn tch_ops_keep_libtorch_cuda();
    pub safe fn tch_ops_check_libtorch() -> Status;
    pub fn tch_ops_on_threads(
        most: i64,
        work: extern "C" fn(*const c_void) -> Status,
        state: *const c_void,
    ) -> Status;
    pub safe fn tch_ops_autocast_swap(cuda: bool, entering: bool, state: &mut AutocastState) -> Status;
    pub safe fn tch_ops_tf32_get(matmul: &mut bool, convolution: &mut bool) -> Status;
    pub safe fn tch_ops_tf32_set(matmul: bool, convolution: bool) -> Status;
}

#[cfg(not(cuda))]
pub(crate) fn built_without_cuda() -> Status {
    Status::failure(&crate::Error::new(concat!("tch-ops was built without CUDA: ", env!("TCH_OPS_NO_CUDA"))))
}

/// Declares functions that exist only in a CUDA build; in any other, each says how to get one.
macro_rules! cuda_functions {
    ($($(#[link_name = $symbol:expr])? fn $name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[cfg(cuda)]
        unsafe extern "C" {
            $(#[link_name = $symbol])?
            pub(crate) fn $name($($argument: $type),*) -> $crate::sys::Status;
        }
        #[cfg(not(cuda))]
        pub(crate) unsafe extern "C" fn $name($(_: $type),*) -> $crate::sys::Status {
            $crate::sys::ffi::built_without_cuda()
        }
    )*};
}
pub(crate) use cuda_functions;

cuda_functions! {
    fn tch_ops_device_prepare(device: i64);
    fn tch_ops_device_enter(device: &mut i32);
    fn tch_ops_device_restore(device: i32);
    fn tch_ops_stream_current(device: i32, stream: &mut StreamId);
    fn tch_ops_stream_pooled(device: i32, high_priority: bool, stream: &mut StreamId);
    fn tch_ops_stream_create(device: i32, stream: &mut StreamId);
    fn tch_ops_stream_make_current(stream: StreamId);
    fn tch_ops_stream_handle(stream: StreamId, handle: &mut Handle);
    fn tch_ops_stream_synchronize(stream: StreamId);
    fn tch_ops_stream_is_done(stream: StreamId, done: &mut bool);
    fn tch_ops_stream_record_tensor(stream: StreamId, tensor: *const C_tensor);
    fn tch_ops_event_record(stream: StreamId, timed: bool, event: &mut Handle);
    fn tch_ops_event_free(event: Handle);
    fn tch_ops_event_block(event: Handle, stream: StreamId);
    fn tch_ops_event_synchronize(event: Handle);
    fn tch_ops_event_is_done(event: Handle, done: &mut bool);
    fn tch_ops_event_milliseconds(start: Handle, end: Handle, milliseconds: &mut f32);
    fn tch_ops_memory_stats(device: i32, stats: &mut AllocatorStats);
    fn tch_ops_memory_reset_peak(device: i32);
    fn tch_ops_memory_empty_cache();
    fn tch_ops_memory_free(bytes: &mut usize);
    fn tch_ops_group_join(rendezvous: &Rendezvous, group: &mut Handle);
    fn tch_ops_group_start(group: Handle, tensor: *const C_tensor, averages: bool, work: &mut Handle);
    fn tch_ops_group_has_failed(group: Handle, has_failed: &mut bool);
    fn tch_ops_group_abort(group: Handle);
    fn tch_ops_group_free(group: Handle);
    fn tch_ops_work_wait(work: Handle);
    fn tch_ops_work_free(work: Handle);
    fn tch_ops_graph_begin(graph: &mut Handle);
    fn tch_ops_graph_end(graph: Handle);
    fn tch_ops_graph_replay(graph: Handle);
    fn tch_ops_graph_free(graph: Handle);
    fn tch_ops_describe_card(target: &mut Target);
    fn tch_ops_device_capability(device: i32, major: &mut i32, minor: &mut i32);
    fn tch_ops_module_load(cubin: *const u8, name: *const c_char, device: i32, module: &mut Module);
    fn tch_ops_module_parameter_size(module: &Module, index: usize, size: &mut i64);
    fn tch_ops_module_launch(module: &Module, launch: &ModuleLaunch, is_captured: &mut bool);
    fn tch_ops_module_unload(module: &Module);
    fn tch_ops_for_each_kernel(visit: extern "C" fn(*mut c_void, *const c_char), state: *mut c_void);
    fn tch_ops_report_launch(name: *const c_char, tensors: *const c_void);
}

/// libtorch's number for a type, which tch keeps private.
pub(crate) fn kind_code(kind: tch::Kind) -> crate::Result<i32> {
    use tch::Kind::*;
    Ok(match kind {
        Uint8 => 0,
        Int8 => 1,
        Int16 => 2,
        Int => 3,
        Int64 => 4,
        Half => 5,
        Float => 6,
        Double => 7,
        ComplexHalf => 8,
        ComplexFloat => 9,
        ComplexDouble => 10,
        Bool => 11,
        BFloat16 => 15,
        other => return Err(crate::Error::new(format_args!("the type {other:?} is not supported"))),
    })
}

/// Whether the two are one tensor to autograd, not merely views of the same data.
pub(crate) fn is_same_tensor(a: &tch::Tensor, b: &tch::Tensor) -> bool {
    // SAFETY: both tensors are live.
    unsafe { tch_ops_tensor_is_same(a.as_ptr(), b.as_ptr()) }
}

/// A tensor of the same sizes, strides and type on the Meta device, which tch cannot name.
pub(crate) fn on_meta(like: &tch::Tensor) -> crate::Result<tch::Tensor> {
    let mut result = std::ptr::null_mut();
    // SAFETY: the tensor is live, and the result is ours to free.
    unsafe {
        tch_ops_tensor_on_meta(like.as_ptr(), &mut result).check().map(|()| tch::Tensor::from_ptr(result))
    }
}

/// `None` takes the gradient away.
pub(crate) fn set_gradient(variable: &tch::Tensor, gradient: Option<&tch::Tensor>) -> crate::Result<()> {
    // SAFETY: the tensors are live.
    unsafe { tch_ops_gradient_set(variable.as_ptr(), gradient.map_or(std::ptr::null(), |g| g.as_ptr())) }
        .check()
}

/// Calls `hook` after each addition to the variable's gradient, in place of any earlier hook.
pub(crate) fn after_gradient<F>(variable: &tch::Tensor, hook: F) -> crate::Result<()>
where
    F: Fn() -> crate::Result<()> + Send + Sync + 'static,
{
    extern "C" fn run<F: Fn() -> crate::Result<()>>(state: *const c_void) -> Status {
        // SAFETY: `state` is the box made below, which lives until `free`.
        Status::of("averaging gradients", unsafe { &*state.cast::<F>() })
    }
    extern "C" fn free<F>(state: *mut c_void) {
        // SAFETY: `state` is the box made below, which the bridge drops once.
        drop(unsafe { Box::from_raw(state.cast::<F>()) });
    }
    // SAFETY: the variable is live, and both functions read the state as an `F`.
    unsafe {
        tch_ops_gradient_hook(variable.as_ptr(), run::<F>, free::<F>, Box::into_raw(Box::new(hook)).cast())
    }
    .check()
}

/// The state of a device's default random generator, which then becomes `next` if that is given.
pub(crate) fn swap_generator(device: tch::Device, next: Option<&tch::Tensor>) -> crate::Result<tch::Tensor> {
    let gpu = if let tch::Device::Cuda(index) = device { index as i32 } else { -1 };
    let (next, mut state) = (next.map_or(std::ptr::null(), |next| next.as_ptr()), std::ptr::null_mut());
    // SAFETY: `next` is live or null, libtorch checks the device, and the state is ours to free.
    unsafe { tch_ops_generator_swap(gpu, next, &mut state).check().map(|()| tch::Tensor::from_ptr(state)) }
}

pub(crate) fn suggests_channels_last(tensor: &tch::Tensor) -> crate::Result<bool> {
    let mut suggests = false;
    // SAFETY: the tensor is live.
    unsafe { tch_ops_tensor_suggests_channels_last(tensor.as_ptr(), &mut suggests) }
        .check()
        .map(|()| suggests)
}

pub(crate) fn cudnn_reserve_bytes(x: &tch::Tensor) -> crate::Result<usize> {
    let mut bytes = 0;
    // SAFETY: the tensor is live.
    unsafe { tch_ops_cudnn_reserve_bytes(x.as_ptr(), &mut bytes) }.check().map(|()| bytes)
}
