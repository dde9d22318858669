//! Which deployment owns a target, and which metadata store owns a deployment.

use rulebound_api::{from_status, proto::RollbackRequest};
use rulebound_core::{Reason, Result};
use rulebound_tests::harness::{TestEnvironment, for_each_dialect};

use crate::{assert_contains_all, build_copy_flow};

async fn publish_deployment(env: &TestEnvironment, name: &str, strategy: &str) -> Result<()> {
    let (flow, mut deployment) = env.build_source_files(&build_copy_flow("id: integer", &format!("write: {strategy}")));
    deployment.text = deployment.text.replace("deployment: d", &format!("deployment: {name}"));
    let applied = env.clients.apply_flow(flow, deployment, true).await?;
    env.clients.compiler()?.publish(applied.to_publish_request()).await.map_err(from_status)?;
    Ok(())
}

#[tokio::test]
async fn two_deployments_share_a_target_only_if_neither_deletes() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer)").await;
        publish_deployment(env, "first", "upsert").await.unwrap();
        for strategy in ["replace", "partition_replace, partition: {by: id}"] {
            let error = publish_deployment(env, "second", strategy).await.unwrap_err();
            assert_eq!(error.reason, Reason::TargetShared);
            assert_contains_all(error.message, &[&env.expand_schemas("clean.dst"), "rulebound revoke first"]);
        }
        publish_deployment(env, "second", "deduplication_key").await.unwrap();
        assert_contains_all(env.run_cli("run second --rebuild").await.stderr, &["TARGET_SHARED"]);

        env.run_cli("revoke first").await.expect_success();
        publish_deployment(env, "second", "replace").await.unwrap();
        assert_eq!(publish_deployment(env, "first", "upsert").await.unwrap_err().reason, Reason::TargetShared);
        // A rollback cannot reintroduce the conflict.
        publish_deployment(env, "second", "upsert").await.unwrap();
        publish_deployment(env, "first", "upsert").await.unwrap();
        assert_contains_all(env.run_cli("rollback second").await.stderr, &["TARGET_SHARED"]);
    })
    .await;
}

#[tokio::test]
async fn of_concurrent_publications_onto_one_target_one_succeeds() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer)").await;
        let publications = ["a", "b", "c", "e"].map(|name| publish_deployment(env, name, "replace"));
        let results = futures_util::future::join_all(publications).await;
        let reasons: Vec<_> = results.into_iter().filter_map(|result| Some(result.err()?.reason)).collect();
        assert_eq!(reasons, [Reason::TargetShared; 3]);
    })
    .await;
}

#[tokio::test]
async fn a_second_metadata_store_is_refused_before_it_publishes() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (1)").await;
        let flow = build_copy_flow("id: integer", "write: upsert");
        env.publish_flow(&flow).await;
        env.run_flow().await;

        let second = TestEnvironment::attach(env.dialect, &env.url, env.prefix.clone()).await;
        second.write_source_files(&flow);
        let refused = second.run_cli("apply flow.yaml deployment.yaml --publish").await;
        assert_eq!((refused.code, &*refused.stdout), (3, ""));
        assert_contains_all(refused.stderr, &["another metadata store owns the deployment `d`", "--after 1"]);
        assert_contains_all(second.expect_run_failure().await, &["NOT_PUBLISHED"]);
        env.run_flow().await;

        second.run_cli("publish d --after 1").await.expect_success();
        second.run_flow().await;
        assert_contains_all(env.expect_run_failure().await, &["STALE_PUBLICATION", "another metadata store owns"]);
    })
    .await;
}

#[tokio::test]
async fn a_higher_publication_number_does_not_transfer_ownership() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer)").await;
        let second = TestEnvironment::attach(env.dialect, &env.url, env.prefix.clone()).await;
        for strategy in ["upsert", "deduplication_key"] {
            publish_deployment(&second, "d", strategy).await.unwrap();
        }
        publish_deployment(env, "d", "upsert").await.unwrap();
        env.run_flow().await;
        assert_contains_all(second.expect_run_failure().await, &["STALE_PUBLICATION", "another metadata store owns"]);
        env.run_flow().await;
    })
    .await;
}

#[tokio::test]
async fn a_repeated_rollback_is_idempotent() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer)").await;
        let mut plan_hashes = Vec::new();
        for strategy in ["upsert", "deduplication_key", "replace"] {
            publish_deployment(env, "d", strategy).await.unwrap();
            plan_hashes.push(env.run_request(env.build_request()).await.plan_hash);
        }
        let roll_back = async |from_number| {
            let request = RollbackRequest { deployment: "d".into(), from_number };
            let response = env.clients.compiler().unwrap().rollback(request).await.unwrap().into_inner();
            let publication = response.publication.unwrap();
            (publication.number, publication.plans[0].plan_hash.clone(), response.was_repeated)
        };
        assert_eq!(roll_back(0).await, (4, plan_hashes[1].clone(), false));
        assert_eq!(roll_back(0).await, (4, plan_hashes[1].clone(), true));
        assert_contains_all(env.run_cli("rollback d").await.expect_success(), &["nothing changed", "--from 4"]);
        assert_eq!(roll_back(4).await, (5, plan_hashes[0].clone(), false));
        assert_eq!(roll_back(4).await, (5, plan_hashes[0].clone(), true));
        assert_contains_all(env.run_cli("rollback d --from 3").await.stderr, &["PIN_MISMATCH"]);
    })
    .await;
}
