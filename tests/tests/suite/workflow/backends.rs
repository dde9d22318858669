//! Choosing a backend, and seeing which one a plan or a run has.

use rulebound_plan::documents::Backend;
use rulebound_tests::harness::{CUSTOMERS_CSV, CUSTOMERS_FLOW, for_each_dialect};

use crate::assert_contains_all;

#[tokio::test]
async fn a_change_of_backend_gives_a_new_plan_and_shows_in_every_output() {
    for_each_dialect(async |env| {
        env.load_csv("raw.raw_customers", CUSTOMERS_CSV).await;
        for (backend, expected_diff) in
            [(Backend::Pushdown, "added"), (Backend::Arrow, "backend\n    -pushdown\n    +arrow")]
        {
            env.backend = Some(backend);
            env.write_source_files(CUSTOMERS_FLOW);
            let applied = env.run_cli("apply flow.yaml deployment.yaml --create-tables --json").await.parse_json();
            assert_eq!(applied["plans"][0]["backend"], backend.as_str());
            assert_contains_all(env.run_cli("diff d").await.expect_success(), &[expected_diff]);
            assert_contains_all(env.run_cli("publish d").await.expect_success(), &[backend.as_str()]);
            let explanation = env.run_cli("explain d").await.expect_success();
            assert!(
                explanation.lines().any(|line| line.split_whitespace().eq(["backend", backend.as_str()])),
                "{explanation}"
            );
            for (command, pointer) in [
                ("explain d --json", "/plans/0/plan/backend"),
                ("preview d --json", "/previews/0/run/backend"),
                ("run d --json", "/runs/0/backend"),
                ("runs d --json", "/runs/0/backend"),
            ] {
                assert_eq!(
                    env.run_cli(command).await.parse_json().pointer(pointer),
                    Some(&backend.as_str().into()),
                    "{command}"
                );
            }
        }
    })
    .await;
}
