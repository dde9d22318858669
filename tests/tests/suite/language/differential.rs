//! Differential tests of each engine against the oracle.

use rulebound_core::Dialect;
use rulebound_plan::documents::{Backend, Plan};
use rulebound_tests::{
    harness::{PlanMutation, with_environment},
    lab::differential::compare_seeds,
    oracle::{Comparison, DifferentialTester},
};

/// Also covers the verifier, which every plan must pass before it runs.
async fn assert_matches_oracle(dialect: Dialect) {
    with_environment(dialect, async |env| {
        let counts = compare_seeds(env, 0..300).await;
        assert_eq!((counts.different, counts.regex_limit), (0, 0), "{counts:?}");
        assert!(counts.same_result > 250 && counts.same_failure > 0, "{counts:?}");
    })
    .await;
}

#[tokio::test]
async fn postgres_matches_the_oracle_on_random_rules() {
    assert_matches_oracle(Dialect::Postgres).await;
}

#[tokio::test]
async fn mysql_matches_the_oracle_on_random_rules() {
    assert_matches_oracle(Dialect::Mysql).await;
}

fn replace_in_queries(plan: &mut Plan, from: &str, to: &str) {
    plan.queries.iter_mut().for_each(|query| query.text = query.text.replace(from, to));
}

/// Only a successful run with a different result counts as detection. An engine error would not test the oracle.
#[tokio::test]
async fn the_oracle_detects_mutated_sql() {
    let mutations: [(Dialect, PlanMutation); 3] = [
        (Dialect::Postgres, |plan| replace_in_queries(plan, " NULLS LAST", " NULLS FIRST")),
        (Dialect::Postgres, |plan| replace_in_queries(plan, " IS NOT TRUE", " IS NOT FALSE")),
        (Dialect::Mysql, |plan| replace_in_queries(plan, "char_length(", "octet_length(")),
    ];
    for (index, (dialect, mutation)) in mutations.into_iter().enumerate() {
        with_environment(dialect, async |env| {
            env.backend = Some(Backend::Pushdown);
            let (mut tester, mut seed) = (DifferentialTester::new(env).await, 0);
            while !matches!(tester.compare_seed(seed, Some(mutation)).await, Comparison::DifferentResult(_)) {
                seed += 1;
                assert!(seed < 100, "mutation {index} changed no result in {seed} seeds");
            }
            assert_eq!(tester.compare_seed(seed, None).await, Comparison::SameResult, "without mutation {index}");
        })
        .await;
    }
}
