//! Runs under the smallest `runner.memory_limit_mb`.

use futures_util::future::join_all;
use rulebound_api::proto::DispatchRequest;
use rulebound_core::Dialect;
use rulebound_tests::harness::{TestEnvironment, for_each_dialect, with_environment};

use super::{assert_same_rows, create_numbers, fetch_sorted_rows};
use crate::assert_contains_all;

const FLOW: &str = "flow: f
datasets:
  src: {columns: {id: integer, part: integer, v: text}}
  side: {columns: {id: integer, part: integer, v: text}}
  latest: {key: part, columns: {part: integer, id: integer}}
  totals: {key: part, columns: {part: integer, value_count: bigint}}
  joined: {key: id, columns: {id: integer, size: bigint}}
  copied: {key: id, columns: {id: integer, v: text}}
rules:
  latest: {from: src, into: latest, steps: [{deduplicate: {by: part, order_by: [id desc]}}]}
  totals: {from: src, into: totals, steps: [{aggregate: {by: part, measures: {value_count: count(distinct v)}}}]}
  joined:
    from: src
    into: joined
    steps: [{lookup: {dataset: side, match: {v: v}, take: {other: id}}}, {derive: {size: other + length(v)}}]
  copied: {from: src, into: copied, write: replace}
  quality: {from: src, checks: [{unique: v}, {references: {dataset: side, match: {v: v}}}, {measure: count(distinct v), fail: {below: 1}}]}
";

/// The source has 24 MB, and the limit is 16 MB.
async fn publish_under_memory_limit(env: &mut TestEnvironment) {
    create_numbers(env, 12_000).await;
    env.execute_sql(
        "CREATE TABLE raw.src (id integer, part integer, v text); CREATE VIEW raw.side AS SELECT * FROM raw.src",
    )
    .await;
    env.execute_sql("INSERT INTO raw.src SELECT n, n % 6000, concat(n, repeat('x', 2000)) FROM raw.numbers").await;
    env.set_memory_limit(16).await;
    env.publish_flow(FLOW).await;
}

fn build_rule_request(env: &TestEnvironment, rule: &str) -> DispatchRequest {
    DispatchRequest { rule: rule.into(), ..env.build_request() }
}

#[tokio::test]
async fn concurrent_runs_that_spill_are_correct_and_show_no_file() {
    for_each_dialect(async |env| {
        publish_under_memory_limit(env).await;
        let rules = ["quality", "latest", "totals", "joined", "copied"];
        let watch_directory = async {
            while std::fs::read_dir(env.resolve_path("spill")).unwrap().next().is_none() {
                tokio::time::sleep(std::time::Duration::from_millis(5)).await;
            }
        };
        let runs = tokio::select! {
            runs = join_all(rules.map(|rule| env.dispatch_and_wait(build_rule_request(env, rule)))) => runs,
            () = watch_directory => panic!("a file is visible in the spill directory"),
        };
        let runs: Vec<_> = runs.into_iter().map(Result::unwrap).collect();
        runs.iter().for_each(|run| assert_eq!(run.error, None, "{}", run.rule));
        assert_eq!(Vec::from_iter(runs[0].checks.iter().map(|check| &*check.value)), ["0", "0", "12000"]);

        env.execute_sql("UPDATE clean.copied SET v = 'old' WHERE id % 1000 = 1; UPDATE clean.copied SET id = -id WHERE id % 1000 = 2").await;
        assert_eq!(
            TestEnvironment::format_counts(&env.run_request(build_rule_request(env, "copied")).await),
            "in=12000 out=12000 inserted=12 updated=12 unchanged=11976 deleted=12"
        );
        for (actual, expected) in [
            ("* FROM clean.latest", "part, max(id) FROM raw.src GROUP BY part"),
            ("* FROM clean.totals", "part, count(*) FROM raw.src GROUP BY part"),
            ("* FROM clean.joined", "id, id + length(v) FROM raw.src"),
            ("id, md5(v) FROM clean.copied", "id, md5(v) FROM raw.src"),
        ] {
            let actual_rows = fetch_sorted_rows(env, &format!("SELECT {actual}")).await;
            assert_same_rows(&actual_rows, &fetch_sorted_rows(env, &format!("SELECT {expected}")).await, actual);
        }
    })
    .await;
}

#[tokio::test]
async fn an_unusable_spill_directory_fails_the_run_and_writes_nothing() {
    with_environment(Dialect::Postgres, async |env| {
        publish_under_memory_limit(env).await;
        std::fs::remove_dir(env.resolve_path("spill")).unwrap();
        for rule in ["quality", "latest", "totals", "joined", "copied"] {
            assert_contains_all(env.expect_request_failure(build_rule_request(env, rule)).await, &["SPILL_FAILED"]);
        }
        // Permissions would not stop a test that runs as root.
        std::fs::write(env.resolve_path("spill"), "").unwrap();
        assert_contains_all(env.expect_request_failure(build_rule_request(env, "copied")).await, &["SPILL_FAILED"]);
        for table in ["latest", "totals", "joined", "copied"] {
            assert_eq!(env.count_rows(&format!("clean.{table}")).await, 0);
        }
    })
    .await;
}
