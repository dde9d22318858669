use rulebound_core::Dialect;
use rulebound_tests::harness::{TestEnvironment, for_each_dialect, with_environment};

use crate::{
    assert_contains_all, build_copy_flow,
    exactly_once::{block_source_readers, create_slow_source, wait_for_statements, wait_for_write_statement},
};

const COLUMNS: &str = "id: integer, qty: integer, name: varchar(9)";

async fn publish_copy_flow(env: &mut TestEnvironment) {
    env.execute_sql("DROP TABLE IF EXISTS raw.src, clean.dst; CREATE TABLE raw.src (id integer, qty integer, name varchar(9), unused integer)").await;
    env.execute_sql("INSERT INTO raw.src VALUES (1, 2, 'a', 3)").await;
    env.publish_flow(&build_copy_flow(COLUMNS, "")).await;
}

#[tokio::test]
async fn a_change_that_the_plan_depends_on_is_refused_by_name() {
    for_each_dialect(async |env| {
        let build_alter_type = |table: &str, column: &str, ty: &str| {
            env.choose_by_dialect(
                format!("ALTER TABLE {table} ALTER {column} TYPE {ty}"),
                format!("ALTER TABLE {table} MODIFY {column} {ty}"),
            )
        };
        let case_insensitive_type =
            env.choose_by_dialect("varchar(9) COLLATE clean.loose", "varchar(9) COLLATE utf8mb4_general_ci");
        let changes = [
            (build_alter_type("raw.src", "qty", "text"), "`qty` was int"),
            (build_alter_type("clean.dst", "qty", "smallint"), "and is smallint"),
            (build_alter_type("clean.dst", "name", "varchar(3)"), "(3)"),
            (build_alter_type("clean.dst", "name", case_insensitive_type), "the collation of `name`"),
            ("ALTER TABLE raw.src DROP qty".into(), "is gone"),
            ("ALTER TABLE clean.dst ADD extra integer NOT NULL".into(), "requires a value for `extra`"),
            (
                env.choose_by_dialect(
                    "ALTER TABLE clean.dst DROP CONSTRAINT dst_pkey",
                    "ALTER TABLE clean.dst DROP PRIMARY KEY",
                )
                .into(),
                "lost its key on `id`",
            ),
            (
                env.choose_by_dialect(
                    "CREATE RULE r AS ON INSERT TO clean.dst DO INSTEAD NOTHING",
                    "ALTER TABLE clean.dst ENGINE = MyISAM",
                )
                .into(),
                "can no longer be written",
            ),
            ("DROP TABLE raw.src".into(), "no longer exists"),
        ];
        if env.dialect == Dialect::Postgres {
            env.execute_sql(
                "CREATE COLLATION clean.loose (provider = icu, locale = 'und-u-ks-level2', deterministic = false)",
            )
            .await;
        }
        for (change, expected_message) in changes {
            publish_copy_flow(env).await;
            env.execute_sql(&change).await;
            assert_contains_all(env.expect_run_failure().await, &["SCHEMA_DRIFT", expected_message]);
            assert_eq!(env.read_table("dst").await, [""; 0]);
        }
        assert_contains_all(env.run_cli("audit d").await.expect_success(), &["SCHEMA_DRIFT"]);
    })
    .await;
}

#[tokio::test]
async fn unrelated_changes_and_reordered_columns_are_not_drift() {
    for_each_dialect(async |env| {
        publish_copy_flow(env).await;
        env.execute_sql("ALTER TABLE raw.src DROP unused, ADD more text; ALTER TABLE clean.dst DROP id; ALTER TABLE clean.dst ADD id integer PRIMARY KEY").await;
        env.execute_sql("ALTER TABLE clean.dst ADD note text, ADD flag integer NOT NULL DEFAULT 7; CREATE INDEX by_name ON clean.dst (name)").await;
        env.run_flow().await;
        assert_eq!(env.read_table("dst").await, ["2|a|1|NULL|7"]);
    })
    .await;
}

#[tokio::test]
async fn a_redefined_view_is_drift_at_any_depth() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.base (id integer); CREATE VIEW raw.middle AS SELECT id FROM raw.base; CREATE VIEW raw.src AS SELECT id FROM raw.middle").await;
        for (view, from) in [("middle", "base"), ("src", "middle")] {
            env.publish_flow(&build_copy_flow("id: integer", "")).await;
            env.run_flow().await;
            env.execute_sql(&format!("CREATE OR REPLACE VIEW raw.{view} AS SELECT id FROM raw.{from} WHERE id > 0")).await;
            assert_contains_all(env.expect_run_failure().await, &["SCHEMA_DRIFT", "definition as a view"]);
        }
    })
    .await;
}

#[tokio::test]
async fn ddl_waits_for_a_run_that_has_checked_its_schema() {
    for_each_dialect(async |env| {
        create_slow_source(env, 0).await;
        env.publish_flow(&build_copy_flow("id: integer", "")).await;
        let (env, gate, mut other) = (&*env, block_source_readers(env).await, env.open_connection().await);
        let alter = async {
            wait_for_write_statement(env, "raw.src").await;
            other.fetch_rows(&env.expand_schemas("ALTER TABLE clean.dst RENAME COLUMN id TO renamed")).await;
            other.fetch_rows(&env.expand_schemas("SELECT renamed FROM clean.dst")).await
        };
        let unblock_source = async {
            wait_for_statements(env, "clean.dst", &["ALTER"], 1).await;
            drop(gate);
        };
        let (counts, rows, ()) = tokio::join!(env.run_flow(), alter, unblock_source);
        assert_eq!((counts, rows), ("in=1 out=1 inserted=1".into(), vec!["1".into()]));
    })
    .await;
}

#[tokio::test]
async fn another_database_under_the_same_name_is_refused() {
    for_each_dialect(async |env| {
        publish_copy_flow(env).await;
        env.execute_sql("UPDATE state.identity SET uid = 'another'").await;
        assert_contains_all(env.expect_run_failure().await, &["WRONG_DATASOURCE"]);
        env.execute_sql("DROP TABLE state.identity").await;
        assert_contains_all(env.expect_run_failure().await, &["WRONG_DATASOURCE"]);
    })
    .await;
    with_environment(Dialect::Postgres, async |env| {
        publish_copy_flow(env).await;
        env.configure_datasource(&rulebound_tests::harness::get_server_url(Dialect::Mysql), "").await;
        assert_contains_all(env.expect_run_failure().await, &["WRONG_DATASOURCE", "no longer a postgres database"]);
    })
    .await;
}
