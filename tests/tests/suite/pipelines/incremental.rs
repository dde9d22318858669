use rulebound_api::proto::DispatchRequest;
use rulebound_core::Dialect::{Mysql, Postgres};
use rulebound_plan::documents::Backend;
use rulebound_tests::harness::{TestEnvironment, for_each_dialect, with_environment};

use crate::{assert_contains_all, build_copy_flow};

pub(super) const EVENTS: &str = "id: integer, n: integer, at: timestamp";
pub(super) const BY_CURSOR: &str = "incremental: {cursor: at, lookback: 10m}";

/// Row 9 has an old cursor, so only a full run reads it.
async fn publish_events_flow(env: &mut TestEnvironment, rule: &str) {
    env.execute_sql("CREATE TABLE raw.src (id integer, n integer, at TIMESTAMP(6)); INSERT INTO raw.src VALUES (9, 9, '2020-01-01')").await;
    env.publish_flow(&build_copy_flow(EVENTS, rule)).await;
}

pub(super) async fn run_and_get_full_reason(env: &TestEnvironment, request: DispatchRequest) -> String {
    let run = env.run_request(request).await;
    assert_eq!(run.incremental, run.full_because.is_empty());
    run.full_because
}

#[tokio::test]
async fn a_row_committed_late_with_an_earlier_cursor_is_loaded_once() {
    for_each_dialect(async |env| {
        publish_events_flow(env, BY_CURSOR).await;
        let mut late = env.open_connection().await;
        late.fetch_rows(&env.expand_schemas("BEGIN; INSERT INTO raw.src VALUES (1, 1, '2024-05-01 10:00')")).await;
        env.execute_sql("INSERT INTO raw.src VALUES (2, 2, '2024-05-01 10:05')").await;
        assert_eq!(env.run_flow().await, "in=2 out=2 inserted=2");
        late.fetch_rows("COMMIT").await;
        assert_eq!(env.run_flow().await, "in=2 out=2 inserted=1 unchanged=1");

        // Before the lookback, the checksum detects an insert. It detects an update only if the cursor changes.
        env.execute_sql("INSERT INTO raw.src VALUES (3, 3, '2021-01-01'); UPDATE raw.src SET n = 0 WHERE id = 9").await;
        assert_eq!(env.run_flow().await, "in=3 out=3 inserted=1 unchanged=2");
        assert_contains_all(
            env.run_cli("run d --full").await.expect_success(),
            &["read all of the source, as it was asked to", "1 updated"],
        );
        env.execute_sql("UPDATE raw.src SET n = 7, at = '2022-01-01' WHERE id = 9").await;
        assert_eq!(env.run_flow().await, "in=3 out=3 updated=1 unchanged=2");
    })
    .await;
}

#[tokio::test]
async fn rows_at_the_watermark_are_loaded_and_only_a_commit_advances_it() {
    for_each_dialect(async |env| {
        publish_events_flow(env, "incremental: {cursor: at, lookback: 0s}, steps: [{assert: n > 0}]").await;
        env.execute_sql("INSERT INTO raw.src VALUES (1, 1, '2024-05-01 10:00')").await;
        env.run_flow().await;
        env.execute_sql("INSERT INTO raw.src VALUES (2, 2, '2024-05-01 10:00')").await;
        assert_eq!(env.run_flow().await, "in=2 out=2 inserted=1 unchanged=1");
        let checkpoint = env.execute_sql("SELECT reached FROM state.positions WHERE reached LIKE '%mark%'").await;
        assert_contains_all(&checkpoint[0], &["2024-05-01 10:00:00"]);
        assert_eq!(env.run_flow().await, "in=2 out=2 unchanged=2");

        env.execute_sql(
            "UPDATE raw.src SET n = 5, at = '2024-06-01' WHERE id = 1; INSERT INTO raw.src VALUES (3, 0, '2024-07-01')",
        )
        .await;
        assert_contains_all(env.expect_run_failure().await, &["ROWS_FAILED"]);
        assert_eq!(
            env.execute_sql("SELECT reached FROM state.positions WHERE reached LIKE '%mark%'").await,
            checkpoint
        );
        env.execute_sql("UPDATE raw.src SET n = 3 WHERE id = 3").await;
        assert_eq!(env.run_flow().await, "in=3 out=3 inserted=1 updated=1 unchanged=1");
    })
    .await;
}

#[tokio::test]
async fn a_future_or_null_cursor_hides_no_change() {
    for_each_dialect(async |env| {
        publish_events_flow(env, BY_CURSOR).await;
        env.execute_sql("INSERT INTO raw.src VALUES (1, 1, '2024-05-01'), (2, 2, '9999-01-01'), (3, 3, NULL)").await;
        env.run_flow().await;
        env.execute_sql("UPDATE raw.src SET n = 0 WHERE id < 9; UPDATE raw.src SET at = '2024-05-02' WHERE id = 1")
            .await;
        assert_eq!(env.run_flow().await, "in=3 out=3 updated=3");
    })
    .await;
}

#[tokio::test]
async fn date_and_integer_cursors_look_back_in_their_own_units() {
    for (ty, lookback, [old, recent, newest]) in
        [("date", "1h", ["2024-04-29", "2024-04-30", "2024-05-01"]), ("bigint", "5", ["94", "95", "100"])]
    {
        for_each_dialect(async |env| {
            env.execute_sql(&format!("CREATE TABLE raw.src (id integer, at {ty}); INSERT INTO raw.src VALUES (1, '{old}'), (2, '{recent}'), (3, '{newest}')")).await;
            let rule = format!("incremental: {{cursor: at, lookback: {lookback}}}");
            env.publish_flow(&build_copy_flow(&format!("id: integer, at: {ty}"), &rule)).await;
            assert_eq!([env.run_flow().await, env.run_flow().await], ["in=3 out=3 inserted=3", "in=2 out=2 unchanged=2"]);
        })
        .await;
    }
}

#[tokio::test]
async fn a_second_row_for_an_old_key_fails_as_in_a_full_run() {
    for_each_dialect(async |env| {
        publish_events_flow(env, BY_CURSOR).await;
        env.execute_sql("INSERT INTO raw.src VALUES (1, 1, '2024-05-01')").await;
        env.run_flow().await;
        env.execute_sql("INSERT INTO raw.src VALUES (9, 0, '2024-05-02')").await;
        assert_contains_all(env.expect_run_failure().await, &["DUPLICATE_KEY"]);
    })
    .await;
}

#[tokio::test]
async fn a_change_that_affects_unread_rows_forces_a_full_run() {
    const FLOW: &str = "flow: f
datasets:
  src: {columns: {id: integer, at: timestamp}}
  names: {columns: {id: integer, name: text}}
  dst: {key: id, columns: {id: integer, name: text}}
rules:
  r:
    from: src
    into: dst
    incremental: {cursor: at}
    parameters: {suffix: {type: text, default: a}}
    steps: [{lookup: {dataset: names, match: {id: id}, take: {name: name}}}, {derive: {name: name || :suffix}}]";
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer, at TIMESTAMP(6)); INSERT INTO raw.src VALUES (1, '2020-01-01'), (2, '2024-01-01')").await;
        env.execute_sql("CREATE TABLE raw.names (id integer, name text); INSERT INTO raw.names VALUES (1, 'x'), (2, 'y')").await;
        env.publish_flow(FLOW).await;
        assert_eq!(run_and_get_full_reason(env, env.build_request()).await, "the target has no position");
        env.publish_flow(FLOW).await;
        assert_eq!(run_and_get_full_reason(env, env.build_request()).await, "");

        env.execute_sql("UPDATE raw.names SET name = 'z' WHERE id = 1").await;
        assert_eq!(run_and_get_full_reason(env, env.build_request()).await, "a lookup changed");
        env.execute_sql("DELETE FROM clean.dst").await;
        assert_eq!(run_and_get_full_reason(env, env.build_request()).await, "the target is empty");
        let other = DispatchRequest { parameters: [("suffix".into(), "b".into())].into(), ..env.build_request() };
        assert_contains_all(run_and_get_full_reason(env, other).await, &["a parameter"]);
        let changed = FLOW.replace("default: a", "default: c");
        env.publish_flow(&changed).await;
        assert_eq!(run_and_get_full_reason(env, env.build_request()).await, "the plan is new");

        // The same plan again, after another plan has written the target.
        env.publish_flow(&FLOW.replace("    incremental: {cursor: at}\n", "")).await;
        env.run_flow().await;
        env.publish_flow(&changed).await;
        assert_eq!(run_and_get_full_reason(env, env.build_request()).await, "the target has no position");
        assert_eq!(env.read_table("dst").await, ["1|zc", "2|yc"]);
    })
    .await;
}

#[tokio::test]
async fn change_tracking_detects_a_replaced_table_or_column() {
    with_environment(Postgres, async |env| {
        env.execute_sql("CREATE TABLE raw.next AS SELECT 9 AS id, 0 AS n, CAST('2020-01-01' AS TIMESTAMP(6)) AS at")
            .await;
        publish_events_flow(env, "incremental: changes").await;
        env.run_flow().await;
        env.execute_sql("DROP TABLE raw.src; ALTER TABLE raw.next RENAME TO src").await;
        assert_eq!(
            run_and_get_full_reason(env, env.build_request()).await,
            "the source or a column of it was replaced"
        );
        assert_eq!(env.read_table("dst").await, ["9|0|2020-01-01 00:00:00"]);

        env.execute_sql("ALTER TABLE raw.src DROP n, ADD n integer DEFAULT 7").await;
        assert_eq!(
            run_and_get_full_reason(env, env.build_request()).await,
            "the source or a column of it was replaced"
        );
        assert_eq!(env.read_table("dst").await, ["9|7|2020-01-01 00:00:00"]);
        env.execute_sql("ALTER TABLE raw.src ADD unused integer").await;
        assert_eq!(run_and_get_full_reason(env, env.build_request()).await, "");
        env.execute_sql("CREATE TABLE raw.child () INHERITS (raw.src)").await;
        assert_contains_all(env.expect_run_failure().await, &["SCHEMA_DRIFT", "other tables inherit"]);

        env.execute_sql(
            "DROP TABLE raw.child; ALTER TABLE raw.src RENAME TO base; CREATE VIEW raw.src AS SELECT * FROM raw.base",
        )
        .await;
        assert_contains_all(
            env.expect_publish_error(&build_copy_flow(EVENTS, "incremental: changes")).await,
            &["not a table", "`cursor`"],
        );
    })
    .await;
    with_environment(Mysql, async |env| {
        publish_events_flow(env, BY_CURSOR).await;
        assert_contains_all(
            env.expect_publish_error(&build_copy_flow(EVENTS, "incremental: changes")).await,
            &["BINDING_MISMATCH", "MySQL"],
        );
    })
    .await;
}

#[tokio::test]
async fn a_materialized_view_supports_a_cursor() {
    with_environment(Postgres, async |env| {
        env.execute_sql("CREATE TABLE raw.base AS SELECT 1 AS id; CREATE MATERIALIZED VIEW raw.src AS TABLE raw.base")
            .await;
        env.publish_flow(&build_copy_flow("id: integer", "incremental: {cursor: id}")).await;
        env.run_flow().await;
        env.execute_sql("INSERT INTO raw.base VALUES (0), (2); REFRESH MATERIALIZED VIEW raw.src").await;
        assert_eq!(run_and_get_full_reason(env, env.build_request()).await, "");
        assert_eq!(env.read_table("dst").await, ["0", "1", "2"]);
    })
    .await;
}

#[tokio::test]
async fn a_hashed_group_key_makes_every_run_read_the_whole_source() {
    let hashed = build_copy_flow(
        "id: varchar(64), at: timestamp",
        &format!("{BY_CURSOR}, steps: [{{mask: {{column: id, method: hash}}}}]"),
    );
    let create_source = "CREATE TABLE raw.src (id varchar(9), at TIMESTAMP(6)); INSERT INTO raw.src VALUES ('a', '2020-01-01'), ('b', '2024-01-01')";
    for_each_dialect(async |env| {
        env.execute_sql(create_source).await;
        env.publish_flow(&hashed).await;
        assert_eq!([env.run_flow().await, env.run_flow().await], ["in=2 out=2 inserted=2", "in=2 out=2 unchanged=2"]);
    })
    .await;
    super::with_remote_source(Mysql, Postgres, async |source, target| {
        source.execute_sql(create_source).await;
        target.publish_flow(&hashed).await;
        assert_eq!(target.run_flow().await, "in=2 out=2 inserted=2");
        assert_contains_all(run_and_get_full_reason(target, target.build_request()).await, &["mask"]);
        target.backend = Some(Backend::Pushdown);
        assert_contains_all(target.expect_publish_error(&hashed).await, &["`backend: arrow`"]);
    })
    .await;
}

#[tokio::test]
async fn many_changed_groups_are_read_in_batches_or_force_a_full_run() {
    with_environment(Postgres, async |env| {
        env.backend = Some(Backend::Pushdown);
        assert_many_changed_groups_are_stored(env, [259_992, 1_260_092]).await;
    })
    .await;
}

/// A full run stores its groups in pages, and none as a row.
#[tokio::test]
async fn many_changed_groups_override_the_pages_or_force_a_full_run() {
    with_environment(Postgres, async |env| {
        env.backend = Some(Backend::Arrow);
        assert_many_changed_groups_are_stored(env, [259_991, 0]).await;
    })
    .await;
}

async fn assert_many_changed_groups_are_stored(env: &mut TestEnvironment, group_row_counts: [u64; 2]) {
    publish_events_flow(env, "incremental: {cursor: id}").await;
    env.run_flow().await;
    let cases = [(260_000, ""), (1_260_100, "too many groups changed")];
    for ((last, expected), group_row_count) in cases.into_iter().zip(group_row_counts) {
        let next = "(SELECT max(id) + 1 FROM raw.src)";
        env.execute_sql(&format!("INSERT INTO raw.src (id) SELECT generate_series({next}, {last})")).await;
        assert_eq!(run_and_get_full_reason(env, env.build_request()).await, expected);
        assert_eq!(env.count_rows("clean.dst").await, last - 8);
        assert_eq!(env.count_rows("state.source_groups").await, group_row_count);
    }
}

/// The target session is idle during the scan, for longer than its 60-second idle timeout.
#[tokio::test]
async fn change_detection_may_exceed_the_idle_timeout() {
    with_environment(Postgres, async |env| {
        env.execute_sql("CREATE TABLE raw.delay AS SELECT now() AS until; CREATE TABLE raw.base AS SELECT 1 AS id").await;
        env.execute_sql("CREATE VIEW raw.src AS SELECT id FROM raw.base WHERE (SELECT pg_sleep_until(until) IS NOT NULL FROM raw.delay)").await;
        env.publish_flow(&build_copy_flow("id: integer", "incremental: {cursor: id}")).await;
        env.run_flow().await;
        env.execute_sql("UPDATE raw.delay SET until = now() + INTERVAL '63 s'").await;
        assert_eq!(run_and_get_full_reason(env, env.build_request()).await, "");
    })
    .await;
}

#[tokio::test]
async fn change_tracking_detects_a_redefined_generated_column() {
    with_environment(Postgres, async |env| {
        // From PostgreSQL 18 the change need not touch any row.
        let (kind, redefine) = match env.execute_sql("SHOW server_version_num").await.concat().as_str() >= "18" {
            true => ("VIRTUAL", "ALTER n SET EXPRESSION AS (id + 100)"),
            false => ("STORED", "DROP n, ADD n integer GENERATED ALWAYS AS (id + 100) STORED"),
        };
        env.execute_sql(&format!("CREATE TABLE raw.src (id integer, n integer GENERATED ALWAYS AS (id + 1) {kind})"))
            .await;
        env.execute_sql("INSERT INTO raw.src VALUES (1)").await;
        env.publish_flow(&build_copy_flow("id: integer, n: integer", "incremental: changes")).await;
        env.run_flow().await;
        env.execute_sql(&format!("ALTER TABLE raw.src {redefine}")).await;
        assert_eq!(
            run_and_get_full_reason(env, env.build_request()).await,
            "the source or a column of it was replaced"
        );
        assert_eq!(env.read_table("dst").await, ["1|101"]);
    })
    .await;
}
