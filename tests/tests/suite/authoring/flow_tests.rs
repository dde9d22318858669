//! `rulebound test`.

use rulebound_api::proto::{CompileTestsRequest, GetDatasourceRequest, RunTestsRequest};
use rulebound_core::Dialect;
use rulebound_plan::{documents::Trial, signing::SignedDocument};
use rulebound_tests::harness::{Output, StoreAccess, TestEnvironment, for_each_dialect, with_environment};

use crate::assert_contains_all;

const FLOW: &str = include_str!("../../flows/with_tests.yaml");

async fn run_flow_tests(env: &TestEnvironment, flow: &str) -> Output {
    std::fs::write(env.resolve_path("flow.yaml"), flow).unwrap();
    env.run_cli("test flow.yaml").await
}

#[tokio::test]
async fn tests_pass_or_print_a_diff_and_create_no_tables() {
    for_each_dialect(async |env| {
        if env.dialect == Dialect::Mysql {
            assert_contains_all(run_flow_tests(env, FLOW).await.stderr, &["tests need the database"]);
            env.execute_sql("CREATE SCHEMA {state}").await;
        }
        assert_contains_all(run_flow_tests(env, FLOW).await.expect_success(), &["4 passed, 0 failed"]);
        let services = env.start_services().await;
        assert_eq!(
            env.run_remote_cli(&services, "test flow.yaml --json").await.parse_json()["results"][3]["passed"],
            true
        );

        let failing_flow = FLOW
            .replace("{id: 8, code: 007, price: 1.10}", "{id: 8, code: 7, price: 1.10}\n      - {id: 5}")
            .replace("bad_id: 1", "bad_id: 2")
            .replace("least: 7", "least: 1")
            .replace("coded: failed", "coded: warned");
        let output = run_flow_tests(env, &failing_flow).await;
        assert_eq!(output.code, 1);
        let expected_lines = ["[7 → 007]", "missing ", "`bad_id`: expected 2, got 1", "does not fail with ROWS_FAILED"];
        assert_contains_all(&output.stdout, &expected_lines);
        assert_contains_all(&output.stdout, &["`coded`: expected warned, got failed", "1 passed, 3 failed"]);
        let tables_query = format!("SELECT 1 FROM information_schema.tables WHERE table_schema LIKE '{}%'", env.prefix);
        assert_eq!(env.execute_sql(&tables_query).await, [""; 0]);
    })
    .await;
}

#[tokio::test]
async fn reasons_count_warnings_and_reject_unknown_names() {
    with_environment(Dialect::Postgres, async |env| {
        let rule = crate::build_copy_flow("id: integer", "steps: [{assert: id > 0, name: positive, on_failure: warn}]");
        for (reasons, expected) in [
            ("positive: 1", "1 passed"),
            ("overflow: 0", "1 passed"),
            ("positive: 0", "expected 0, got 1"),
            ("postive: 0", "neither a step's name nor a cause"),
        ] {
            let flow = format!("{rule}\ntests: {{one: {{given: {{src: [{{id: 0}}]}}, reasons: {{{reasons}}}}}}}");
            assert_contains_all(run_flow_tests(env, &flow).await.stdout, &[expected]);
        }
    })
    .await;
}

#[tokio::test]
async fn a_signed_trial_cannot_read_a_real_table() {
    with_environment(Dialect::Postgres, async |env| {
        let (mut runner, store_access) = (env.clients.runner().unwrap(), StoreAccess::new(env).await);
        let datasource = runner.get_datasource(GetDatasourceRequest::default()).await.unwrap().into_inner().datasource;
        let request = CompileTestsRequest {
            flow: Some(rulebound_api::proto::SourceFile { name: "f".into(), text: FLOW.into() }),
            datasource,
        };
        let mut signed =
            env.clients.compiler().unwrap().compile_tests(request).await.unwrap().into_inner().trials.remove(0);
        signed.body = signed.body.replace("pg_temp", &env.expand_schemas("{raw}"));
        let resigned = SignedDocument::sign(
            &serde_json::from_str::<Trial>(&signed.body).unwrap(),
            &store_access.compiler_key,
            "test",
        );
        for (trial, expected_message) in
            [(signed, "signature of another"), (resigned.unwrap().into(), "a test would read")]
        {
            assert_contains_all(
                runner.run_tests(RunTestsRequest { trial: Some(trial) }).await.unwrap_err().message(),
                &[expected_message],
            );
        }
    })
    .await;
}
