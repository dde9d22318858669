//! Rules that share a connection do not affect each other's values.

use rulebound_core::Dialect;
use rulebound_tests::harness::{TestEnvironment, for_each_dialect, get_server_url};

use super::build_rule_request;

/// Several full batches, and a partial one.
const ROW_COUNT: u32 = 4_500;

/// Each declared type, its native type and the value of row `n`. Binding a value as the previous type would change it.
#[allow(clippy::type_complexity, reason = "a table of cases")]
const CASES: [(&str, &str, fn(u32) -> String); 8] = [
    ("integer", "integer", |n| n.to_string()),
    ("text", "text", |n| format!("{n:08}")),
    ("double", "double precision", |n| format!("{n}.5")),
    ("bigint", "bigint", |n| (9_007_199_254_740_993 + 2 * u64::from(n)).to_string()),
    ("'decimal(30,10)'", "decimal(30,10)", |n| format!("1234567890123456{n:04}.0123456789")),
    ("date", "date", |n| format!("{}-02-03", 1000 + n)),
    ("timestamp", "TIMESTAMP(6)", |n| format!("{}-02-03 04:05:06.000007", 1000 + n)),
    ("text", "text", |n| format!("{}-2-3", 1000 + n)),
];

async fn assert_exact_copies(env: &mut TestEnvironment, source: &mut TestEnvironment, rule_options: &str) {
    let (mut datasets, mut rules) = (String::new(), String::new());
    for (index, (ty, definition, build_value)) in CASES.iter().enumerate() {
        source.execute_sql(&format!("CREATE TABLE raw.s{index} (id integer, v {definition})")).await;
        source
            .insert_generated_rows(&format!("raw.s{index}"), 1..=ROW_COUNT, |n| format!("{n}|{}", build_value(n)))
            .await;
        let columns = format!("columns: {{id: integer, v: {ty}}}");
        datasets += &format!("  s{index}: {{{columns}}}\n  t{index}: {{key: id, {columns}}}\n");
        rules += &format!("  r{index}: {{from: s{index}, into: t{index}, {rule_options}}}\n");
    }
    env.publish_flow(&format!("flow: f\ndatasets:\n{datasets}rules:\n{rules}")).await;
    env.run_cli("run d --jobs 1").await.expect_success();
    for index in 0..CASES.len() {
        let expected = source.execute_sql(&format!("SELECT * FROM raw.s{index} ORDER BY id")).await;
        assert!(
            env.execute_sql(&format!("SELECT * FROM clean.t{index} ORDER BY id")).await == expected,
            "rule r{index}"
        );
        let rerun = env
            .run_request(rulebound_api::proto::DispatchRequest {
                full: true,
                ..build_rule_request(env, &format!("r{index}"))
            })
            .await;
        assert_eq!(rerun.counts.unwrap().rows_unchanged, u64::from(ROW_COUNT), "rule r{index}");
    }
}

#[tokio::test]
async fn rules_with_equal_column_counts_copy_exactly_from_another_datasource() {
    for_each_dialect(async |env| {
        let dialect = env.choose_by_dialect(Dialect::Mysql, Dialect::Postgres);
        let mut source = TestEnvironment::new(dialect, &get_server_url(dialect)).await;
        env.use_remote_source(&source).await;
        assert_exact_copies(env, &mut source, "write: upsert").await;
        source.drop_schemas().await;
    })
    .await;
}

#[tokio::test]
async fn incremental_rules_with_equal_column_counts_copy_exactly() {
    for_each_dialect(async |env| {
        let mut source = TestEnvironment::attach(env.dialect, &env.url, env.prefix.clone()).await;
        assert_exact_copies(env, &mut source, "incremental: {cursor: id}").await;
    })
    .await;
}
