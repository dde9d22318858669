//! An incremental run reads every row of each changed group exactly once.

use rulebound_core::Dialect::{Mysql, Postgres};
use rulebound_plan::documents::Backend;
use rulebound_tests::harness::{for_each_backend, for_each_dialect, with_environment};

use super::incremental::{BY_CURSOR, EVENTS, run_and_get_full_reason};
use crate::{build_copy_flow, build_flow};

const TOTALS: &str = "steps: [{aggregate: {by: id, measures: {n: sum(n)}}}]";

/// Each change keeps the number of unread source rows constant.
#[tokio::test]
async fn changes_that_preserve_the_row_count_are_detected() {
    const LATEST: &str = "steps: [{cast: {column: id, to: integer}}, {deduplicate: {by: id, order_by: n desc}}]";
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id varchar(9), n integer, at TIMESTAMP(6))").await;
        let rows = "('1', 1, '2020-01-01'), ('1', 2, '2020-01-01'), ('02', 9, '2020-01-01'), ('3', 3, '2020-01-01')";
        env.execute_sql(&format!("INSERT INTO raw.src VALUES {rows}, ('4', 4, '2024-01-01')")).await;
        let rule = format!("{BY_CURSOR}, {LATEST}");
        env.publish_flow(&build_flow("id: text, n: integer, at: timestamp", "id", "id: integer, n: integer", &rule))
            .await;
        env.run_flow().await;

        // A row moves into a group of one row.
        env.execute_sql("UPDATE raw.src SET id = '2', at = '2024-01-01' WHERE n = 2").await;
        assert_eq!(env.run_flow().await, "in=4 deduplicated=1 out=3 updated=1 unchanged=2");
        assert_eq!(env.read_table("dst").await, ["1|1", "2|9", "3|3", "4|4"]);

        // One row is deleted, and one is inserted with a cursor before the lookback.
        env.execute_sql("DELETE FROM raw.src WHERE id = '3'; INSERT INTO raw.src VALUES ('5', 5, '2020-01-01')").await;
        env.run_flow().await;
        assert_eq!(env.read_table("dst").await, ["1|1", "2|9", "3|3", "4|4", "5|5"]);

        // A new group has a changed row and a late one.
        env.execute_sql("INSERT INTO raw.src VALUES ('6', 0, '2025-01-01'), ('6', 6, '2020-01-01')").await;
        env.run_flow().await;
        assert_eq!(env.read_table("dst").await[5], "6|6");
    })
    .await;
}

#[tokio::test]
async fn a_row_whose_cursor_is_a_zero_date_is_read_once() {
    with_environment(Mysql, async |env| {
        env.execute_sql(
            "CREATE TABLE raw.src (id integer, n integer, at datetime(6) NOT NULL, KEY (at)); SET sql_mode = ''",
        )
        .await;
        env.execute_sql("INSERT INTO raw.src VALUES (1, 1, '0000-00-00'), (1, 2, '2020-01-01'), (1, 3, '2024-01-01')")
            .await;
        let rule = format!("{BY_CURSOR}, on_misfit: warn, {TOTALS}");
        env.publish_flow(&build_flow(EVENTS, "id", "id: integer, n: bigint", &rule)).await;
        env.run_flow().await;
        assert_eq!(run_and_get_full_reason(env, env.build_request()).await, "");
        assert_eq!(env.read_table("dst").await, ["1|6"]);
    })
    .await;
}

#[tokio::test]
async fn a_corrected_key_joins_its_group_even_if_it_rounded_to_the_same_value() {
    with_environment(Postgres, async |env| {
        env.execute_sql("CREATE TABLE raw.src (id numeric, n integer, at TIMESTAMP(6))").await;
        env.execute_sql(
            "INSERT INTO raw.src VALUES (2, 10, '2020-01-01'), (1.5, 5, '2020-01-01'), (9, 0, '2024-01-01')",
        )
        .await;
        env.publish_flow(&build_flow(
            EVENTS,
            "id",
            "id: integer, n: bigint",
            &format!("{BY_CURSOR}, on_misfit: warn, {TOTALS}"),
        ))
        .await;
        env.run_flow().await;
        env.execute_sql("UPDATE raw.src SET id = 2, at = '2024-01-01' WHERE id = 1.5").await;
        env.run_flow().await;
        assert_eq!(env.read_table("dst").await, ["2|15", "9|0"]);
    })
    .await;
}

#[tokio::test]
async fn composite_keys_with_equal_concatenations_are_distinct() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (a varchar(9), b varchar(9), n integer, at TIMESTAMP(6))").await;
        let steps = "[{derive: {id: \"coalesce(a, '-')\" }}, {derive: {b: \"coalesce(b, '-')\" }}, \
            {aggregate: {by: [id, b], measures: {n: sum(n)}}}]";
        let (source, target) =
            ("a: text, b: text, n: integer, at: timestamp", "id: varchar(9), b: varchar(9), n: bigint");
        env.publish_flow(&build_flow(source, "id, b", target, &format!("{BY_CURSOR}, steps: {steps}"))).await;
        for (from, to, total) in [("'x|', 'y'", "'x', '|y'", "x||y|3"), ("'', 'y'", "NULL, 'y'", "-|y|3")] {
            let rows = format!("({from}, 1, '2020-01-01'), ({to}, 2, '2020-01-01'), ('z', 'z', 9, '2024-01-01')");
            env.execute_sql(&format!("DELETE FROM clean.dst; DELETE FROM raw.src; INSERT INTO raw.src VALUES {rows}"))
                .await;
            env.run_flow().await;
            env.execute_sql(&format!(
                "DELETE FROM raw.src WHERE n = 1; INSERT INTO raw.src VALUES ({to}, 1, '2024-01-01')"
            ))
            .await;
            env.run_flow().await;
            let table = env.read_table("dst").await;
            assert!(table.contains(&total.into()), "{table:?}");
        }
    })
    .await;
}

#[tokio::test]
async fn a_masked_key_keeps_failed_rows_distinct_and_stores_no_unkeyed_hash() {
    let rule = format!(
        "{BY_CURSOR}, steps: [{{mask: {{column: id, method: hash}}}}, {{assert: n > 0, on_failure: quarantine}}]"
    );
    for_each_dialect(async |env| {
        let failing_count_query = "SELECT count(*) FROM clean.quarantine WHERE still_failing";
        env.execute_sql("CREATE TABLE raw.src (id varchar(9), n integer, at TIMESTAMP(6))").await;
        env.execute_sql("INSERT INTO raw.src VALUES ('a', 0, '2020-01-01'), ('z', 1, '2024-01-01')").await;
        env.publish_flow(&build_copy_flow("id: varchar(64), n: integer, at: timestamp", &rule)).await;
        env.run_flow().await;
        env.execute_sql("INSERT INTO raw.src VALUES ('b', 0, '2020-01-01')").await;
        env.run_flow().await;
        assert_eq!(env.execute_sql(failing_count_query).await, ["2"]);
        env.execute_sql("UPDATE raw.src SET n = 1, at = '2024-01-01' WHERE id = 'b'").await;
        env.run_flow().await;
        assert_eq!(env.execute_sql(failing_count_query).await, ["1"]);

        assert_eq!(env.count_rows("state.source_groups").await, 0);
        assert_eq!(env.count_rows("clean.quarantine WHERE source_group IS NOT NULL").await, 0);
    })
    .await;
}

#[tokio::test]
async fn inconsistent_checksums_force_a_full_run() {
    for_each_backend(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (1), (2), (3)").await;
        env.publish_flow(&build_copy_flow("id: integer", "incremental: {cursor: id}")).await;
        env.run_flow().await;
        if env.backend == Some(Backend::Pushdown) {
            env.execute_sql("DELETE FROM state.source_groups WHERE source_group = 1").await;
        } else {
            // A full run stores pages. This run adds the row that overrides them for group 4.
            env.execute_sql("INSERT INTO raw.src VALUES (4), (5)").await;
            env.run_flow().await;
            assert_eq!(env.count_rows("state.source_groups WHERE source_group = 4").await, 1);
            env.execute_sql("DELETE FROM state.source_groups WHERE source_group = 4").await;
        }
        env.execute_sql("DELETE FROM raw.src WHERE id = 2").await;
        assert_eq!(run_and_get_full_reason(env, env.build_request()).await, "the source's checksums did not add up");
        assert_eq!(run_and_get_full_reason(env, env.build_request()).await, "");
    })
    .await;
}

#[tokio::test]
async fn incremental_and_full_runs_quarantine_identical_rows() {
    with_environment(Postgres, async |env| {
        env.execute_sql("CREATE TABLE raw.src (id numeric, x double precision)").await;
        env.execute_sql("INSERT INTO raw.src VALUES (1, 1.5), (2, 'NaN'), (3, NULL), (4, 1e20)").await;
        let rule = "on_misfit: quarantine, steps: [{assert: id > 9, on_failure: quarantine}]";
        for rule in [rule.to_owned(), format!("incremental: changes, {rule}")] {
            env.publish_flow(&build_copy_flow("id: integer, x: double", &rule)).await;
            env.run_flow().await;
            assert_eq!(
                env.execute_sql("SELECT count(*), bool_and(still_failing) FROM clean.quarantine").await,
                ["4|true"]
            );
        }
    })
    .await;
}

#[tokio::test]
async fn a_failed_row_from_another_datasource_keeps_its_numbers_as_numbers() {
    super::with_remote_source(Postgres, Mysql, async |source, target| {
        source.execute_sql("CREATE TABLE raw.src (id numeric, x double precision)").await;
        source.execute_sql("INSERT INTO raw.src VALUES (1, 1.5), (2, 'NaN'), (3.5, NULL)").await;
        let rule = "on_misfit: quarantine, steps: [{assert: id > 9, on_failure: quarantine}]";
        target.publish_flow(&build_copy_flow("id: integer, x: double", rule)).await;
        target.run_flow().await;
        assert_eq!(
            target
                .execute_sql("SELECT CAST(source_row AS char) FROM clean.quarantine ORDER BY source_row ->> '$.id'")
                .await,
            [r#"{"x": 1.5, "id": 1}"#, r#"{"x": "NaN", "id": 2}"#, r#"{"x": null, "id": "3.5"}"#]
        );
    })
    .await;
}
