use rulebound_core::Dialect;
use rulebound_tests::harness::{CUSTOMERS_FLOW, for_each_dialect, with_environment};

use crate::{assert_contains_all, build_copy_flow, build_flow};

#[tokio::test]
async fn check_reports_every_diagnostic_with_its_location_and_a_suggestion() {
    with_environment(Dialect::Postgres, async |env| {
        let invalid_flow = CUSTOMERS_FLOW
            .replace("status <>", "staus <>")
            .replace("trim: true", "trimm: true")
            .replace("amount >= 5000", "amount / 2 > 1");
        std::fs::write(env.resolve_path("flow.yaml"), invalid_flow).unwrap();
        let output = env.run_cli("check flow.yaml").await;
        assert_eq!(output.code, 2);
        assert_contains_all(
            output.stderr,
            &[
                "flow.yaml:21:17",
                "^^^^^",
                "did you mean `status`?",
                "flow.yaml:22:",
                "did you mean `trim`?",
                "flow.yaml:29:",
                "divide(",
                "3 problems",
            ],
        );
    })
    .await;
}

#[tokio::test]
async fn binding_reports_every_mismatch() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id bigint, nmae text); CREATE TABLE clean.dst (id integer, name text, extra integer NOT NULL)").await;
        let error = env.expect_publish_error(&build_copy_flow("id: integer, name: text", "")).await;
        assert_contains_all(error, &["BINDING_MISMATCH", "declare it bigint", "did you mean `nmae`?", "requires `extra`", "no primary key or unique constraint"]);
    })
    .await;
}

#[tokio::test]
async fn long_names_never_collide_and_are_never_truncated() {
    for_each_dialect(async |env| {
        let [first, second] = ["a", "b"].map(|last| "t".repeat(62) + last);
        let step = "steps: [{assert: id > 1, on_failure: quarantine}]";
        let flow = format!(
            "flow: f\ndatasets: {{src: &shape {{key: id, columns: {{id: integer}}}}, {first}: *shape, {second}: *shape}}\n\
             rules: {{one: {{from: src, into: {first}, {step}}}, two: {{from: src, into: {second}, {step}}}}}"
        );
        env.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (1), (2)").await;
        env.publish_flow(&flow).await;
        env.run_cli("run d").await.expect_success();
        assert_eq!([env.read_table(&first).await, env.read_table(&second).await], [["2"], ["2"]]);
        assert_eq!(env.execute_sql("SELECT rule FROM clean.quarantine ORDER BY rule").await, ["one", "two"]);

        let build_long_name_flow = |name: String| build_flow("id: integer", "id", &format!("id: integer, {name}: integer"), &format!("steps: [{{derive: {{{name}: id}}}}]"));
        assert_contains_all(env.expect_publish_error(&build_long_name_flow(env.choose_by_dialect("é".repeat(32), "é".repeat(65)))).await, &["is longer than"]);
    })
    .await;
}

#[tokio::test]
async fn a_json_column_declared_as_text_gets_no_cast_hint() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (v json)").await;
        let error = env.expect_publish_error(&build_flow("v: text", "", "v: text", "write: replace")).await;
        assert_contains_all(&error, &["declare it json, or read it through a view"]);
        assert!(!error.contains("cast"), "{error}");
    })
    .await;
}
