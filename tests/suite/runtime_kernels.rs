//! Kernels compiled at run time.

use rstest::rstest;
use tch::{CModule, Kind, Tensor};
use tch_ops::Result;
use tch_ops::cuda::{Graph, Grid, KernelArg, KernelSource, Stream};

use crate::support::{
    CPU, CUDA, KINDS, as_f64, assert_close, assert_error, in_own_process, keep_gpu_busy, leaf, own_gpu,
    random, share_gpu, values,
};

const AXPY: &str = r#"
extern "C" __global__ void axpy(scalar_t* out, const scalar_t* x, const scalar_t* y, float a, int64_t count) {
  int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) out[i] = a * x[i] + (y ? acc_t(y[i]) : 0) + OFFSET;
}"#;

fn axpy_source(kind: Kind) -> KernelSource {
    KernelSource::new("axpy", AXPY).element(kind).int("OFFSET", -3)
}

/// `2 x + y - 3`
fn axpy(x: &Tensor, y: Option<&Tensor>) -> Result<Tensor> {
    let out = x.empty_like();
    let arguments = [(&out).into(), x.into(), y.into(), 2f32.into(), x.numel().into()];
    // SAFETY: the tests give contiguous tensors of one size and type.
    unsafe { axpy_source(x.kind()).compile(CUDA)?.launch(Grid::covering(x.numel()), &arguments) }?;
    Ok(out)
}

#[test]
#[cfg_attr(not(cuda), ignore = "needs NVRTC")]
fn every_element_type_and_constant_compiles_without_a_gpu() {
    for kind in KINDS.into_iter().chain([Kind::Int64, Kind::Uint8]) {
        assert!(axpy_source(kind).cubin((9, 0)).unwrap().starts_with(b"\x7fELF"));
    }
    let code = "static_assert(LOW < -9000000000000000000 && sizeof(SMALL) == 4 && SMALL == -7 && FLAG);
                static_assert(TENTH == 0.1 && WHOLE == 2. && HUGE < -1e308); __device__ double kept = NOT;";
    let source = KernelSource::new("k", code).int("LOW", i64::MIN).int("SMALL", -7).bool("FLAG", true);
    let source = source
        .float("TENTH", 0.1)
        .float("WHOLE", 2.0)
        .float("HUGE", f64::NEG_INFINITY)
        .float("NOT", f64::NAN);
    source.cubin((8, 0)).unwrap();
}

#[rstest]
#[cfg_attr(not(cuda), ignore = "needs NVRTC")]
fn cub_libcudacxx_and_the_half_headers_compile(#[values(Kind::Half, Kind::Int64)] kind: Kind) {
    let code = r#"
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cub/block/block_reduce.cuh>
#include <cuda/std/limits>
extern "C" __global__ void total(const scalar_t* x, __half* y, __nv_bfloat16* z, int64_t count) {
  using Reduce = cub::BlockReduce<acc_t, 256>;
  __shared__ Reduce::TempStorage storage;
  float sum = Reduce(storage).Sum(threadIdx.x < count ? acc_t(x[threadIdx.x]) : LOW);
  if (threadIdx.x == 0) *y = __float2half(sum), *z = cuda::std::numeric_limits<float>::max();
}"#;
    KernelSource::new("total", code).element(kind).int("LOW", i64::MIN).cubin((9, 0)).unwrap();
}

#[test]
#[cfg_attr(not(cuda), ignore = "needs NVRTC")]
fn a_header_may_take_int64_t_for_long() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("own.h"), "__device__ long* same(int64_t* p) { return p; }").unwrap();
    let source = KernelSource::new("k", "#include <own.h>").option(format!("-I{}", folder.path().display()));
    source.cubin((9, 0)).unwrap();
}

#[test]
#[cfg_attr(not(cuda), ignore = "needs NVRTC")]
fn a_compile_error_holds_the_log() {
    assert_error(
        KernelSource::new("k", "\n\nint x = missing;").cubin((9, 0)),
        &["k(3)", "\"missing\" is undefined"],
    );
    assert_error(KernelSource::new("k", "").option("--nonsense").cubin((9, 0)), &["nonsense"]);
    assert_error(KernelSource::new("k", "\0").cubin((9, 0)), &["zero byte"]);
    assert_error(KernelSource::new("k", "").int("a b", 1).cubin((9, 0)), &["C identifier"]);
    assert_error(axpy_source(Kind::ComplexFloat).cubin((9, 0)), &["`element`", "ComplexFloat"]);
}

#[test]
fn a_missing_nvrtc_is_an_error() {
    if in_own_process(&[("TCH_OPS_NVRTC_DIR", "tests/fixtures")]) {
        assert_error(
            axpy_source(Kind::Float).cubin((9, 0)),
            &["NVRTC", "was not found", "TCH_OPS_NVRTC_DIR"],
        );
    }
}

#[rstest]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn each_type_computes(#[values(0, 1, 1134)] count: i64) {
    let _gpu = share_gpu();
    for kind in KINDS {
        let [x, y] = [0, 1].map(|seed| random(&[count], seed, kind, CUDA));
        assert_close("with y", &axpy(&x, Some(&y)).unwrap(), &(as_f64(&x) * 2.0 + as_f64(&y) - 3.0));
        assert_close("without", &axpy(&x, None).unwrap(), &(as_f64(&x) * 2.0 - 3.0));
    }
}

#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn kernels_are_cached_by_source_constants_and_type() {
    let _gpu = share_gpu();
    let compile = |source: KernelSource| source.compile(CUDA).unwrap();
    let kernel = std::thread::spawn(move || compile(axpy_source(Kind::Float))).join().unwrap();
    assert_eq!(kernel, compile(axpy_source(Kind::Float)));
    assert_ne!(kernel, compile(axpy_source(Kind::Half)));
    assert_ne!(kernel, compile(axpy_source(Kind::Float).int("OFFSET", 4)));
}

#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn bad_launches_are_refused() {
    let _gpu = share_gpu();
    let x = random(&[4], 0, Kind::Float, CUDA);
    assert_error(axpy(&x, Some(&x.to(CPU))), &["axpy", "`arguments[2]`", "got one on Cpu"]);
    assert_error(axpy(&leaf(&x), None), &["`arguments[1]`", "a tensor that requires one"]);
    assert_error(
        KernelSource::new("other", AXPY).element(Kind::Float).int("OFFSET", 0).compile(CUDA),
        &["no extern", "other"],
    );

    let kernel = axpy_source(Kind::Float).compile(CUDA).unwrap();
    // SAFETY: each launch is refused, or has a count of 0.
    let launch = |grid, count: &[KernelArg]| unsafe {
        kernel.launch(grid, &[&[(&x).into(); 3], &[1f32.into()][..], count].concat())
    };
    let grid = Grid::covering(1);
    assert_error(launch(grid, &[]), &["5 of them", "got 4"]);
    assert_error(launch(grid, &[0i32.into()]), &["`arguments[4]`", "8 bytes", "got 4"]);
    assert_error(launch(Grid { blocks: [1 << 32, 1, 1], ..grid }, &[0i64.into()]), &["`grid`"]);
    assert_error(launch(Grid { threads: [2048, 1, 1], ..grid }, &[0i64.into()]), &["CUDA error"]);
    launch(Grid { shared_bytes: 60_000, ..grid }, &[0i64.into()]).unwrap();
    let mut traced = |t: &[Tensor]| {
        assert_error(axpy(&t[0], None), &["cannot be traced"]);
        vec![t[0].neg()]
    };
    CModule::create_by_tracing("M", "forward", &[x.copy()], &mut traced).unwrap();
    assert_close("after errors", &axpy(&x, None).unwrap(), &(&x * 2.0 - 3.0));
}

#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn a_launch_goes_to_the_current_stream() {
    let _gpu = own_gpu();
    let _side = Stream::pooled(CUDA).unwrap().enter().unwrap();
    let mut x = Tensor::zeros([2], (Kind::Float, CUDA));
    assert_eq!(values(&axpy(&x, None).unwrap()), [-3.0; 2]);
    keep_gpu_busy();
    assert_eq!(values(&axpy(&x.fill_(5.0), None).unwrap()), [7.0; 2]);
}

#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn a_graph_captures_a_launch_and_its_first_compile() {
    let _gpu = own_gpu();
    let [mut x, y] = [1, 10].map(|value| Tensor::full([2], value, (Kind::Int16, CUDA)));
    let (mut graph, out) = Graph::capture(CUDA, || axpy(&x, Some(&y))).unwrap();
    drop(y);
    let _successors: Vec<_> = (0..64).map(|_| x.full_like(99)).collect();
    let _ = x.fill_(4);
    graph.replay().unwrap();
    assert_eq!(values(&out), [15.0; 2]);
}

#[test]
#[cfg_attr(not(cuda), ignore = "needs NVRTC")]
fn nvrtc_is_found_under_the_names_of_pytorchs_zip() {
    assert!(axpy_source(Kind::Float).cubin((9, 0)).unwrap().starts_with(b"\x7fELF"));
    let (folder, maps) = (tempfile::tempdir().unwrap(), std::fs::read_to_string("/proc/self/maps").unwrap());
    for path in
        maps.lines().filter(|line| line.contains("/libnvrtc")).map(|line| &line[line.find('/').unwrap()..])
    {
        let hashed = path.rsplit('/').next().unwrap().replacen(".so", "-b51b459d.so", 1);
        // Each library has several lines.
        let _ = std::os::unix::fs::symlink(path, folder.path().join(hashed));
    }
    in_own_process(&[("TCH_OPS_NVRTC_DIR", folder.path().to_str().unwrap())]);
}
