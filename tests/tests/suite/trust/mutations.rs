//! The runner verifies a plan before it uses it, and checks at run time what the verifier cannot.
//! The verifier's own cases are in `offline/verifier.rs`.

use rulebound_core::Reason;
use rulebound_plan::documents::Plan;
use rulebound_tests::harness::{
    PlanMutation, StoreAccess, TestEnvironment, for_each_backend, for_each_dialect, get_accounting_mut,
};

use crate::assert_contains_all;

const FLOW: &str = include_str!("../../flows/with_lookup.yaml");

async fn publish_lookup_flow(env: &mut TestEnvironment) -> (StoreAccess, Plan) {
    env.execute_sql(
        "CREATE TABLE raw.src (id integer, t text, hidden text); CREATE TABLE raw.side (id integer, u text)",
    )
    .await;
    env.publish_flow(FLOW).await;
    let store_access = StoreAccess::new(env).await;
    let plan = store_access.load_published_plan().await;
    (store_access, plan)
}

#[tokio::test]
async fn a_signed_plan_that_fails_verification_cannot_be_published() {
    let mutations: [(PlanMutation, Reason); 4] = [
        (
            |plan| plan.queries.iter_mut().for_each(|query| query.text = query.text.replace("src", "other")),
            Reason::SqlRefused,
        ),
        (
            |plan| plan.queries[1].text = plan.queries[1].text.replacen("SELECT ", "SELECT sleep(1), ", 1),
            Reason::SqlRefused,
        ),
        (|plan| plan.profile = "rulebound-sql/3".into(), Reason::UnsupportedProfile),
        (|plan| plan.rule = "other".parse().unwrap(), Reason::AttestationMismatch),
    ];
    for_each_backend(async |env| {
        let (store_access, plan) = publish_lookup_flow(env).await;
        for (mutate, expected_reason) in mutations {
            let mut mutated = plan.clone();
            mutate(&mut mutated);
            assert_eq!(store_access.publish_plan(env, &mutated).await.unwrap_err().reason, expected_reason);
            assert_eq!(store_access.load_published_plan().await, plan);
        }
    })
    .await;
}

#[tokio::test]
async fn the_runner_configuration_restricts_the_schemas_of_a_published_plan() {
    for_each_dialect(async |env| {
        publish_lookup_flow(env).await;
        env.extend_config("readable = [\"elsewhere\"]").await;
        assert_contains_all(env.expect_run_failure().await, &["SCHEMA_NOT_ALLOWED", "readable"]);
        env.extend_config("").await;
        let config = std::fs::read_to_string(env.resolve_path("rulebound.toml")).unwrap();
        std::fs::write(env.resolve_path("rulebound.toml"), config.replace("writable", "# writable")).unwrap();
        assert_contains_all(env.run_cli("run d").await.stderr, &["SCHEMA_NOT_ALLOWED", "writable"]);

        for reserved in ["information_schema.tables", "state.ledger"] {
            let (flow, mut deployment) = env.build_source_files(FLOW);
            deployment.text = deployment.text.replace(&env.expand_schemas("raw.src"), &env.expand_schemas(reserved));
            assert_eq!(
                env.clients.apply_flow(flow, deployment, false).await.err().unwrap().reason,
                Reason::SchemaNotAllowed
            );
        }
    })
    .await;
}

#[tokio::test]
async fn duplicate_lookup_keys_fail_the_run_even_if_the_plan_omits_the_check() {
    for_each_backend(async |env| {
        let (store_access, mut plan) = publish_lookup_flow(env).await;
        env.execute_sql("INSERT INTO raw.src VALUES (1, 'ab', NULL); INSERT INTO raw.side VALUES (1, 'x'), (1, 'y')")
            .await;
        for claimed_columns in [vec![], vec!["c1".parse().unwrap()]] {
            get_accounting_mut(&mut plan, 0).unique = claimed_columns;
            store_access.publish_plan(env, &plan).await.unwrap();
            assert_contains_all(env.expect_run_failure().await, &["DUPLICATE_KEY", "the dataset of `lookup_2`"]);
        }
    })
    .await;
}
