use rulebound_api::proto::DispatchRequest;
use rulebound_tests::harness::for_each_dialect;

use crate::{assert_contains_all, build_copy_flow, build_flow};

#[tokio::test]
async fn each_failure_policy_handles_invalid_casts() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer, v text); INSERT INTO raw.src VALUES (1, '42'), (2, '4x'), (3, ''), (4, '3000000000'), (5, NULL)").await;
        let build_policy_flow = |policy: &str| build_flow("id: integer, v: text", "id", "id: integer, v: integer", &format!("write: replace, steps: [{{cast: {{column: v, to: integer}}, name: number, on_failure: {policy}}}]"));
        env.publish_flow(&build_policy_flow("fail")).await;
        assert_contains_all(env.expect_run_failure().await, &["ROWS_FAILED", "3 rows failed step `number`"]);
        assert_eq!(env.read_table("dst").await, [""; 0]);
        for (policy, counts, rows) in [
            ("reject", "in=5 rejected=3 out=2 inserted=2", &["1|42", "5|NULL"][..]),
            ("quarantine", "in=5 rejected=3 out=2 unchanged=2 quarantined=3", &["1|42", "5|NULL"]),
            ("warn", "in=5 out=5 inserted=3 unchanged=2 warned=3", &["1|42", "2|NULL", "3|NULL", "4|NULL", "5|NULL"]),
        ] {
            env.publish_flow(&build_policy_flow(policy)).await;
            assert_eq!(env.run_flow().await, counts);
            assert_eq!(env.read_table("dst").await, rows);
        }
        let quarantine_rows = env.execute_sql("SELECT rule, step, column_name, reason, cause, source_row FROM clean.quarantine").await;
        assert!(quarantine_rows.len() == 3 && quarantine_rows.contains(&r#"r|number|v|number|invalid_value|{"v": "4x", "id": 2}"#.into()), "{quarantine_rows:?}");
    })
    .await;
}

#[tokio::test]
async fn a_failed_run_changes_neither_target_nor_quarantine() {
    for_each_dialect(async |env| {
        env.execute_sql(
            "CREATE TABLE raw.src (id integer, amount integer); INSERT INTO raw.src VALUES (1, 20), (2, -1)",
        )
        .await;
        env.execute_sql(
            "CREATE TABLE clean.dst (id integer PRIMARY KEY, amount integer); INSERT INTO clean.dst VALUES (1, 10)",
        )
        .await;
        let build_limited_flow = |limit: &str| {
            build_copy_flow(
                "id: integer, amount: integer",
                &format!("max_rejected: {limit}, steps: [{{assert: amount >= 0, on_failure: quarantine}}]"),
            )
        };
        for limit in ["10%", "49.9%", "0"] {
            env.publish_flow(&build_limited_flow(limit)).await;
            let run = env.dispatch_and_wait(env.build_request()).await.unwrap();
            assert_contains_all(
                format!("{} {:?}", run.rule, run.error),
                &["r ", "TOO_MANY_REJECTED", "1 of 2 rows", limit],
            );
            assert_eq!(
                (env.read_table("dst").await, env.read_table("quarantine").await),
                (vec!["1|10".into()], vec![])
            );
        }
        for limit in ["50%", "1"] {
            env.publish_flow(&build_limited_flow(limit)).await;
            assert_contains_all(env.run_flow().await, &["quarantined=1"]);
        }
    })
    .await;
}

#[tokio::test]
async fn the_quarantine_keeps_history_without_duplicates() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (2), (7), (7)").await;
        env.publish_flow(&build_copy_flow("id: integer", "steps: [{assert: id < 0, on_failure: quarantine}]")).await;
        let build_request = |id: &str| DispatchRequest { request_id: id.into(), ..env.build_request() };
        let (first_request, second_request) = (build_request("A"), build_request("B"));
        let first = env.run_request(first_request).await.id;
        env.execute_sql("UPDATE raw.src SET id = 3 WHERE id = 2").await;
        let second = env.run_request(second_request.clone()).await.id;
        assert_eq!(env.run_request(second_request).await.id, second);
        let mut quarantine_rows =
            env.execute_sql("SELECT source_row, still_failing, first_run_id, run_id FROM clean.quarantine").await;
        quarantine_rows.sort();
        let format_row = |id: u8, is_failing: bool, first_run_id: &str, last_run_id: &str| {
            format!("{{\"id\": {id}}}|{is_failing}|{first_run_id}|{last_run_id}")
        };
        assert_eq!(
            quarantine_rows,
            [
                format_row(2, false, &first, &first),
                format_row(3, true, &second, &second),
                format_row(7, true, &first, &second),
                format_row(7, true, &first, &second)
            ]
        );
    })
    .await;
}

#[tokio::test]
async fn a_rejected_misfit_is_not_also_counted_as_a_warning() {
    for_each_dialect(async |env| {
        env.execute_sql(
            "CREATE TABLE raw.src (id integer, v text); INSERT INTO raw.src VALUES (NULL, 'long'), (1, 'long')",
        )
        .await;
        env.publish_flow(&build_flow("id: integer, v: text", "id", "v: varchar(1), id: integer", "on_misfit: warn"))
            .await;
        assert_eq!(
            (env.run_flow().await, env.read_table("dst").await),
            ("in=2 rejected=1 out=1 inserted=1 warned=1".into(), vec!["NULL|1".into()])
        );
    })
    .await;
}
