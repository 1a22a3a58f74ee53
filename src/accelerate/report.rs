//! Who served which layer, and why.

use std::collections::HashMap;
use std::fmt::{self, Display};
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use super::routes::Pass;
use super::rule::Problem;
use crate::sys::lock;
use crate::{Error, Result};

/// A server whose input sizes vary would otherwise grow for ever. Later layers share a row for each pass and side.
const MOST_ROWS: usize = 4096;

/// One pass of one distinct layer. The texts are for people, and change between releases.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ReportRow {
    /// The operator, type, layout and sizes.
    pub layer: String,
    /// `forward`; for a convolution's gradients `dgrad` and `wgrad`; else `backward`.
    pub pass: String,
    /// Whether this crate served it, and not libtorch.
    pub is_ours: bool,
    /// Why.
    pub reason: String,
    /// How often it was called. The replays of a CUDA graph are not counted.
    pub calls: u64,
    /// What the rule saw, for the script that fits it.
    problem: String,
}

impl ReportRow {
    pub(super) fn new(layer: &str, pass: Pass, is_ours: bool, reason: impl Display) -> Self {
        let reason = reason.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
        Self {
            layer: layer.into(),
            pass: pass.name().into(),
            is_ours,
            reason,
            calls: 0,
            problem: String::new(),
        }
    }

    pub(super) fn about(self, problem: &Problem) -> Self {
        Self { problem: problem.to_string(), ..self }
    }

    fn server(&self) -> &'static str {
        if self.is_ours { "tch-ops" } else { "libtorch" }
    }
}

/// What [`acceleration_report`](crate::acceleration_report) gives. Its text lists the rows by layer.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AccelerationReport {
    rows: Vec<ReportRow>,
}

impl AccelerationReport {
    /// In the order in which they were first seen.
    pub fn rows(&self) -> &[ReportRow] {
        &self.rows
    }

    /// A line for each row, with tabs between its fields. Python and other copies of this crate read it.
    pub(super) fn encode(&self) -> String {
        let line = |row: &ReportRow| {
            let ReportRow { layer, pass, reason, calls, problem, .. } = row;
            format!("{layer}\t{pass}\t{}\t{reason}\t{calls}\t{problem}\n", row.server())
        };
        self.rows.iter().map(line).collect()
    }

    pub(super) fn decode(text: &str) -> Result<Self> {
        let row = |line: &str| {
            let fields: Vec<_> = line.split('\t').map(String::from).collect();
            let [layer, pass, server, reason, calls, problem] = fields.first_chunk()?.clone();
            Some(ReportRow {
                layer,
                pass,
                is_ours: server == "tch-ops",
                reason,
                calls: calls.parse().ok()?,
                problem,
            })
        };
        let rows = text.lines().map(row).collect::<Option<_>>();
        Ok(Self {
            rows: rows.ok_or_else(|| Error::new("another copy of tch-ops gave an unreadable report"))?,
        })
    }
}

impl Display for AccelerationReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.rows.is_empty() {
            return writeln!(f, "no convolution or batch norm has run on a GPU while acceleration was on");
        }
        let ours: u64 = self.rows.iter().filter(|row| row.is_ours).map(|row| row.calls).sum();
        writeln!(
            f,
            "tch-ops served {ours} of {} passes",
            self.rows.iter().map(|row| row.calls).sum::<u64>()
        )?;
        let first_seen: HashMap<_, _> =
            self.rows.iter().enumerate().rev().map(|(i, row)| (&row.layer, i)).collect();
        let mut rows: Vec<_> = self.rows.iter().collect();
        rows.sort_by_key(|row| first_seen[&row.layer]);
        for passes in rows.chunk_by(|a, b| a.layer == b.layer) {
            writeln!(f, "{}", passes[0].layer)?;
            for row in passes {
                writeln!(f, "  {:<8} {:>7}x  {:<8}  {}", row.pass, row.calls, row.server(), row.reason)?;
            }
        }
        Ok(())
    }
}

/// The calls of one row, which are counted without a lock.
#[derive(Clone, Default)]
pub struct Counter(Arc<AtomicU64>);

impl Counter {
    pub fn count(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

static GENERATION: AtomicI64 = AtomicI64::new(0);

/// Each row with no calls in it, its rank, and its counter.
fn rows() -> MutexGuard<'static, HashMap<ReportRow, (usize, Counter)>> {
    static ROWS: LazyLock<Mutex<HashMap<ReportRow, (usize, Counter)>>> = LazyLock::new(Mutex::default);
    lock(&ROWS)
}

pub fn counter(mut row: ReportRow) -> Counter {
    let mut rows = rows();
    let rank = rows.len();
    if rank >= MOST_ROWS && !rows.contains_key(&row) {
        let reason = format!("the report holds {MOST_ROWS} rows");
        row = ReportRow { layer: "other layers".into(), reason, problem: String::new(), ..row };
    }
    rows.entry(row).or_insert_with(|| (rank, Counter::default())).1.clone()
}

/// Counters from before it changed are in no report.
pub fn generation() -> i64 {
    GENERATION.load(Ordering::Relaxed)
}

pub fn reset() {
    let mut rows = rows();
    rows.clear();
    GENERATION.fetch_add(1, Ordering::Relaxed);
}

pub fn current() -> AccelerationReport {
    let counted = |(row, (rank, counter)): (&ReportRow, &(usize, Counter))| {
        (*rank, ReportRow { calls: counter.0.load(Ordering::Relaxed), ..row.clone() })
    };
    let mut ranked: Vec<_> = rows().iter().map(counted).filter(|(_, row)| row.calls > 0).collect();
    ranked.sort_by_key(|&(rank, _)| rank);
    AccelerationReport { rows: ranked.into_iter().map(|(_, row)| row).collect() }
}
