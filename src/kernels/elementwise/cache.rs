//! The kernels of the expressions that ran last.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use tch::{Device, Kind};

use super::Job;
use super::codegen::Variant;
use crate::Result;
use crate::cuda::Module;
use crate::expression::Recipe;
use crate::sys::lock;

const MOST_KEPT: usize = 256;

type Key = (Recipe, Variant, Kind, Device);

#[derive(Default)]
struct Cache {
    /// Each with the time of its last use.
    modules: HashMap<Key, (Arc<Module>, u64)>,
    time: u64,
}

fn cache() -> MutexGuard<'static, Cache> {
    static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(Mutex::default);
    lock(&CACHE)
}

pub fn module(job: &Job, variant: Variant) -> Result<Arc<Module>> {
    let key = (job.program.recipe.clone(), variant, job.kind, job.outputs[0].device());
    let mut locked = cache();
    locked.time += 1;
    let now = locked.time;
    if let Some((module, used)) = locked.modules.get_mut(&key) {
        *used = now;
        return Ok(module.clone());
    }
    drop(locked);
    let module = Arc::new(key.1.source(&job.program, job.kind)?.load(key.3)?);
    Ok(cache().modules.entry(key).or_insert((module, now)).0.clone())
}

/// Unloads those that ran longest ago. Captured ones stay loaded anyway, so they stay here too, and do not count.
pub fn trim() {
    let mut cache = cache();
    if cache.modules.len() <= MOST_KEPT {
        return;
    }
    let free = cache.modules.values().filter(|(module, _)| !module.is_captured());
    let oldest = oldest_kept(free.map(|&(_, used)| used).collect());
    cache.modules.retain(|_, (module, used)| *used >= oldest || module.is_captured());
}

fn oldest_kept(mut times: Vec<u64>) -> u64 {
    times.len().checked_sub(MOST_KEPT).map_or(0, |excess| *times.select_nth_unstable(excess).1)
}

#[test]
fn the_latest_are_kept() {
    assert_eq!([oldest_kept((1..=300).rev().collect()), oldest_kept((1..=255).collect())], [45, 0]);
}
