//! A flow's documents are not verified again for each of its rules, and no cache hides a change to them.

use rulebound_api::proto::{CaptureSchemasRequest, CompilePlanRequest};
use rulebound_core::Dialect;
use rulebound_plan::{documents::Deployment, signing::TrustedKeys};
use rulebound_tests::harness::{Process, StoreAccess, TestEnvironment, for_each_dialect, with_environment};

use crate::assert_contains_all;

/// Rule `rN` copies `sN` to `tN`.
async fn create_flow(env: &mut TestEnvironment, rule_count: usize) -> String {
    let (mut tables, mut datasets, mut rules) = (String::new(), String::new(), String::new());
    for index in 0..rule_count {
        tables += &format!("CREATE TABLE IF NOT EXISTS raw.s{index} (id integer);");
        datasets +=
            &format!("  s{index}: {{columns: {{id: integer}}}}\n  t{index}: {{key: [id], columns: {{id: integer}}}}\n");
        rules += &format!("  r{index}: {{from: s{index}, into: t{index}}}\n");
    }
    env.execute_sql(&tables).await;
    format!("flow: f\ndatasets:\n{datasets}rules:\n{rules}")
}

fn get_cpu_ticks(process: &Process) -> u64 {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", process.id())).unwrap();
    stat.rsplit_once(')')
        .unwrap()
        .1
        .split_whitespace()
        .skip(11)
        .take(2)
        .map(|ticks| ticks.parse::<u64>().unwrap())
        .sum()
}

#[tokio::test]
async fn the_compilers_cpu_time_is_linear_in_the_rule_count() {
    with_environment(Dialect::Postgres, async |env| {
        let services = env.start_services().await;
        let mut tick_counts = Vec::new();
        for rule_count in [20, 160] {
            let (flow, start_ticks) = (create_flow(env, rule_count).await, get_cpu_ticks(&services.compiler));
            env.publish_flow(&flow).await;
            tick_counts.push(get_cpu_ticks(&services.compiler) - start_ticks);
        }
        // Linear growth gives a factor of 8, and quadratic growth up to 64.
        assert!(tick_counts[1] < 18 * tick_counts[0], "{tick_counts:?}");
    })
    .await;
}

#[tokio::test]
async fn a_document_that_changes_after_its_verification_is_rejected() {
    for_each_dialect(async |env| {
        let flow = create_flow(env, 2).await;
        env.publish_flow(&flow).await;
        let mut store_access = StoreAccess::new(env).await;
        let publication = store_access.load_publication().await;
        let (deployment_id, plan) = (publication.revision.to_string(), store_access.load_published_plan().await);
        let request = CaptureSchemasRequest { deployment_id: deployment_id.clone() };
        let snapshot_ids =
            env.clients.runner().unwrap().capture_schemas(request).await.unwrap().into_inner().snapshot_ids;
        let request = CompilePlanRequest {
            deployment_id: deployment_id.clone(),
            rule_version_id: plan.rule_version.to_string(),
            snapshot_ids,
        };
        let mut compiler = env.clients.compiler().unwrap();
        for id in [deployment_id, plan.relations[0].snapshot.to_string()] {
            for column in ["body", "envelope"] {
                let response = compiler.compile_plan(request.clone()).await.unwrap().into_inner();
                assert_eq!(response.plan.unwrap().plan_hash, publication.plans[0].plan.to_string());
                let update = format!("UPDATE documents SET {column} = $2 WHERE id = $1");
                let original = store_access
                    .execute_sql(&format!("SELECT {column} FROM documents WHERE id = $1"), &[&id])
                    .await
                    .concat()
                    .concat();
                store_access.execute_sql(&update, &[&id, &original.replacen('a', "b", 1)]).await;
                let error = rulebound_api::from_status(compiler.compile_plan(request.clone()).await.unwrap_err());
                assert_eq!(error.reason.name(), "UNTRUSTED_DOCUMENT", "{column}");
                store_access.execute_sql(&update, &[&id, &original]).await;
            }
        }
        let other_trust =
            TrustedKeys { compiler_keys: vec![store_access.runner_key.get_public_key()], runner_keys: Vec::new() };
        let error =
            store_access.store.load_document::<Deployment>(publication.revision, &other_trust).await.unwrap_err();
        assert_contains_all(error.message, &["not signed by a trusted compiler key"]);
    })
    .await;
}
