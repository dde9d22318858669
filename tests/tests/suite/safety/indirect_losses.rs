//! Limits on rejected and deleted rows where lookups, other partitions or earlier runs could hide the loss.

use rulebound_api::proto::DispatchRequest;
use rulebound_tests::harness::for_each_dialect;

use super::{WINDOW, WINDOW_PARAMETERS, build_window_request};
use crate::{assert_contains_all, build_flow};

#[tokio::test]
async fn a_scope_is_not_emptied_because_the_rows_of_a_lookup_failed() {
    for_each_dialect(async |env| {
        env.execute_sql(
            "CREATE TABLE raw.src (id integer, day date); INSERT INTO raw.src VALUES (1, '2024-05-01'), (2, '2024-05-02');
             CREATE TABLE raw.prices (id integer, v text); INSERT INTO raw.prices VALUES (1, '1'), (2, '1')",
        )
        .await;
        env.publish_flow(&format!(
            "flow: f
datasets:
  src: {{columns: {{id: integer, day: date}}}}
  prices: {{columns: {{id: integer, v: text}}}}
  dst: {{key: id, columns: {{id: integer, day: date, v: integer}}}}
rules:
  r: {{from: src, into: dst, {WINDOW}, {WINDOW_PARAMETERS}, steps: [
    {{lookup: {{dataset: prices, match: {{id: id}}, take: {{v: v}}, optional: true,
      steps: [{{cast: {{column: v, to: integer}}, on_failure: reject}}]}}}},
    {{filter: v > 0}}]}}"
        ))
        .await;
        env.run_request(build_window_request(env, 1, 3)).await;
        env.execute_sql("UPDATE raw.prices SET v = 'x'").await;
        let failure = env.expect_request_failure(build_window_request(env, 1, 2)).await;
        assert_contains_all(failure, &["EMPTY_RESULT", "rejecting 2 rows"]);
        // No source row of this window reaches the lookup, so its failures are not the cause.
        env.execute_sql("DELETE FROM raw.src WHERE id = 1").await;
        assert_eq!(env.run_request(build_window_request(env, 1, 2)).await.counts.unwrap().rows_deleted, 1);
    })
    .await;
}

const SOURCE_COLUMNS: &str = "id: integer, n: integer, v: text";
const TARGET_COLUMNS: &str = "id: integer, n: integer, v: integer";
const CAST: &str = "steps: [{cast: {column: v, to: integer}, on_failure: reject}]";

#[tokio::test]
async fn other_partitions_do_not_dilute_the_loss_of_one() {
    for key in ["id", ""] {
        for_each_dialect(async |env| {
            env.execute_sql("CREATE TABLE raw.src (id integer, n integer, v text)").await;
            env.insert_generated_rows("raw.src", 1..=1_300, |id| format!("{id}|{}|1", (id - 1) / 300)).await;
            let rule = format!("write: partition_replace, partition: {{by: n}}, {CAST}");
            env.publish_flow(&build_flow(SOURCE_COLUMNS, key, TARGET_COLUMNS, &rule)).await;
            env.run_flow().await;
            // The last partition has 100 rows, which is within the default limit.
            env.execute_sql("UPDATE raw.src SET v = 'x' WHERE id > 1201").await;
            assert_contains_all(env.run_flow().await, &["deleted=99"]);
            env.execute_sql("UPDATE raw.src SET v = 'x' WHERE id < 300").await;
            let expected = ["TOO_MANY_DELETED", "299 of the 300 rows of one partition"];
            assert_contains_all(env.expect_run_failure().await, &expected);
            let run = env.run_request(DispatchRequest { allow_deletes: true, ..env.build_request() }).await;
            assert_eq!(run.counts.unwrap().rows_deleted, 299);
        })
        .await;
    }
}

#[tokio::test]
async fn an_incremental_run_counts_the_rows_that_still_fail() {
    for limit in ["", "max_rejected: 500,", "max_rejected: 50%,"] {
        for_each_dialect(async |env| {
            env.execute_sql("CREATE TABLE raw.src (id integer, n integer, v text)").await;
            env.insert_generated_rows("raw.src", 1..=1_000, |id| format!("{id}|{id}|1")).await;
            let rule = format!("incremental: {{cursor: n}}, {limit} {CAST}");
            env.publish_flow(&build_flow(SOURCE_COLUMNS, "id", TARGET_COLUMNS, &rule)).await;
            env.run_flow().await;
            env.execute_sql("UPDATE raw.src SET v = 'x', n = 2000 + id WHERE id <= 450").await;
            assert!(env.run_request(env.build_request()).await.incremental);
            env.execute_sql("UPDATE raw.src SET v = 'x', n = 2000 + id WHERE id BETWEEN 451 AND 900").await;
            assert_contains_all(env.expect_run_failure().await, &["TOO_MANY_REJECTED", "900 of 1000 rows"]);

            // Corrected rows no longer count.
            env.execute_sql("UPDATE raw.src SET v = '2', n = 4000 + id WHERE id <= 450").await;
            let run = env.run_request(env.build_request()).await;
            assert_contains_all(run.full_because, &["max_rejected"]);
            assert_eq!((run.incremental, run.counts.unwrap().rows_updated), (false, 450));
            assert!(env.run_request(env.build_request()).await.incremental);
        })
        .await;
    }
}
