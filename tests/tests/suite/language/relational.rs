use rulebound_tests::harness::for_each_dialect;

use crate::{assert_contains_all, build_flow};

fn build_lookup_flow(steps: &str) -> String {
    let rule = build_flow(
        "id: integer, code: text",
        "id",
        "id: integer, name: text",
        &format!("write: replace, steps: [{steps}]"),
    );
    rule.replace("datasets:\n", "datasets:\n  side: {columns: {code: text, name: text}}\n")
}

#[tokio::test]
async fn a_lookup_matches_exactly_and_never_duplicates_a_row() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer, code text); INSERT INTO raw.src VALUES (1, 'a'), (2, 'A'), (3, NULL)").await;
        env.execute_sql("CREATE TABLE raw.side (code text, name text); INSERT INTO raw.side VALUES ('a', 'first'), (NULL, 'x'), (NULL, 'y')").await;
        let build_with_options = |options: &str| build_lookup_flow(&format!("{{lookup: {{dataset: side, match: {{code: code}}, take: {{name: name}}, {options}}}, name: names}}"));
        env.publish_flow(&build_with_options("")).await;
        assert_contains_all(env.expect_run_failure().await, &["2 rows failed step `names` (no_match in `code`)"]);
        env.publish_flow(&build_with_options("optional: true")).await;
        env.run_flow().await;
        assert_eq!(env.read_table("dst").await, ["1|first", "2|NULL", "3|NULL"]);

        env.execute_sql("INSERT INTO raw.side VALUES ('a', 'again')").await;
        assert_contains_all(env.expect_run_failure().await, &["DUPLICATE_KEY", "`names`"]);
        env.publish_flow(&build_with_options("optional: true, steps: [{deduplicate: {by: code}}]")).await;
        assert_eq!(env.run_flow().await, "in=3 out=3 updated=1 unchanged=2");
    })
    .await;
}

#[tokio::test]
async fn aggregates_are_exact() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (k text, v bigint)").await;
        env.execute_sql("INSERT INTO raw.src VALUES ('a', 1), ('a', 2), ('a', 2), ('A', NULL), ('big', 9223372036854775807), ('big', 1)").await;
        let measures = "total: sum(v), mean: \"cast(avg(v, 6) as decimal(9,6))\", kinds: count(distinct v), every: bool_and(v > 1)";
        let target = "k: varchar(3), total: bigint, mean: 'decimal(9,6)', kinds: bigint, every: boolean";
        env.publish_flow(&build_flow("k: text, v: bigint", "k", target, &format!("steps: [{{aggregate: {{by: k, measures: {{{measures}}}}}, on_failure: quarantine}}]"))).await;
        assert_eq!(env.run_flow().await, "in=6 rejected=1 merged=3 out=2 inserted=2 quarantined=1");
        assert_eq!(env.read_table("dst").await, ["A|NULL|NULL|0|NULL", "a|5|1.666667|2|false"]);
        assert_eq!(env.execute_sql("SELECT column_name, cause FROM clean.quarantine").await, ["total|overflow"]);
    })
    .await;
}

#[tokio::test]
async fn null_times_are_one_group() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer, at time); INSERT INTO raw.src VALUES (1, NULL), (2, '10:00'), (3, NULL), (4, '10:00')").await;
        for (step, rows) in [
            ("deduplicate: {by: at}", ["1|NULL", "2|10:00:00"]),
            ("aggregate: {by: at, measures: {id: max(id), kinds: count(distinct id)}}, name: grouped}, {filter: kinds = 2", ["3|NULL", "4|10:00:00"]),
        ] {
            env.publish_flow(&crate::build_copy_flow("id: integer, at: time", &format!("write: replace, steps: [{{{step}}}]"))).await;
            env.run_flow().await;
            assert_contains_all(env.run_flow().await, &["out=2 unchanged=2"]);
            assert_eq!(env.read_table("dst").await, rows);
        }
    })
    .await;
}
