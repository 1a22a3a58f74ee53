//! A frozen TorchScript model, whose graph can be rewritten.

use std::path::Path;
use std::ptr;

use tch::{Device, Kind, Tensor};

use super::{Stack, Value, c_string};
use crate::sys::ffi;
use crate::{Error, Result};

#[derive(Debug)]
pub struct ScriptModule {
    raw: ffi::Handle,
    /// Whether a call changes the model.
    pub has_state: bool,
}

// SAFETY: a TorchScript module belongs to no thread.
unsafe impl Send for ScriptModule {}
// SAFETY: libtorch lets several threads run one module, and a rewrite needs `&mut self`.
unsafe impl Sync for ScriptModule {}

impl ScriptModule {
    /// `channels_last` is for the weights of its convolutions.
    pub fn load(path: &Path, device: Device, kind: Option<Kind>, channels_last: bool) -> Result<Self> {
        let path = c_string(path.to_str().ok_or_else(|| Error::new("its name is not UTF-8"))?)?;
        let gpu = match device {
            Device::Cpu => -1,
            Device::Cuda(index) => index as i32,
            other => return Err(Error::argument("device", "the CPU or a GPU", format_args!("{other:?}"))),
        };
        let (kind, mut raw, mut has_state) = (kind.map_or(Ok(-1), ffi::kind_code)?, ptr::null_mut(), false);
        // SAFETY: the path outlives the call, and the module is ours to free.
        unsafe {
            ffi::tch_ops_script_load(path.as_ptr(), gpu, kind, channels_last, &mut raw, &mut has_state)
        }
        .check()?;
        Ok(Self { raw, has_state })
    }

    /// Replaces each match of `pattern` by `replacement`, which calls `operator` once, and says how many there were.
    pub fn rewrite(&mut self, pattern: &str, replacement: &str, operator: &str) -> Result<usize> {
        let (pattern, replacement, operator) =
            (c_string(pattern)?, c_string(replacement)?, c_string(operator)?);
        let mut count = 0;
        // SAFETY: the module is live and not running, and the texts outlive the call.
        unsafe {
            ffi::tch_ops_script_rewrite(
                self.raw,
                pattern.as_ptr(),
                replacement.as_ptr(),
                operator.as_ptr(),
                &mut count,
            )
        }
        .check()?;
        Ok(count as usize)
    }

    /// Every tensor that `forward` returns, without gradients or autocast.
    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let mut stack = Stack::new();
        inputs.iter().try_for_each(|input| stack.push_tensor(input))?;
        // SAFETY: the module and the stack are live, and libtorch checks the arguments.
        unsafe { ffi::tch_ops_script_run(self.raw, stack.raw()) }.check()?;
        Ok(stack.take_all()?.into_iter().flat_map(Value::into_tensors).collect())
    }
}

impl Drop for ScriptModule {
    fn drop(&mut self) {
        // SAFETY: `load` made the module, and it is freed once.
        unsafe { ffi::tch_ops_script_free(self.raw) }
    }
}
