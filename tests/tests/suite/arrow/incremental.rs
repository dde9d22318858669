//! Incremental runs whose group checksums fill several pages of 4,096 groups.

use rulebound_tests::harness::{TestEnvironment, for_each_dialect};

use super::{assert_target_equals, create_numbers};
use crate::build_flow;

const CURSOR: &str = "incremental: {cursor: at, lookback: 10m}, ";
const PAGES: &str = "state.positions WHERE length(reached) > 4000";

fn build_totals_flow(options: &str) -> String {
    let rule = format!("{options}steps: [{{aggregate: {{by: id, measures: {{n: sum(n)}}}}}}]");
    build_flow("id: integer, n: integer, at: timestamp", "id", "id: integer, n: bigint", &rule)
}

async fn load_groups(env: &mut TestEnvironment) {
    create_numbers(env, 18_000).await;
    env.execute_sql("CREATE TABLE raw.src (id integer, n integer, at TIMESTAMP(6)); INSERT INTO raw.src VALUES (-1, 0, '2024-01-01')").await;
    env.execute_sql("INSERT INTO raw.src SELECT n % 9000, n, '2020-01-01' FROM raw.numbers").await;
    env.publish_flow(&build_totals_flow(CURSOR)).await;
    env.run_flow().await;
    assert!(env.count_rows(PAGES).await >= 2);
}

#[tokio::test]
async fn changes_in_every_page_are_found_without_a_full_read() {
    for_each_dialect(async |env| {
        load_groups(env).await;
        for change in [
            "UPDATE raw.src SET n = -n, at = '2024-01-01' WHERE n % 1700 = 1",
            "DELETE FROM raw.src WHERE n IN (5, 4096, 8999)",
            "INSERT INTO raw.src VALUES (7, 1, '2019-01-01'), (8200, 1, '2019-01-01'), (99999, 1, '2019-01-01')",
            // An upsert keeps the target row of a group that has emptied.
            "DELETE FROM raw.src WHERE id = 5000",
            "INSERT INTO raw.src VALUES (5000, 5000, '2020-01-01'), (5000, 1, '2020-01-01')",
        ] {
            env.execute_sql(change).await;
            let run = env.run_request(env.build_request()).await;
            assert!(run.incremental && run.rows_read < 9_000, "{change}: {} rows, {}", run.rows_read, run.full_because);
            let totals = "SELECT id, sum(n) FROM raw.src GROUP BY id";
            let emptied_group = "SELECT 5000, 19000 FROM raw.numbers WHERE n = 1 AND NOT EXISTS (SELECT 1 FROM raw.src WHERE id = 5000)";
            assert_target_equals(env, &format!("{totals} UNION ALL {emptied_group}")).await;
        }
    })
    .await;
}

#[tokio::test]
async fn no_page_is_left_after_another_rule_writes_the_target() {
    for_each_dialect(async |env| {
        load_groups(env).await;
        env.execute_sql("UPDATE raw.src SET n = 1 WHERE id = 1").await;
        env.publish_flow(&build_totals_flow("").replace("  r:", "  other:")).await;
        env.run_flow().await;
        assert_eq!((env.count_rows(PAGES).await, env.count_rows("state.source_groups").await), (0, 0));
    })
    .await;
}
