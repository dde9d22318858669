//! Foreign keys that a write reaches indirectly: through a trigger, a generated column or a cascade within the target.

use rulebound_core::Dialect;
use rulebound_tests::harness::for_each_dialect;

use crate::{assert_contains_all, build_copy_flow};

const COLUMNS: &str = "id: integer, parent: integer";
const CREATE_SOURCE: &str = "CREATE TABLE raw.src (id integer, parent integer)";

fn build_create_target(action: &str) -> String {
    format!(
        "CREATE TABLE clean.dst (id integer PRIMARY KEY, parent integer, FOREIGN KEY (parent) REFERENCES clean.dst (id) {action})"
    )
}

#[tokio::test]
async fn a_trigger_of_a_self_referencing_target_does_not_bypass_foreign_keys() {
    for_each_dialect(async |env| {
        env.execute_sql(&format!(
            "{CREATE_SOURCE}; INSERT INTO raw.src VALUES (1, 2), (2, 3), (3, NULL); {};
             CREATE TABLE raw.known (id integer PRIMARY KEY); INSERT INTO raw.known VALUES (3);
             CREATE TABLE raw.audit (id integer, FOREIGN KEY (id) REFERENCES raw.known (id))",
            build_create_target("")
        ))
        .await;
        env.execute_sql(env.choose_by_dialect(
            "CREATE FUNCTION clean.log() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO raw.audit VALUES (new.id); RETURN new; END';
             CREATE TRIGGER log AFTER INSERT ON clean.dst FOR EACH ROW EXECUTE FUNCTION clean.log()",
            "CREATE TRIGGER clean.log AFTER INSERT ON clean.dst FOR EACH ROW INSERT INTO raw.audit VALUES (new.id)",
        ))
        .await;
        env.publish_flow(&build_copy_flow(COLUMNS, "write: upsert")).await;
        let failure = env.expect_run_failure().await;
        assert_contains_all(&failure, &["TARGET_CONSTRAINT", "foreign key"]);
        assert!(env.dialect == Dialect::Postgres || failure.contains("the trigger `log`"), "{failure}");
        assert_eq!(env.count_rows("raw.audit").await, 0);

        env.execute_sql("DELETE FROM raw.src WHERE id < 3").await;
        env.run_flow().await;
        // The update needs the insert first, and neither needs the checks disabled.
        env.execute_sql("INSERT INTO raw.known VALUES (4); INSERT INTO raw.src VALUES (4, NULL); UPDATE raw.src SET parent = 4 WHERE id = 3").await;
        assert_contains_all(env.run_flow().await, &["inserted=1 updated=1"]);
    })
    .await;
}

#[tokio::test]
async fn an_update_that_would_cascade_through_a_generated_column_is_refused() {
    for_each_dialect(async |env| {
        env.execute_sql(&format!("{CREATE_SOURCE}; CREATE TABLE clean.dst (id integer PRIMARY KEY, parent integer)"))
            .await;
        let flow = build_copy_flow(COLUMNS, "write: upsert");
        env.publish_flow(&flow).await;
        env.execute_sql(
            "ALTER TABLE clean.dst ADD doubled integer GENERATED ALWAYS AS (parent * 2) STORED UNIQUE;
             CREATE TABLE raw.child (v integer, FOREIGN KEY (v) REFERENCES clean.dst (doubled) ON UPDATE CASCADE)",
        )
        .await;
        let expected = ["CASCADE_NOT_ALLOWED", "ON UPDATE"];
        assert_contains_all(env.expect_run_failure().await, &expected);
        assert_contains_all(env.expect_publish_error(&flow).await, &expected);
    })
    .await;
}

#[tokio::test]
async fn replace_moves_a_row_to_another_parent_before_its_old_parent_cascades() {
    for_each_dialect(async |env| {
        let create_target = build_create_target("ON DELETE CASCADE");
        env.execute_sql(&format!(
            "{CREATE_SOURCE}; INSERT INTO raw.src VALUES (1, NULL), (2, 1), (3, 2), (4, 3); {create_target}"
        ))
        .await;
        env.publish_flow(&build_copy_flow(COLUMNS, "write: replace")).await;
        env.run_flow().await;
        env.execute_sql("DELETE FROM raw.src WHERE id = 2").await;
        assert_contains_all(env.expect_run_failure().await, &["TARGET_ALTERED_ROWS"]);
        env.execute_sql("UPDATE raw.src SET parent = 1 WHERE id = 3").await;
        assert_eq!(env.run_flow().await, "in=3 out=3 updated=1 unchanged=2 deleted=1");
        assert_eq!(env.read_table("dst").await, ["1|NULL", "3|1", "4|3"]);
    })
    .await;
}
