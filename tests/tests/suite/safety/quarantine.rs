//! A run resolves only the failures that it evaluated again, or whose row has left the source.

use rulebound_tests::harness::{TestEnvironment, for_each_dialect};

use super::{WINDOW, WINDOW_PARAMETERS, build_window_request};
use crate::build_flow;

const SOURCE: &str = "id: integer, day: date, amount: text";
const FILTER: &str = "{filter: 'day >= :since and day < :until'}";
const CAST: &str = "{cast: {column: amount, to: integer}, on_failure: quarantine}";

/// Three rows for each of three days. Two of each day's amounts are invalid, and longer than 4 characters.
async fn create_source(env: &mut TestEnvironment) {
    env.execute_sql("CREATE TABLE raw.src (id integer, day date, amount text)").await;
    env.insert_generated_rows("raw.src", 0..=8, |n| {
        format!("{n}|2024-05-0{}|{}", n / 3 + 1, if n % 3 == 0 { "1" } else { "invalid" })
    })
    .await;
}

async fn count_failing_after(env: &mut TestEnvironment, since: u32, until: u32) -> u64 {
    env.run_request(build_window_request(env, since, until)).await;
    env.count_rows("clean.quarantine WHERE still_failing").await
}

#[tokio::test]
async fn a_run_for_another_window_does_not_resolve_failures() {
    let typed = "id: integer, day: date, amount: integer";
    let derived_filter = "{derive: {is_due: 'day >= :since and day < :until'}}, {filter: is_due}";
    for (target, rule) in [
        (typed, format!("steps: [{FILTER}, {CAST}]")),
        (typed, format!("steps: [{derived_filter}, {{deduplicate: {{by: id}}}}, {CAST}]")),
        (typed, format!("incremental: {{cursor: id, lookback: 100}}, steps: [{FILTER}, {CAST}]")),
        ("id: integer, day: date, amount: varchar(4)", format!("{WINDOW}, on_misfit: quarantine")),
    ] {
        for_each_dialect(async |env| {
            create_source(env).await;
            env.extend_config("[retention]\nquarantine = \"0s\"").await;
            env.publish_flow(&build_flow(SOURCE, "id", target, &format!("{WINDOW_PARAMETERS}, {rule}"))).await;
            assert_eq!(count_failing_after(env, 1, 2).await, 2, "{rule}");
            assert_eq!(count_failing_after(env, 2, 3).await, 4, "{rule}");
            env.run_cli("prune d").await.expect_success();
            assert_eq!(env.count_rows("clean.quarantine").await, 4);

            env.execute_sql("DELETE FROM raw.src WHERE id = 1").await;
            assert_eq!(count_failing_after(env, 2, 3).await, 3, "{rule}");
            env.execute_sql("UPDATE raw.src SET amount = '2' WHERE id = 4").await;
            assert_eq!(count_failing_after(env, 1, 4).await, 4, "{rule}");
        })
        .await;
    }
}

#[tokio::test]
async fn a_failed_group_is_resolved_by_a_run_with_the_same_parameters() {
    for_each_dialect(async |env| {
        create_source(env).await;
        let steps = format!(
            "{FILTER}, {{aggregate: {{by: day, measures: {{n: count(*)}}}}}}, {{assert: n < 3, on_failure: quarantine}}"
        );
        env.publish_flow(&build_flow(
            SOURCE,
            "day",
            "day: date, n: bigint",
            &format!("{WINDOW_PARAMETERS}, steps: [{steps}]"),
        ))
        .await;
        assert_eq!(count_failing_after(env, 1, 2).await, 1);
        assert_eq!(count_failing_after(env, 2, 3).await, 2);
        env.execute_sql("DELETE FROM raw.src WHERE id = 1").await;
        assert_eq!(count_failing_after(env, 1, 2).await, 1);
    })
    .await;
}
