use rulebound_api::proto::*;
use rulebound_tests::harness::{StoreAccess, for_each_dialect};

use super::{block_source_readers, build_request_with_id, create_slow_source, start_run, wait_for_write_statement};
use crate::{assert_contains_all, build_copy_flow};

#[tokio::test]
async fn a_repeated_request_returns_the_first_result_from_the_store_or_ledger() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (1), (-1)").await;
        env.publish_flow(&build_copy_flow(
            "id: integer",
            "parameters: {least: {type: integer, default: 0}}, steps: [{assert: 'id > :least'}]",
        ))
        .await;
        let request = build_request_with_id(env, &format!("it's \"any\" \0 text 😀 {}", "x".repeat(900)));
        assert_contains_all(env.expect_request_failure(request.clone()).await, &["ROWS_FAILED"]);
        env.execute_sql("DELETE FROM raw.src WHERE id < 0").await;
        let first = env.run_request(request.clone()).await;
        env.execute_sql("INSERT INTO raw.src VALUES (2)").await;
        let conflicting_request =
            DispatchRequest { parameters: [("least".into(), "-5".into())].into(), ..request.clone() };
        for _from_the_store_then_from_the_ledger in 0..2 {
            assert_eq!(env.run_request(request.clone()).await, first);
            assert_contains_all(env.expect_request_failure(conflicting_request.clone()).await, &["REQUEST_ID_REUSED"]);
            StoreAccess::new(env).await.execute_sql("DELETE FROM runs", &[]).await;
        }
        assert_eq!(env.read_table("dst").await, ["1"]);
    })
    .await;
}

#[tokio::test]
async fn a_repeated_request_joins_its_run_on_any_replica() {
    for_each_dialect(async |env| {
        create_slow_source(env, 1).await;
        env.publish_flow(&build_copy_flow("id: integer", "")).await;
        let (_replica, replica_clients) = env.start_runner().await;
        let gate = block_source_readers(env).await;
        let run = start_run(&replica_clients, build_request_with_id(env, "same")).await;
        wait_for_write_statement(env, "raw.src").await;
        let mut stream = replica_clients
            .runner()
            .unwrap()
            .watch_run(WatchRunRequest { run_id: run.id.clone() })
            .await
            .unwrap()
            .into_inner();
        drop(gate);
        let joined = env
            .clients
            .runner()
            .unwrap()
            .dispatch(build_request_with_id(env, "same"))
            .await
            .unwrap()
            .into_inner()
            .run
            .unwrap();
        assert_eq!((&joined.id, joined.commit()), (&run.id, Commit::Committed));
        let mut phases = String::new();
        while let Some(next) = stream.message().await.unwrap() {
            phases += &next.run.unwrap().phase;
        }
        assert!(phases.contains("reading") && phases.ends_with("ended"), "{phases}");
        assert_contains_all(env.run_cli("run d").await.stderr, &["r: reading"]);
    })
    .await;
}

#[tokio::test]
async fn prune_deletes_only_rows_past_a_configured_retention() {
    for_each_dialect(async |env| {
        env.publish_customers_example().await;
        env.run_flow().await;
        env.execute_sql("UPDATE raw.raw_customers SET amount = 'none' WHERE amount = 'N/A'").await;
        env.run_flow().await;
        for (retention, expected_summary) in [
            ("", "0 runs, 0 ledger rows and 0 quarantined"),
            ("runs = \"1h\"\nledger = \"1h\"\nquarantine = \"1h\"", "0 runs, 0 ledger rows and 0 quarantined"),
            ("runs = \"0s\"\nledger = \"0s\"\nquarantine = \"0s\"", "2 runs, 2 ledger rows and 1 quarantined"),
        ] {
            env.extend_config(&format!("[retention]\n{retention}")).await;
            assert_contains_all(env.run_cli("prune d").await.expect_success(), &[expected_summary]);
        }
        assert_eq!(env.execute_sql("SELECT still_failing FROM clean.quarantine").await, ["true"]);
    })
    .await;
}

#[tokio::test]
async fn the_rows_of_a_rule_that_no_longer_quarantines_count_as_resolved() {
    const FLOW: &str = "flow: f
datasets: {src: &shape {key: id, columns: {id: integer}}, a: *shape, b: *shape}
rules:
  a: {from: src, into: a, max_rejected: 9, steps: [{assert: id > 1, on_failure: quarantine}]}
  b: {from: src, into: b, max_rejected: 9, steps: [{assert: id > 2, on_failure: quarantine}]}";
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (1), (3)").await;
        env.extend_config("[retention]\nquarantine = \"0s\"").await;
        env.publish_flow(FLOW).await;
        env.run_cli("run d").await.expect_success();
        env.publish_flow(&FLOW.replace("{assert: id > 2, on_failure: quarantine}", "{filter: id > 2}")).await;
        assert_contains_all(env.run_cli("prune d").await.expect_success(), &["1 quarantined"]);
        assert_eq!(env.execute_sql("SELECT rule FROM clean.quarantine").await, ["a"]);
    })
    .await;
}
