//! The configs of `csrc/kernels/depthwise/rolling.cu`.

use std::fmt;
use std::rc::Rc;

use super::problem::{DepthwiseProblem, SOURCE, TARGET};
use super::{DepthwiseConfig, Kernel};
use crate::kernels::choice::{Configs, Problem};
use crate::kernels::conv::Pass;
use crate::kernels::sizes::{TUNED_SMS, bytes_of, ceil_div, round_up};
use crate::sys::abi::depthwise::Conv;
use crate::sys::abi::depthwise_rolling::{Divisor, Grid, ROLLING_COLUMNS, ROLLING_THREADS, RollingTiling};

/// Of a thread.
fn channels(problem: &DepthwiseProblem) -> i64 {
    4 / bytes_of(problem.kind).min(4)
}

fn needs(problem: &DepthwiseProblem) -> [(bool, &'static str); 4] {
    let kernel = problem.all_axes().map(|axis| axis.kernel);
    let is_flat = problem.is_planar() && [[1, 3, 3], [1, 5, 5], [1, 7, 7]].contains(&kernel);
    let alignment = problem.alignments[SOURCE].min(problem.alignments[TARGET]);
    [
        (is_flat || kernel == [3; 3], "3x3, 5x5, 7x7 or 3x3x3"),
        (
            problem.all_axes().iter().all(|axis| axis.stride == 1 && axis.dilation <= 1 << 12),
            "a stride of 1, and a dilation of at most 4,096",
        ),
        (alignment.vector(problem.kind, problem.groups) >= channels(problem), "halves in aligned pairs"),
        (!problem.is_ended || kernel[1] < 7, "only a bias after 7x7"),
    ]
}

/// The share of its strips' columns that exist.
fn filling(problem: &DepthwiseProblem) -> f64 {
    let (width, phases) = (problem.sides(TARGET)[1], i64::from(problem.axes[1].dilation));
    width as f64 / (phases * round_up(ceil_div(width, phases), ROLLING_COLUMNS)) as f64
}

/// The limits are from timings of random layers. In halves the stencils have smaller tiles, and so more threads.
fn beats(problem: &DepthwiseProblem) -> bool {
    let (least, least_filling) = match (bytes_of(problem.kind), problem.taps()) {
        (2, 9) => (5 << 20, 0.8),
        (2, 25) => (1 << 20, 0.8),
        (_, 27 | 49) => (1 << 20, 0.5),
        _ => (1 << 18, 0.5),
    };
    problem.outputs() >= least && filling(problem) >= least_filling
}

pub fn offer(problem: &DepthwiseProblem, list: &mut Configs<DepthwiseConfig>) {
    if list.can_run("depthwise rolling", needs(problem)) {
        let reasons = [
            "it is unrolled for this kernel, and has enough rows to roll down",
            "it is made for larger layers",
        ];
        list.challenge(config(problem, false), |_| beats(problem), reasons);
    }
}

/// `problem` is that of wgrad if the launch gives both gradients.
fn config(problem: &DepthwiseProblem, gives_both: bool) -> Option<DepthwiseConfig> {
    let ([depth, height, width], taps) = (problem.volume(TARGET), problem.taps());
    let [row_phases, column_phases] = problem.axes.map(|axis| i64::from(axis.dilation));
    let (rows, columns) =
        (ceil_div(height, row_phases), ceil_div(ceil_div(width, column_phases), ROLLING_COLUMNS));
    let strips = [column_phases, columns, depth].into_iter().fold(problem.batch, i64::saturating_mul);
    if strips.saturating_mul(rows * row_phases) > 1 << 30 {
        return None;
    }
    // As the kernel's launch bounds allow.
    let (threads, resident) = match (taps, bytes_of(problem.kind)) {
        (9, 2) if gives_both => (192, 2),
        (9, _) | (25, 4) => (ROLLING_THREADS, 2),
        _ => (ROLLING_THREADS, 1),
    };
    let vectors = problem.groups / channels(problem);
    // A block has whole sectors of each pixel. Few idle threads matter, and where memory bounds it, long runs.
    let narrowness = if taps == 9 { 320 } else { 32 };
    let cost = |&across: &i64| {
        let blocks = ceil_div(vectors, across) * ceil_div(strips, threads / across);
        blocks.max(TUNED_SMS * resident / 4) * (100 + narrowness / across)
    };
    let widths = (1..=4).map(|sectors| vectors.min(8 * sectors));
    let across = widths.min_by_key(cost)?;
    let (groups, down) = (ceil_div(vectors, across), (threads / across).min(strips));
    let steps = ceil_div(strips, down) * row_phases * rows;
    let resident = resident * threads / round_up(across * down, 32);
    let splits = problem.splits(steps, groups, resident, 1);
    let [column_phases, columns, slices, rows, row_phases] =
        [column_phases, columns, depth, rows, row_phases].map(Divisor::new);
    // Along z, y or x, from one tap to the next.
    let bytes = |image, axis: usize| {
        problem.strides(image)[2 + axis]
            * i64::from(problem.all_axes()[axis].dilation)
            * bytes_of(problem.kind)
    };
    let tiling = RollingTiling {
        column_phases,
        columns,
        slices,
        rows,
        row_phases,
        strips: strips as u32,
        steps: steps as u32,
        groups: groups as i32,
        offsets: std::array::from_fn(|column| column as i64 * bytes(SOURCE, 2)),
        source_step: bytes(SOURCE, 1),
        target_step: bytes(TARGET, 1),
        slice_step: bytes(SOURCE, 0),
    };
    let grid = Grid::new(groups * splits, [across, down], across * taps * 4);
    Some(DepthwiseConfig { kernel: Kernel::Rolling(tiling), grid, splits })
}

/// If it can take batch norm's statistics: the most results of a channel that one thread adds up.
pub fn measured(tiling: &RollingTiling, conv: &Conv, splits: i64) -> Option<i64> {
    (conv.z.kernel * conv.y.kernel <= 5).then(|| ceil_div(tiling.steps.into(), splits) * ROLLING_COLUMNS)
}

/// Dgrad and wgrad of one layer, as the latter's problem.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct BothGradients(DepthwiseProblem);

impl BothGradients {
    /// `None` unless one launch can give both. Its alignments are those of all its images.
    pub fn of(wgrad: DepthwiseProblem) -> Option<Self> {
        let keeps_size = wgrad.axes.iter().all(|axis| axis.padding == axis.dilation);
        let is_rolling = wgrad.is_nhwc() && wgrad.multiplier() == 1 && bytes_of(wgrad.kind) < 8;
        (is_rolling && wgrad.taps() == 9 && keeps_size && needs(&wgrad).iter().all(|need| need.0))
            .then_some(Self(wgrad))
    }
}

impl fmt::Display for BothGradients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; with {}", self.0, Pass::Dgrad)
    }
}

pub enum Backward {
    Together(Rc<DepthwiseConfig>),
    /// Poses each gradient's own problem.
    Apart,
}

impl fmt::Display for Backward {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Together(_) => "depthwise-gradients together",
            Self::Apart => "depthwise-gradients apart",
        })
    }
}

impl Problem for BothGradients {
    type Config = Backward;

    fn configs(&self, list: &mut Configs<Backward>) {
        list.offer([Backward::Apart], "the layer is small");
        let reasons = ["the output's gradient is read once", "it is made for larger layers"];
        list.challenge(
            config(&self.0, true).map(Rc::new).map(Backward::Together),
            |_| self.0.outputs() >= 1 << 18 && filling(&self.0) >= 0.6,
            reasons,
        );
    }
}
