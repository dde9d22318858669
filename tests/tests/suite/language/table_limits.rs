//! The engines' limits on the size of an index entry and of a row.

use rulebound_core::Dialect;
use rulebound_tests::harness::{TestEnvironment, for_each_dialect, with_environment};

use crate::{assert_contains_all, build_copy_flow};

fn generate_incompressible_text(length: usize) -> String {
    let mut random = fastrand::Rng::with_seed(length as u64);
    std::iter::repeat_with(|| random.alphanumeric()).take(length).collect()
}

#[tokio::test]
async fn an_oversized_text_key_is_a_misfit() {
    for_each_dialect(async |env| {
        let (key_type, max_length) = env.choose_by_dialect(("text", 2_692), ("varchar(768)", 768));
        env.execute_sql("CREATE TABLE raw.src (id text)").await;
        let rows = [1, max_length, max_length + 1, 3_000, 9_000]
            .map(|length| vec![Some(generate_incompressible_text(length))]);
        env.insert_rows("raw.src", &rows).await;
        env.publish_flow(&crate::build_flow("id: text", "id", &format!("id: {key_type}"), "on_misfit: quarantine"))
            .await;
        assert_eq!(env.run_flow().await, "in=5 rejected=3 out=2 inserted=2 quarantined=3");
        assert_eq!(env.execute_sql("SELECT DISTINCT column_name, cause FROM clean.quarantine").await, ["id|too_long"]);
    })
    .await;
}

#[tokio::test]
async fn every_btree_index_of_the_target_limits_its_columns() {
    // The index, and the ids of the rows that fit it.
    let cases = [
        ("ON clean.dst (a)", "1,2,4"),
        ("ON clean.dst_1 (a)", "1,2,4"),
        ("ON clean.dst (lower(a))", "1,2,4"),
        ("ON clean.dst (upper(trim(\"B b\")) DESC)", "1,2,3"),
        ("ON clean.dst (a text_pattern_ops) WHERE id > 0", "1,2,4"),
        ("ON clean.dst (id, a, \"B b\")", "1"),
        ("ON clean.dst (id) INCLUDE (a)", "1,2,4"),
        ("ON clean.dst (md5(a))", "1,2,3,4"),
        ("ON clean.dst (left(a, 10))", "1,2,3,4"),
        ("ON clean.dst (a) WHERE length(a) < 100", "1,2,3,4"),
        ("ON clean.dst USING hash (a)", "1,2,3,4"),
    ];
    with_environment(Dialect::Postgres, async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer, a text, \"B b\" text)").await;
        let rows =
            [(1, 1_300, 1_301), (2, 1_400, 1_401), (3, 3_000, 1), (4, 1, 3_000)].map(|(id, a_length, b_length)| {
                [id.to_string(), generate_incompressible_text(a_length), generate_incompressible_text(b_length)]
                    .map(Some)
                    .into()
            });
        env.insert_rows("raw.src", &rows).await;
        for (index, expected_ids) in cases {
            env.execute_sql(&format!(
                "DROP TABLE IF EXISTS clean.dst;
                 CREATE TABLE clean.dst (id integer PRIMARY KEY, a text, \"B b\" varchar(4000)) PARTITION BY RANGE (id);
                 CREATE TABLE clean.dst_1 PARTITION OF clean.dst DEFAULT; CREATE INDEX {index}"
            ))
            .await;
            env.publish_flow(&build_copy_flow("id: integer, a: text, B b: text", "on_misfit: quarantine")).await;
            env.run_flow().await;
            let query = "SELECT string_agg(id::text, ',' ORDER BY id) FROM clean.dst";
            assert_eq!(env.execute_sql(query).await, [expected_ids], "{index}");
            env.publish_flow(&build_copy_flow("id: integer, a: text, B b: text", "on_misfit: warn")).await;
            assert_contains_all(env.run_flow().await, &["out=4"]);
        }
    })
    .await;
}

#[tokio::test]
async fn no_length_near_the_limit_of_a_composite_index_fails_the_run() {
    with_environment(Dialect::Postgres, async |env| {
        let columns = "id integer PRIMARY KEY, flag boolean, a text, n bigint, c char(200), x bytea";
        env.execute_sql(&format!("CREATE TABLE raw.src ({columns}); CREATE TABLE clean.dst ({columns}); CREATE INDEX ON clean.dst (flag, a, n, c, x)")).await;
        let rows = (2_300..2_550).map(|length: usize| {
            let [text, padded] = [length, 150].map(generate_incompressible_text);
            let flag = length.is_multiple_of(2).then(|| "true".into());
            vec![Some(length.to_string()), flag, Some(text), Some("1".into()), Some(padded), Some("abc".into())]
        });
        env.insert_rows("raw.src", &rows.collect::<Vec<_>>()).await;
        env.publish_flow(&build_copy_flow("id: integer, flag: boolean, a: text, n: bigint, c: text, x: binary", "on_misfit: reject")).await;
        let counts = env.run_request(env.build_request()).await.counts.unwrap();
        assert!(counts.rows_inserted > 130 && counts.rows_rejected > 50, "{counts:?}");
    })
    .await;
}

/// Copies a row of 4-byte characters at the full declared length, then updates it.
async fn assert_copies_wide_row(env: &mut TestEnvironment, column_count: usize, length: usize, rule: &str) {
    let join_columns =
        |format_column: &dyn Fn(usize) -> String| (0..column_count).map(format_column).collect::<Vec<_>>().join(", ");
    let source_type = if length <= 10 { format!("varchar({length})") } else { "text".into() };
    let definitions = join_columns(&|index| format!("c{index} {source_type}"));
    env.execute_sql(&format!(
        "DROP TABLE IF EXISTS raw.src, clean.dst; CREATE TABLE raw.src (id integer, {definitions})"
    ))
    .await;
    env.execute_sql(&format!(
        "INSERT INTO raw.src VALUES (1, {})",
        join_columns(&|_| format!("repeat('😀', {length})"))
    ))
    .await;
    env.publish_flow(&build_copy_flow(
        &format!("id: integer, {}", join_columns(&|index| format!("c{index}: varchar({length})"))),
        rule,
    ))
    .await;
    assert_eq!(env.run_flow().await, "in=1 out=1 inserted=1");
    env.execute_sql("UPDATE raw.src SET c1 = 'x'").await;
    assert_eq!(env.run_flow().await, "in=1 out=1 updated=1");
    assert_eq!(env.read_table("dst").await, env.execute_sql("SELECT * FROM raw.src").await);
}

#[tokio::test]
async fn wide_targets_are_created_and_written() {
    for_each_dialect(async |env| {
        for (column_count, length) in [(20, 1_000), (60, 50), (190, 63), (180, 100), (300, 5)] {
            for rule in ["on_misfit: quarantine", "steps: [{deduplicate: {by: id}}]", "incremental: {cursor: id}"] {
                assert_copies_wide_row(env, column_count, length, rule).await;
            }
        }
    })
    .await;
}

#[tokio::test]
async fn a_column_created_as_longtext_keeps_its_declared_length() {
    with_environment(Dialect::Mysql, async |env| {
        assert_copies_wide_row(env, 20, 1_000, "on_misfit: reject").await;
        env.execute_sql("UPDATE raw.src SET c0 = repeat('x', 1001)").await;
        let query =
            "SELECT data_type FROM information_schema.columns WHERE table_schema = '{clean}' AND column_name = 'c0'";
        assert_eq!(env.execute_sql(query).await, ["longtext"]);
        env.execute_sql("INSERT INTO raw.src (id) VALUES (2)").await;
        assert_eq!(env.run_flow().await, "in=2 rejected=1 out=1 inserted=1");
    })
    .await;
}

#[tokio::test]
async fn a_stage_of_partial_results_holds_wide_rows() {
    for_each_dialect(async |env| {
        let names: Vec<_> = (0..60).map(|index| format!("c{index}")).collect();
        let join_columns =
            |suffix: &str| names.iter().map(|name| format!("{name}{suffix}")).collect::<Vec<_>>().join(", ");
        // In utf8mb4, these columns would take four times as much of a row.
        let charset = env.choose_by_dialect("", "CHARSET latin1");
        env.execute_sql(&format!("CREATE TABLE raw.src (id integer, {}) {charset}", join_columns(" varchar(500)")))
            .await;
        env.execute_sql(&format!("INSERT INTO raw.src VALUES (1{})", ", repeat('é', 500)".repeat(names.len()))).await;
        // Each `deduplicate` adds a nested query, and a stage holds only twelve.
        let steps = ["{deduplicate: {by: id}}"; 14].join(", ");
        env.publish_flow(&build_copy_flow(
            &format!("id: integer, {}", join_columns(": text")),
            &format!("steps: [{steps}]"),
        ))
        .await;
        env.run_flow().await;
        assert_eq!(env.read_table("dst").await, env.execute_sql("SELECT * FROM raw.src").await);
    })
    .await;
}

#[tokio::test]
async fn a_table_that_mysql_cannot_create_is_refused_with_the_limit() {
    with_environment(Dialect::Mysql, async |env| {
        env.execute_sql("CREATE TABLE raw.src (id text)").await;
        assert_contains_all(
            env.expect_publish_error(&build_copy_flow("id: varchar(1000)", "")).await,
            &["BINDING_MISMATCH", "4000 bytes", "3072", "key_hash"],
        );
        let columns: String = (0..250).map(|index| format!(", c{index}: text")).collect();
        assert_contains_all(
            env.expect_publish_error(&build_copy_flow(&format!("id: integer{columns}"), "")).await,
            &["251 columns", "8126", "split"],
        );
    })
    .await;
}
