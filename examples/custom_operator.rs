//! An operator written in Rust, as a library for Python:
//!
//! ```python
//! torch.ops.load_library("target/release/examples/libcustom_operator.so")
//! torch.ops.my_ops.cube(torch.randn(3))
//! ```

use tch::Tensor;
use tch_ops::Result;
use tch_ops::dispatch::{Args, Backward, Operator, empty, register, shape};

struct Cube;

impl Operator for Cube {
    const SCHEMA: &str = "my_ops::cube(Tensor x) -> Tensor";

    fn outputs(args: &Args) -> Result<Vec<Tensor>> {
        let x = args.tensor("x")?;
        Ok(vec![empty(x, &shape(x)?, x.f_kind()?)?])
    }

    fn cpu(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Ok(outputs[0].f_copy_(&args.tensor("x")?.f_pow_tensor_scalar(3)?)?)
    }

    fn cuda(args: &Args, outputs: &mut [Tensor]) -> Result<()> {
        Self::cpu(args, outputs)
    }

    fn backward(pass: &mut Backward) -> Result<()> {
        let gradient = pass.grad(0)? * pass.args().tensor("x")?.square() * 3.0;
        pass.set("x", gradient)
    }
}

extern "C" fn on_load() {
    if let Err(error) = register::<Cube>() {
        eprintln!("{error}");
    }
}

// SAFETY: the loader calls what is in this section as C functions, after libtorch has set itself up.
#[unsafe(link_section = ".init_array")]
#[used]
static ON_LOAD: extern "C" fn() = on_load;
