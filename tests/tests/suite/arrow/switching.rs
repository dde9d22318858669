//! Changing the backend of a live deployment changes no target row and adds no quarantined row.

use rulebound_core::Dialect;
use rulebound_plan::documents::Backend;
use rulebound_tests::harness::{TestEnvironment, for_each_dialect};

use super::assert_same_rows;
use crate::{build_flow, pipelines::with_remote_source};

const COLUMNS: &str = "id: integer, n: integer, x: double, m: 'decimal(9,2)', d: date, at: timestamp, tm: time, b: boolean, t: text, j: json, y: binary, u: uuid";
const ASSERT: &str = "{assert: id > 5, on_failure: quarantine}";

/// Rows 1 to 5 fail [`ASSERT`], rows 6 and 7 pass, and the others are misfits.
async fn create_source(env: &mut TestEnvironment) {
    let (binary_type, bytes) = env.choose_by_dialect(("bytea", "'\\x00ff'"), ("blob", "x'00ff'"));
    let (integer_type, decimal_type) = env.choose_by_dialect(("numeric", "numeric"), ("integer", "decimal(9,2)"));
    env.execute_sql(&format!(
        "CREATE TABLE raw.src (id integer, n {integer_type}, x double precision, m {decimal_type}, d date, at TIMESTAMP(6), tm time(6), b boolean, t text, j json, y {binary_type}, u UUID);
         INSERT INTO raw.src VALUES (1, -1, 1e23, -0.10, '0001-01-01', '2024-01-01 10:00:00.120', '01:02:03.5', TRUE, 'é\"\\\n', '{{\"b\": 1.50, \"a\": [null]}}', {bytes}, 'ffffffff-0123-4567-89ab-cdefffffffff');
         INSERT INTO raw.src (id, x, at, tm, t) VALUES (2, 5e-324, '2024-01-01', '00:00:00', ''), (3, 100, NULL, NULL, NULL), (4, 1e15, NULL, NULL, 'a'), (5, -0.00001, NULL, NULL, 'a'), (6, 1e23, NULL, NULL, 'abc'), (7, 0.1, NULL, NULL, 'def')"
    ))
    .await;
    env.execute_sql(env.choose_by_dialect(
        "INSERT INTO raw.src (id, n, m) VALUES (8, 4294967296, 1), (9, 1, 9999999999.99);
         INSERT INTO raw.src (id, x, d, at) VALUES (10, 'NaN', NULL, NULL), (11, '-Infinity', NULL, NULL), (12, 1, 'infinity', '-infinity'), (13, 1, '0044-03-15 BC', '10000-01-01')",
        "INSERT INTO raw.src (id, d, at, tm, b) VALUES (8, '2024-00-10', NULL, NULL, 0), (9, NULL, NULL, '24:00:00', 0), (10, '0000-00-00', NULL, NULL, 0), (11, '2023-02-31', '0000-00-00', NULL, 0), (12, NULL, NULL, '-25:00:00', 0), (13, NULL, NULL, NULL, 2)",
    ))
    .await;
}

async fn assert_switch_changes_nothing(
    env: &mut TestEnvironment,
    [source_columns, target_columns]: [&str; 2],
    rule: &str,
) {
    let flow = build_flow(source_columns, "id", target_columns, &format!("on_misfit: quarantine, {rule}"));
    let mut expected: Option<Vec<String>> = None;
    for backend in [Backend::Pushdown, Backend::Arrow, Backend::Pushdown] {
        env.backend = Some(backend);
        env.publish_flow(&flow).await;
        let counts = env.run_request(env.build_request()).await.counts.unwrap();
        let mut rows = env
            .execute_sql("SELECT source_row, fingerprint, still_failing FROM clean.quarantine ORDER BY fingerprint")
            .await;
        assert!(rows.len() >= 9, "{rows:?}");
        rows.extend(env.read_table("dst").await);
        if let Some(expected) = &expected {
            let added_rows = Vec::from_iter(rows.iter().filter(|row| !expected.contains(row)));
            assert!(added_rows.is_empty(), "{backend}: {added_rows:#?}");
            assert_same_rows(&rows, expected, backend.as_str());
            assert_eq!((counts.rows_inserted, counts.rows_updated, counts.rows_deleted), (0, 0, 0), "{backend}");
        }
        expected = Some(rows);
    }
}

async fn assert_local_switch_changes_nothing(target_columns: &str, rule: &str) {
    for_each_dialect(async |env| {
        create_source(env).await;
        assert_switch_changes_nothing(env, [COLUMNS, target_columns], rule).await;
    })
    .await;
}

#[tokio::test]
async fn failed_rows_of_every_type_keep_their_fingerprints() {
    assert_local_switch_changes_nothing(COLUMNS, &format!("steps: [{ASSERT}]")).await;
}

#[tokio::test]
async fn failed_groups_keep_their_fingerprints() {
    let aggregate = "{aggregate: {by: [id, x, d], measures: {total: sum(m), latest: max(at), row_count: count(*)}}}";
    assert_local_switch_changes_nothing("id: integer, x: double", &format!("steps: [{aggregate}, {ASSERT}]")).await;
}

#[tokio::test]
async fn failed_rows_with_a_masked_column_keep_their_fingerprints() {
    let mask = "{mask: {column: t, method: partial, keep_last: 1}}";
    assert_local_switch_changes_nothing(COLUMNS, &format!("steps: [{ASSERT}, {mask}]")).await;
}

#[tokio::test]
async fn failed_rows_of_an_incremental_rule_keep_their_fingerprints() {
    assert_local_switch_changes_nothing(COLUMNS, &format!("incremental: {{cursor: id}}, steps: [{ASSERT}]")).await;
}

async fn assert_remote_switch_changes_nothing(source_dialect: Dialect, target_dialect: Dialect) {
    with_remote_source(source_dialect, target_dialect, async |source, target| {
        create_source(source).await;
        // JSON cannot be copied into MySQL, which would round its numbers.
        let columns = target.choose_by_dialect(COLUMNS.into(), COLUMNS.replace(" j: json,", ""));
        assert_switch_changes_nothing(target, [&columns, &columns], &format!("steps: [{ASSERT}]")).await;
    })
    .await;
}

#[tokio::test]
async fn failed_rows_from_postgres_keep_their_fingerprints_in_mysql() {
    assert_remote_switch_changes_nothing(Dialect::Postgres, Dialect::Mysql).await;
}

#[tokio::test]
async fn failed_rows_from_mysql_keep_their_fingerprints_in_postgres() {
    assert_remote_switch_changes_nothing(Dialect::Mysql, Dialect::Postgres).await;
}
