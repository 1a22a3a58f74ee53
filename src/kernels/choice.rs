//! The choice of a kernel, as a value.

use std::any::Any;
use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt::Display;
use std::hash::Hash;
use std::rc::Rc;

use super::inspection::{self, Choice};
use crate::{Error, Result};

/// All that the choice of a kernel depends on: sizes, strides, alignment, type and card, but no address or value.
pub trait Problem: Clone + Eq + Hash + Display + 'static {
    /// Its text is its name, with the family first and the details last.
    type Config: Display;

    /// Lists the configs that can run the problem, best first. It is a pure function.
    fn configs(&self, list: &mut Configs<Self::Config>);
}

pub struct Configs<C> {
    offered: Vec<(C, &'static str)>,
    /// Kernels, and what each needs that the problem lacks.
    refused: Vec<(&'static str, &'static str)>,
    wants_all: bool,
}

impl<C> Configs<C> {
    fn of<P: Problem<Config = C>>(problem: &P, wants_all: bool) -> Self {
        let mut list = Self { offered: vec![], refused: vec![], wants_all };
        problem.configs(&mut list);
        list
    }

    fn is_settled(&self) -> bool {
        !self.wants_all && !self.offered.is_empty()
    }

    /// Whether all the needs of `kernel` hold.
    pub fn can_run<const N: usize>(
        &mut self,
        kernel: &'static str,
        needs: [(bool, &'static str); N],
    ) -> bool {
        let unmet = needs.into_iter().find(|&(holds, _)| !holds);
        self.refused.extend(unmet.filter(|_| self.wants_all).map(|(_, need)| (kernel, need)));
        unmet.is_none()
    }

    /// Whether to offer `kernel`: it can run, and more configs are wanted.
    pub fn admits<const N: usize>(&mut self, kernel: &'static str, needs: [(bool, &'static str); N]) -> bool {
        self.can_run(kernel, needs) && !self.is_settled()
    }

    /// Appends configs, with the reason that they stand there. Those that nobody wants are not made.
    pub fn offer(&mut self, configs: impl IntoIterator<Item = C>, reason: &'static str) {
        let wanted = if self.wants_all { usize::MAX } else { usize::from(self.offered.is_empty()) };
        self.offered.extend(configs.into_iter().take(wanted).map(|config| (config, reason)));
    }

    /// Puts configs in front if they beat the best so far, and else behind all. There is a reason for each.
    pub fn challenge(
        &mut self,
        configs: impl IntoIterator<Item = C>,
        beats: impl FnOnce(&C) -> bool,
        [won, lost]: [&'static str; 2],
    ) {
        if self.offered.first().is_none_or(|(best, _)| beats(best)) {
            self.offered.splice(..0, configs.into_iter().map(|config| (config, won)));
        } else {
            self.offer(configs, lost);
        }
    }

    fn take(mut self, index: usize, problem: &impl Display) -> Result<Rc<C>> {
        if self.offered.is_empty() {
            return Err(Error::new(format_args!("no kernel can run {problem}")));
        }
        Ok(Rc::new(self.offered.swap_remove(index).0))
    }
}

/// How many problems of one type a thread remembers. A network has a few hundred; at 1 KB each, this is a few MB.
const MOST_CACHED: usize = 2048;

type Cache<P> = HashMap<P, Rc<<P as Problem>::Config>>;

fn with_cache<P: Problem, T>(work: impl FnOnce(&mut Cache<P>) -> T) -> T {
    thread_local!(static CACHES: RefCell<Vec<Box<dyn Any>>> = RefCell::default());
    CACHES.with_borrow_mut(|caches| {
        if let Some(cache) = caches.iter_mut().find_map(|cache| cache.downcast_mut()) {
            return work(cache);
        }
        let mut cache = Cache::<P>::new();
        let result = work(&mut cache);
        caches.push(Box::new(cache));
        result
    })
}

/// The best config, unseen by inspections.
pub fn best<P: Problem>(problem: &P) -> Result<Rc<P::Config>> {
    Configs::of(problem, false).take(0, problem)
}

/// The best config, or the one that an inspection forces.
pub fn choose<P: Problem>(problem: &P) -> Result<Rc<P::Config>> {
    if inspection::is_active() {
        return choose_observed(problem);
    }
    if let Some(config) = with_cache::<P, _>(|cache| cache.get(problem).cloned()) {
        return Ok(config);
    }
    let config = best(problem)?;
    with_cache::<P, _>(|cache| {
        if cache.len() >= MOST_CACHED {
            cache.clear();
        }
        cache.insert(problem.clone(), config.clone())
    });
    Ok(config)
}

#[cold]
fn choose_observed<P: Problem>(problem: &P) -> Result<Rc<P::Config>> {
    let list = Configs::of(problem, true);
    let configs = list.offered.iter().map(|(config, reason)| (config.to_string(), *reason)).collect();
    let index = inspection::decide(Choice::new(problem.to_string(), configs, list.refused.clone()));
    list.take(index, problem)
}

#[cfg(test)]
mod tests {
    use super::*;

    thread_local!(static LISTINGS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });

    impl Problem for u32 {
        type Config = u32;

        fn configs(&self, list: &mut Configs<u32>) {
            LISTINGS.set(LISTINGS.get() + 1);
            if list.admits("halves", [(self.is_multiple_of(2), "an even number")]) {
                list.offer([self / 2], "");
            }
            list.offer(std::iter::once_with(|| 3 * self + 1).filter(|_| *self != 7), "");
        }
    }

    #[test]
    fn a_challenger_goes_first_only_if_it_beats_the_best() {
        let mut list = Configs::of(&6, true);
        for challenger in [2, 9] {
            list.challenge([challenger], |&best| challenger < best, ["won", "lost"]);
        }
        assert_eq!(list.offered, [(2, "won"), (3, ""), (19, ""), (9, "lost")]);
    }

    #[test]
    fn a_problem_is_listed_once_and_the_cache_stays_bounded() {
        assert_eq!([6, 5, 6, 5].map(|problem| *choose(&problem).unwrap()), [3, 16, 3, 16]);
        assert_eq!(LISTINGS.get(), 2);
        assert_eq!(choose(&7).unwrap_err().to_string(), "no kernel can run 7");
        (8..10_000).for_each(|problem| drop(choose(&problem)));
        assert!((1..=MOST_CACHED).contains(&with_cache::<u32, _>(|cache| cache.len())));
    }
}
