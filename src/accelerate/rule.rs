//! Where our kernels are faster: a pure function of the problem and the card, whose regions `rule.txt` lists.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use super::routes::Pass;
use crate::kernels::TUNED_SMS;
use crate::sys::abi::launch::Card;

/// One pass that a kernel of ours can run, as the rule sees it.
pub struct Problem {
    /// The kernel that would run, since speed follows it more than any size.
    pub family: String,
    pub features: Vec<(&'static str, i64)>,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.family)?;
        self.features.iter().try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}

/// A box in the space of a family's features.
struct Region<'a> {
    family: &'a str,
    passes: Vec<&'a str>,
    /// Whether it wins by so much that it holds on cards that nobody has measured.
    is_wide: bool,
    ranges: Vec<(&'a str, RangeInclusive<i64>)>,
}

impl<'a> Region<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let range = |word: &'a str| {
            let (name, range) = word.split_once('=')?;
            let (least, most) = range.split_once("..").unwrap_or((range, range));
            let end = |text: &str, open| if text.is_empty() { Some(open) } else { text.parse().ok() };
            Some((name, end(least, i64::MIN)?..=end(most, i64::MAX)?))
        };
        let mut words = line.split_whitespace();
        let (family, passes) = (words.next()?, words.next()?.split(',').collect());
        let is_wide = words.next().filter(|margin| ["wide", "narrow"].contains(margin))? == "wide";
        Some(Self { family, passes, is_wide, ranges: words.map(range).collect::<Option<_>>()? })
    }

    fn holds(&self, problem: &Problem, pass: Pass) -> bool {
        let is_within = |(name, range): &(&str, RangeInclusive<i64>)| {
            problem.features.iter().any(|(feature, value)| feature == name && range.contains(value))
        };
        self.family == problem.family
            && self.passes.contains(&pass.name())
            && self.ranges.iter().all(is_within)
    }
}

fn parse(text: &str) -> Vec<Region<'_>> {
    let lines = text.lines().filter_map(|line| line.split('#').next()).filter(|line| !line.trim().is_empty());
    lines
        .map(|line| Region::parse(line).unwrap_or_else(|| panic!("rule.txt: cannot read {line:?}")))
        .collect()
}

static REGIONS: LazyLock<Vec<Region>> = LazyLock::new(|| parse(include_str!("rule.txt")));

/// Whether narrow margins hold on it.
pub fn is_measured(card: &Card) -> bool {
    card.has_wgmma != 0 && i64::from(card.sms) == TUNED_SMS
}

fn judge_by(regions: &[Region], problem: &Problem, pass: Pass, card: &Card) -> (bool, String) {
    let is_wide =
        regions.iter().filter(|region| region.holds(problem, pass)).map(|region| region.is_wide).max();
    let (is_ours, reason) = match is_wide {
        Some(true) => (true, "faster by a wide margin on such layers"),
        Some(false) if is_measured(card) => (true, "faster on such layers"),
        Some(false) => (false, "its margin is too narrow for a card that has not been measured"),
        None => (false, "not known to be faster on such layers"),
    };
    (is_ours, format!("{}: {reason}", problem.family))
}

/// Whether our kernel serves the problem in the mode `auto`, and why.
pub fn judge(problem: &Problem, pass: Pass, card: &Card) -> (bool, String) {
    judge_by(&REGIONS, problem, pass, card)
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;
    use crate::accelerate::routes;
    use crate::inspect::Gpu;

    const RULE: &str =
        "# A remark\n\nf forward,dgrad narrow a=2..4 b=1  # another\nf forward wide a=4.. b=..1";

    #[rstest]
    #[case("f", Pass::Forward, [1, 1], [false, false])]
    #[case("f", Pass::Forward, [2, 1], [true, false])]
    #[case("f", Pass::Forward, [2, 0], [false, false])]
    #[case("f", Pass::Forward, [4, 1], [true, true])]
    #[case("f", Pass::Forward, [i64::MAX, 0], [true, true])]
    #[case("f", Pass::Dgrad, [4, 1], [true, false])]
    #[case("f", Pass::Dgrad, [5, 1], [false, false])]
    #[case("f", Pass::Wgrad, [4, 1], [false, false])]
    #[case("g", Pass::Forward, [4, 1], [false, false])]
    fn only_wide_regions_hold_on_other_cards(
        #[case] family: &str,
        #[case] pass: Pass,
        #[case] values: [i64; 2],
        #[case] expected: [bool; 2],
    ) {
        let problem = Problem { family: family.into(), features: vec![("a", values[0]), ("b", values[1])] };
        let on = |card| judge_by(&parse(RULE), &problem, pass, &card).0;
        assert_eq!([on(Gpu::H100.card()), on(Gpu::A100.card())], expected);
        assert_eq!(on(Card { sms: 16, ..Gpu::H100.card() }), expected[1]);
    }

    #[test]
    fn the_rule_names_only_passes_and_features_that_exist() {
        assert!(!REGIONS.is_empty());
        for region in &*REGIONS {
            let features: &[&str] = match region.family {
                "batch-norm-train" | "batch-norm-eval" => &routes::batch_norm::FEATURES,
                "layer-norm" | "group-norm" => &routes::sample_norm::FEATURES,
                family if family.starts_with("gemm-") => &routes::gemm::FEATURES,
                _ => &routes::conv::features::FEATURES,
            };
            let is_fused = region.family.starts_with(routes::conv::fused::PREFIX);
            let exists = |name: &str| {
                features.contains(&name) || is_fused && routes::conv::fused::FEATURES.contains(&name)
            };
            assert!(region.ranges.iter().all(|(name, range)| exists(name) && !range.is_empty()));
            assert!(region.passes.iter().all(|pass| Pass::NAMES.contains(pass)));
        }
    }
}
