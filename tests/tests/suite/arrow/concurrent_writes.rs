//! Another client changes a target row after the runner has read the target, and before it writes.

use rulebound_tests::harness::{for_each_dialect, wait_until};

use super::create_numbers;
use crate::{
    build_copy_flow,
    exactly_once::{get_run, start_run, wait_for_run_end},
};

/// The run updates 2001, deletes 2002 and inserts 2801 to 3000. Each case has the other client's statement, and a
/// row's id with its expected value if the run succeeds.
const CASES: [(&str, u32, &[&str]); 4] = [
    ("UPDATE clean.dst SET v = 'other' WHERE id = 2001", 2001, &["2001|1|v"]),
    ("DELETE FROM clean.dst WHERE id = 2001", 2001, &["2001|1|v"]),
    ("INSERT INTO clean.dst VALUES (2999, 1, 'other')", 2999, &["2999|1|v"]),
    ("UPDATE clean.dst SET part = 9 WHERE id = 2002", 2002, &["2002|9|v"]),
];

#[tokio::test]
async fn a_concurrent_change_fails_the_run_or_leaves_the_correct_row() {
    let rule = "write: partition_replace, partition: {by: part}, steps: [{assert: id > 1, on_failure: quarantine}]";
    for_each_dialect(async |env| {
        create_numbers(env, 3_000).await;
        env.execute_sql("CREATE TABLE raw.src (id integer, part integer, v text)").await;
        env.execute_sql("INSERT INTO raw.src SELECT n, 1, 'v' FROM raw.numbers WHERE n <> 2002").await;
        env.publish_flow(&build_copy_flow("id: integer, part: integer, v: text", rule)).await;
        env.run_flow().await;
        for (statement, id, expected_rows) in CASES {
            env.execute_sql("DELETE FROM clean.dst; INSERT INTO clean.dst SELECT n, 1, 'v' FROM raw.numbers WHERE n BETWEEN 2 AND 2800").await;
            env.execute_sql("UPDATE clean.dst SET v = 'old' WHERE id = 2001").await;
            // The quarantine is written between the comparison and the target.
            let mut blocker = env.open_connection().await;
            blocker.fetch_rows(&env.expand_schemas("BEGIN; SELECT 1 FROM clean.quarantine FOR UPDATE")).await;
            let run = start_run(&env.clients, env.build_request()).await;
            wait_until("the run quarantines", async || get_run(&env.clients, &run).await.phase == "quarantining").await;
            env.execute_sql(statement).await;
            let rows_before = env.read_table("dst").await;
            drop(blocker);
            if let Some(error) = wait_for_run_end(&env.clients, &run).await.error {
                assert_ne!(error.reason, "INTERNAL", "{statement}: {error:?}");
                assert!(env.read_table("dst").await == rows_before, "{statement}: the failed run changed the target");
                env.run_flow().await;
            }
            assert_eq!(env.execute_sql(&format!("SELECT * FROM clean.dst WHERE id = {id}")).await, expected_rows, "{statement}");
        }
    })
    .await;
}
