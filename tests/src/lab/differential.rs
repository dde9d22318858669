//! Compares databases and backends with the oracle over a range of seeds.

use std::{num::NonZeroU64, ops::Range, time::Instant};

use futures_util::future::join_all;
use rulebound_plan::documents::Backend;

use crate::{
    harness::TestEnvironment,
    oracle::{CaseGenerator, Comparison, DEFAULT_SOURCE_ROW_COUNT, DifferentialTester, Timings},
};

const SEEDS_PER_PROGRESS_LINE: u64 = 1_000;

#[derive(clap::Args)]
pub struct DifferentialOptions {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    from: u64,
    #[arg(long, default_value_t = 20_000)]
    cases: u64,
    /// The rows of each rule's source
    #[arg(long, default_value_t = DEFAULT_SOURCE_ROW_COUNT)]
    rows: usize,
    /// Run the preflight of only one seed in this many
    #[arg(long, default_value = "1")]
    preflight_interval: NonZeroU64,
}

/// Of seeds. A seed counts as the same only if it is on every backend.
#[derive(Clone, Debug, Default)]
pub struct ComparisonCounts {
    pub same_result: u64,
    pub same_failure: u64,
    pub regex_limit: u64,
    pub different: u64,
}

impl ComparisonCounts {
    /// Prints a difference.
    fn record_comparison(&mut self, comparison: Comparison) {
        match comparison {
            Comparison::SameResult => self.same_result += 1,
            Comparison::SameFailure => self.same_failure += 1,
            Comparison::RegexLimit => self.regex_limit += 1,
            Comparison::DifferentResult(description) | Comparison::DifferentFailure(description) => {
                println!("{description}\n");
                self.different += 1;
            }
        }
    }
}

/// Compares the environment's backend with the oracle, and prints each difference.
pub async fn compare_seeds(env: &mut TestEnvironment, seeds: Range<u64>) -> ComparisonCounts {
    let (backends, from, cases) = ([env.backend], seeds.start, seeds.end - seeds.start);
    let options =
        DifferentialOptions { from, cases, rows: DEFAULT_SOURCE_ROW_COUNT, preflight_interval: NonZeroU64::MIN };
    compare_backends(std::slice::from_mut(env), &backends, &options).await.remove(0)
}

/// Returns the counts of each environment. Each rule is generated and interpreted once, and the environments execute
/// it concurrently.
pub async fn compare_backends(
    environments: &mut [TestEnvironment],
    backends: &[Option<Backend>],
    &DifferentialOptions { from, cases, rows, preflight_interval }: &DifferentialOptions,
) -> Vec<ComparisonCounts> {
    let dialects: Vec<_> = environments.iter().map(|env| env.dialect).collect();
    let mut testers = join_all(environments.iter_mut().map(DifferentialTester::new)).await;
    testers
        .iter_mut()
        .for_each(|tester| (tester.backends, tester.preflight_interval) = (backends.to_vec(), preflight_interval));
    let (mut generator, start_time) = (CaseGenerator::new(rows), Instant::now());
    let mut counts = vec![ComparisonCounts::default(); testers.len()];
    for (seed_count, seed) in (1..).zip(from..from + cases) {
        let case = generator.generate_case(seed);
        let comparisons = join_all(testers.iter_mut().map(|tester| tester.compare_case(&case, None))).await;
        counts.iter_mut().zip(comparisons).for_each(|(counts, comparison)| counts.record_comparison(comparison));
        if seed_count % SEEDS_PER_PROGRESS_LINE == 0 {
            eprintln!("through seed {seed}, after {:.0?}: {counts:?}", start_time.elapsed());
        }
    }
    let format_timings = |timings: &Timings| {
        let means =
            timings.0.iter().map(|(name, total)| format!("{name} {:.1}", total.as_secs_f64() * 1e3 / cases as f64));
        means.collect::<Vec<_>>().join(", ")
    };
    println!("{cases} seeds in {:.1?}; ms for each: {}", start_time.elapsed(), format_timings(&generator.timings));
    for ((dialect, tester), counts) in dialects.iter().zip(&testers).zip(&counts) {
        println!(
            "{dialect}: {counts:?}; runs {:?}; ms for each seed: {}",
            tester.run_counts,
            format_timings(&tester.timings)
        );
    }
    counts
}
