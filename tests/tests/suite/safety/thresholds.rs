//! `max_rejected` and `max_deleted`, and their defaults.

use rulebound_api::proto::DispatchRequest;
use rulebound_tests::harness::{TestEnvironment, for_each_dialect};

use super::{WINDOW, WINDOW_PARAMETERS, build_window_request};
use crate::{assert_contains_all, build_flow};

const CAST: &str = "{cast: {column: amount, to: integer}, on_failure: reject}";

fn build_threshold_flow(key: &str, rule: &str) -> String {
    build_flow("id: integer, day: date, amount: text", key, "id: integer, day: date, amount: integer", rule)
}

/// 100 rows for each day, from 1 May 2024.
async fn create_source(env: &mut TestEnvironment, row_count: u32) {
    env.execute_sql("CREATE TABLE raw.src (id integer, day date, amount text)").await;
    env.insert_generated_rows("raw.src", 1..=row_count, |n| format!("{n}|2024-05-{:02}|10", (n - 1) / 100 + 1)).await;
}

#[tokio::test]
async fn by_default_a_run_that_rejects_most_rows_writes_nothing() {
    for_each_dialect(async |env| {
        create_source(env, 1_000).await;
        for strategy in ["replace", "upsert", "deduplication_key", "partition_replace, partition: {by: day}"] {
            env.execute_sql("UPDATE raw.src SET amount = '10'").await;
            env.publish_flow(&build_threshold_flow("id", &format!("write: {strategy}, steps: [{CAST}]"))).await;
            env.run_flow().await;
            env.execute_sql("UPDATE raw.src SET amount = '$10' WHERE id > 1").await;
            assert_contains_all(
                env.expect_run_failure().await,
                &["TOO_MANY_REJECTED", "999 of 1000 rows", "max_rejected"],
            );
            assert_eq!(env.count_rows("clean.dst").await, 1_000);
        }
        // Exactly half is within the default.
        env.execute_sql(
            "UPDATE raw.src SET amount = '10' WHERE id % 2 = 0; UPDATE raw.src SET amount = 'x' WHERE id = 1",
        )
        .await;
        assert_contains_all(env.run_flow().await, &["rejected=500 "]);
        // Up to 100 rows are also within the default, at any ratio.
        env.execute_sql(
            "DELETE FROM raw.src WHERE id > 101; UPDATE raw.src SET amount = CASE WHEN id = 101 THEN '1' ELSE 'x' END",
        )
        .await;
        assert_contains_all(env.run_flow().await, &["in=101 rejected=100 "]);
    })
    .await;
}

#[tokio::test]
async fn by_default_a_run_does_not_delete_most_of_the_target() {
    for key in ["id", ""] {
        for_each_dialect(async |env| {
            create_source(env, 700).await;
            env.publish_flow(&build_threshold_flow(key, &format!("write: replace, steps: [{CAST}]"))).await;
            env.run_flow().await;
            // Deletes that are offset by inserts are not counted.
            env.execute_sql("UPDATE raw.src SET id = id + 1000").await;
            assert_eq!(env.run_flow().await, "in=700 out=700 inserted=700 deleted=700");

            env.execute_sql("DELETE FROM raw.src WHERE id > 1005").await;
            let failed = env.run_cli("run d --request-id night").await;
            assert_eq!(failed.code, 1);
            assert_contains_all(failed.stderr, &["TOO_MANY_DELETED", "695 of the 700 rows", "--allow-deletes"]);
            assert_contains_all(env.run_cli("preview d").await.stderr, &["TOO_MANY_DELETED"]);
            assert_contains_all(
                env.expect_request_failure(DispatchRequest { rebuild: true, ..env.build_request() }).await,
                &["TOO_MANY_DELETED"],
            );
            assert_eq!(env.count_rows("clean.dst").await, 700);
            env.run_cli("run d --request-id night --allow-deletes").await.expect_success();
            assert_eq!(env.count_rows("clean.dst").await, 5);
        })
        .await;
    }
}

#[tokio::test]
async fn max_deleted_is_a_count_or_a_percentage_of_the_scope() {
    for_each_dialect(async |env| {
        create_source(env, 1_000).await;
        let build_window_flow = |options: &str| {
            build_threshold_flow("id", &format!("{WINDOW}, {WINDOW_PARAMETERS}, {options} steps: [{CAST}]"))
        };
        env.publish_flow(&build_window_flow("")).await;
        env.run_request(build_window_request(env, 1, 11)).await;
        env.execute_sql("DELETE FROM raw.src WHERE id <= 11").await;
        for limit in ["10", "10%"] {
            env.publish_flow(&build_window_flow(&format!("max_deleted: {limit},"))).await;
            assert_contains_all(
                env.expect_request_failure(build_window_request(env, 1, 2)).await,
                &["TOO_MANY_DELETED", "11 of the 100 rows"],
            );
        }
        assert_contains_all(
            TestEnvironment::format_counts(&env.run_request(build_window_request(env, 1, 3)).await),
            &["deleted=11"],
        );

        env.execute_sql("DELETE FROM raw.src WHERE id <= 200").await;
        env.publish_flow(&build_window_flow("")).await;
        assert_contains_all(
            env.expect_request_failure(build_window_request(env, 1, 3)).await,
            &["TOO_MANY_DELETED", "189 of the 189 rows"],
        );
        env.publish_flow(&build_window_flow("allow_empty: true,")).await;
        assert_contains_all(
            TestEnvironment::format_counts(&env.run_request(build_window_request(env, 1, 3)).await),
            &["deleted=189"],
        );

        env.execute_sql("DELETE FROM raw.src WHERE id > 201 AND id <= 400 AND id <> 301").await;
        env.execute_sql("DELETE FROM raw.src WHERE id > 400").await;
        env.publish_flow(&build_threshold_flow(
            "id",
            &format!("write: partition_replace, partition: {{by: day}}, steps: [{CAST}]"),
        ))
        .await;
        assert_contains_all(env.expect_run_failure().await, &["TOO_MANY_DELETED", "198 of the 200 rows"]);
    })
    .await;
}

#[tokio::test]
async fn a_scope_of_any_size_is_never_emptied_because_its_rows_failed() {
    for_each_dialect(async |env| {
        create_source(env, 3).await;
        for strategy in ["write: replace", WINDOW] {
            env.execute_sql("UPDATE raw.src SET amount = '10'").await;
            let options = "allow_empty: true, max_rejected: 100%, max_deleted: 100%";
            env.publish_flow(&build_threshold_flow(
                "id",
                &format!("{strategy}, {WINDOW_PARAMETERS}, {options}, steps: [{CAST}]"),
            ))
            .await;
            env.run_request(build_window_request(env, 1, 2)).await;
            env.execute_sql("UPDATE raw.src SET amount = 'x'").await;
            let request = DispatchRequest { allow_deletes: true, ..build_window_request(env, 1, 2) };
            assert_contains_all(
                env.expect_request_failure(request).await,
                &["EMPTY_RESULT", "rejecting 3 rows", "delete 3 rows"],
            );
            assert_eq!(env.count_rows("clean.dst").await, 3);
        }
    })
    .await;
}

#[tokio::test]
async fn the_rejected_percentage_counts_only_rows_that_could_be_rejected() {
    for_each_dialect(async |env| {
        create_source(env, 3_000).await;
        env.execute_sql("UPDATE raw.src SET amount = 'x' WHERE id <= 90").await;
        let source = "id: integer, day: date, amount: text";
        let aggregate = "{aggregate: {by: day, measures: {n: count(*)}}}";
        let window = format!("{WINDOW}, {WINDOW_PARAMETERS}, max_rejected: 10%");
        let filter = "{filter: 'day >= :since and day < :until'}";
        for flow in [
            build_threshold_flow("id", &format!("{window}, steps: [{CAST}]")),
            build_threshold_flow(
                "id",
                &format!("{WINDOW_PARAMETERS}, max_rejected: 10%, on_misfit: reject, steps: [{filter}, {CAST}]"),
            ),
            build_flow(source, "day", "day: date, n: bigint", &format!("{window}, steps: [{CAST}, {aggregate}]")),
        ] {
            env.execute_sql("DROP TABLE IF EXISTS clean.dst").await;
            env.publish_flow(&flow).await;
            assert_contains_all(
                env.expect_request_failure(build_window_request(env, 1, 2)).await,
                &["TOO_MANY_REJECTED", "90 of 100 rows"],
            );
            // Invalid rows outside the window are not counted.
            env.run_request(build_window_request(env, 2, 3)).await;
        }
        assert_contains_all(
            env.expect_request_failure(build_window_request(env, 3, 2)).await,
            &["INVALID_REQUEST", "`since` is 2024-05-03"],
        );

        let steps = format!("steps: [{aggregate}, {{assert: \"day = '2024-05-01'\", on_failure: reject}}]");
        env.publish_flow(&build_flow(source, "day", "day: date, n: bigint", &format!("max_rejected: 10%, {steps}")))
            .await;
        assert_contains_all(env.expect_run_failure().await, &["TOO_MANY_REJECTED", "29 of 30 rows"]);
    })
    .await;
}

#[tokio::test]
async fn the_rejected_percentage_of_an_incremental_run_counts_the_whole_source() {
    for_each_dialect(async |env| {
        create_source(env, 1_000).await;
        env.publish_flow(&build_threshold_flow(
            "id",
            &format!("incremental: {{cursor: id}}, max_rejected: 10%, steps: [{CAST}]"),
        ))
        .await;
        env.run_flow().await;
        env.execute_sql("INSERT INTO raw.src VALUES (1001, NULL, 'x'), (1002, NULL, '1')").await;
        assert_eq!(env.run_flow().await, "in=3 rejected=1 out=2 inserted=1 unchanged=1");
        env.insert_generated_rows("raw.src", 1_003..=1_200, |n| format!("{n}|NULL|x")).await;
        assert_contains_all(env.expect_run_failure().await, &["TOO_MANY_REJECTED", "198 of 1200 rows"]);
    })
    .await;
}

#[tokio::test]
async fn an_optional_lookup_that_loses_most_of_its_rows_fails_the_run() {
    for_each_dialect(async |env| {
        create_source(env, 300).await;
        env.publish_flow(&format!(
            "flow: f\ndatasets:\n  src: {{columns: {{id: integer, amount: text}}}}\n  dst: {{key: id, columns: {{id: integer, v: integer}}}}\n\
             rules:\n  r: {{from: src, into: dst, steps: [{{lookup: {{dataset: src, match: {{id: id}}, take: {{v: amount}}, optional: true, steps: [{CAST}]}}}}]}}"
        ))
        .await;
        env.run_flow().await;
        env.execute_sql("UPDATE raw.src SET amount = 'x'").await;
        assert_contains_all(env.expect_run_failure().await, &["TOO_MANY_REJECTED", "300 of 300 rows in the dataset of `lookup_1`"]);
        assert_eq!(env.count_rows("clean.dst WHERE v = 10").await, 300);
    })
    .await;
}
