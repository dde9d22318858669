use base64::Engine;
use rulebound_api::proto::*;
use rulebound_core::{Dialect, Reason};
use rulebound_plan::documents::Backend;
use rulebound_tests::harness::{StoreAccess, TestEnvironment, for_each_dialect, wait_until, with_environment};

use crate::{assert_contains_all, build_flow};

fn build_flow_version(number: u32) -> String {
    build_flow("id: integer", "id", "id: integer, v: integer", &format!("steps: [{{derive: {{v: {number}}}}}]"))
}

/// Runs `test` with a SQLite metadata store, then with a PostgreSQL one.
async fn for_each_store(test: impl AsyncFn(&mut TestEnvironment, bool)) {
    for is_postgres in [false, true] {
        with_environment(Dialect::Postgres, async |env| {
            env.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (1)").await;
            if is_postgres {
                env.extend_config(&format!("[store]\nurl = \"{}?options=-csearch_path%3D{{raw}}\"", env.url)).await;
            }
            test(env, is_postgres).await;
        })
        .await;
    }
}

async fn run_and_read_version(env: &mut TestEnvironment) -> String {
    env.run_flow().await;
    env.execute_sql("SELECT v FROM clean.dst").await.concat()
}

async fn list_plan_statuses(env: &TestEnvironment) -> Vec<String> {
    let request = ListDocumentsRequest { kind: "plan".into(), page_size: 1, ..Default::default() };
    let (mut statuses, mut page_token) = (Vec::new(), String::new());
    loop {
        let page = env
            .clients
            .compiler()
            .unwrap()
            .list_documents(ListDocumentsRequest { page_token, ..request.clone() })
            .await
            .unwrap()
            .into_inner();
        statuses.extend(page.documents.into_iter().map(|document| document.status));
        page_token = page.next_page_token;
        if page_token.is_empty() {
            return statuses.into_iter().rev().collect();
        }
    }
}

#[tokio::test]
async fn plans_are_published_superseded_rolled_back_and_revoked() {
    for_each_store(async |env, _| {
        env.publish_flow(&build_flow_version(1)).await;
        env.publish_flow(&build_flow_version(2)).await;
        // Publishing the same plans again does not change what a rollback goes back to.
        env.publish_flow(&build_flow_version(2)).await;
        assert_eq!(
            (run_and_read_version(env).await, list_plan_statuses(env).await),
            ("2".into(), vec!["superseded".into(), "published".into()])
        );
        env.run_cli("rollback d").await.expect_success();
        assert_eq!(
            (run_and_read_version(env).await, list_plan_statuses(env).await),
            ("1".into(), vec!["published".into(), "superseded".into()])
        );

        env.run_cli("revoke d").await.expect_success();
        assert_contains_all(env.expect_run_failure().await, &["NOT_PUBLISHED"]);
        assert_eq!(list_plan_statuses(env).await, ["revoked", "revoked"]);
        assert_contains_all(env.run_cli("rollback d").await.stderr, &["NOT_PUBLISHED"]);
        assert_contains_all(env.run_cli("publish d").await.stderr, &["NOT_TESTED"]);
        env.publish_flow(&build_flow_version(2)).await;
        assert_eq!(run_and_read_version(env).await, "2");
        let actions = [
            "plan_compiled",
            "plan_tested",
            "plan_published",
            "plan_superseded",
            "plan_revoked",
            "revocation",
            "dispatch_refused",
        ];
        assert_contains_all(env.run_cli("audit d").await.expect_success(), &actions);
    })
    .await;
}

#[tokio::test]
async fn a_retired_rule_version_cannot_be_run_or_published() {
    for_each_store(async |env, _| {
        env.publish_flow(&build_flow_version(1)).await;
        let applied = env
            .clients
            .compiler()
            .unwrap()
            .get_deployment(GetDeploymentRequest { deployment: "d".into() })
            .await
            .unwrap()
            .into_inner();
        env.run_cli(&format!("retire {}", applied.plans[0].rule_version_id)).await.expect_success();
        assert_contains_all(env.expect_run_failure().await, &["NOT_PUBLISHED"]);
        assert_contains_all(env.expect_publish_error(&build_flow_version(1)).await, &["is retired"]);
        assert_contains_all(env.run_cli("audit").await.expect_success(), &["rule_version_retired"]);
    })
    .await;
}

#[tokio::test]
async fn store_triggers_reject_invalid_transitions_and_audit_log_changes() {
    for_each_store(async |env, is_postgres| {
        env.publish_flow(&build_flow_version(1)).await;
        for change in [
            "UPDATE documents SET status = 'compiled' WHERE kind = 'plan'",
            "DELETE FROM audit_events",
            "UPDATE audit_events SET actor = ''",
        ] {
            let error = match is_postgres {
                true => env
                    .open_connection()
                    .await
                    .fetch_cells(&env.expand_schemas(&format!("SET search_path = {{raw}}; {change}")))
                    .await
                    .unwrap_err(),
                false => StoreAccess::new(env).await.try_execute_sql(change, &[]).await.unwrap_err(),
            };
            assert_contains_all(
                error.to_string(),
                &[if change.contains("audit") { "append-only" } else { "no such move" }],
            );
        }
    })
    .await;
}

#[tokio::test]
async fn concurrent_publications_leave_one_published_plan() {
    for_each_store(async |env, _| {
        let replicas = [env.start_services().await, env.start_services().await];
        for round in 0..5 {
            let mut requests = Vec::new();
            for number in [2 * round, 2 * round + 1] {
                let (flow, deployment) = env.build_source_files(&build_flow_version(number));
                requests.push(env.clients.apply_flow(flow, deployment, true).await.unwrap().to_publish_request());
            }
            let publish = async |(replica, request): (&rulebound_tests::harness::Services, _)| {
                replica
                    .build_clients(Some("admin"))
                    .compiler()?
                    .publish(request)
                    .await
                    .map_err(rulebound_api::from_status)
            };
            let results = futures_util::future::join_all(replicas.iter().zip(requests).map(publish)).await;
            assert!(results.iter().any(Result::is_ok));
            assert!(
                results
                    .iter()
                    .filter_map(|result| result.as_ref().err())
                    .all(|error| matches!(error.reason, Reason::Conflict | Reason::StalePublication))
            );
            assert_eq!(list_plan_statuses(env).await.iter().filter(|status| *status == "published").count(), 1);
            assert_eq!(run_and_read_version(env).await.parse::<u32>().unwrap() / 2, round);
        }
        replicas[0]
            .build_clients(Some("admin"))
            .compiler()
            .unwrap()
            .revoke(RevokeRequest { deployment: "d".into() })
            .await
            .unwrap();
        for replica in &replicas {
            env.clients = replica.build_clients(Some("admin"));
            assert_contains_all(env.expect_run_failure().await, &["NOT_PUBLISHED"]);
        }
    })
    .await;
}

#[tokio::test]
async fn an_untested_plan_and_a_pin_mismatch_are_refused() {
    for_each_store(async |env, _| {
        env.publish_flow(&build_flow_version(1)).await;
        let (mut compiler, (flow, deployment)) =
            (env.clients.compiler().unwrap(), env.build_source_files(&build_flow_version(2)));
        let release = compiler.release_flow(ReleaseFlowRequest { flow: Some(flow) }).await.unwrap().into_inner();
        let request = CreateDeploymentRequest { release_id: release.release_id, deployment: Some(deployment) };
        let deployment_id = compiler.create_deployment(request).await.unwrap().into_inner().deployment_id;
        let captured = env
            .clients
            .runner()
            .unwrap()
            .capture_schemas(CaptureSchemasRequest { deployment_id: deployment_id.clone() })
            .await;
        let rule_version_id = release.rule_versions[0].id.clone();
        let request = CompilePlanRequest {
            deployment_id,
            rule_version_id: rule_version_id.clone(),
            snapshot_ids: captured.unwrap().into_inner().snapshot_ids,
        };
        let plan = compiler.compile_plan(request).await.unwrap().into_inner().plan.unwrap();
        assert_eq!(plan.status, "compiled");
        assert_contains_all(env.run_cli("publish d").await.stderr, &["NOT_TESTED"]);

        for pinned in [
            DispatchRequest { expected_plan_hash: plan.plan_hash, ..env.build_request() },
            DispatchRequest { expected_rule_version_id: rule_version_id, ..env.build_request() },
            DispatchRequest { expected_write_strategy: "replace".into(), ..env.build_request() },
            DispatchRequest { expected_publication: 2, ..env.build_request() },
        ] {
            assert_contains_all(env.expect_request_failure(pinned).await, &["PIN_MISMATCH"]);
        }
        env.run_request(DispatchRequest {
            expected_write_strategy: "upsert".into(),
            expected_publication: 1,
            ..env.build_request()
        })
        .await;
    })
    .await;
}

#[tokio::test]
async fn a_restored_store_runs_no_plan_until_it_is_published_again() {
    for withdrawal in ["revoke d", "apply flow.yaml deployment.yaml --publish"] {
        for_each_dialect(async |env| {
            env.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (1)").await;
            env.publish_flow(&build_flow_version(1)).await;
            StoreAccess::new(env)
                .await
                .execute_sql("VACUUM INTO $1", &[env.resolve_path("backup.db").to_str().unwrap()])
                .await;
            env.write_source_files(&build_flow_version(2));
            env.run_cli(withdrawal).await.expect_success();
            wait_until("the datasource has seen the withdrawal", async || {
                env.run_cli("run d").await;
                env.execute_sql("SELECT number FROM state.publications").await == ["2"]
            })
            .await;

            env.extend_config("[store]\npath = \"backup.db\"").await;
            assert_contains_all(
                env.expect_run_failure().await,
                &["STALE_PUBLICATION", "rulebound publish d --after 2"],
            );
            env.run_cli("publish d --after 2").await.expect_success();
            assert_eq!(run_and_read_version(env).await, "1");
        })
        .await;
    }
}

#[tokio::test]
async fn a_second_person_can_be_required() {
    with_environment(Dialect::Postgres, async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer)").await;
        env.extend_config(&format!(
            "[publishing]\nrequire_second_person = true\n{}",
            TestEnvironment::build_caller_config("reviewer", "roles = [\"publisher\"]")
        ))
        .await;
        let services = env.start_services().await;
        assert_contains_all(env.expect_publish_error(&build_flow_version(1)).await, &["SECOND_PERSON_REQUIRED"]);
        env.run_remote_cli(&services, "publish d --token reviewer").await.expect_success();
        env.run_flow().await;
    })
    .await;
}

#[tokio::test]
async fn a_signing_key_is_rotated_without_downtime() {
    with_environment(Dialect::Postgres, async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (1)").await;
        env.publish_flow(&build_flow_version(1)).await;
        let old_public_key =
            rulebound_service::key_files::read_signing_key(&env.resolve_path(".rulebound/compiler.key"))
                .unwrap()
                .get_public_key();
        assert_contains_all(env.run_cli("keygen new.key").await.expect_success(), &["ed25519:"]);
        assert_contains_all(env.run_cli("keygen new.key").await.expect_exit_code(2), &["exists"]);
        let new_key = "[compiler]\nsigning_key_file = \"new.key\"";
        env.extend_config(new_key).await;
        assert_contains_all(env.expect_run_failure().await, &["UNTRUSTED_DOCUMENT"]);

        env.extend_config(&format!("{new_key}\n[trust]\ncompiler_keys = [\"{old_public_key}\"]")).await;
        env.run_flow().await;
        env.publish_flow(&build_flow_version(1)).await;
        env.extend_config(new_key).await;
        assert_eq!(run_and_read_version(env).await, "1");
    })
    .await;
}

#[tokio::test]
async fn an_exported_plan_verifies_offline_and_with_another_dsse_library() {
    // Only `pushdown` has the filter's constant as a parameter of its SQL.
    assert_exported_plan_verifies(Backend::Pushdown, ": \"deleted\"").await;
    assert_exported_plan_verifies(Backend::Arrow, "(status <> 'deleted')").await;
}

async fn assert_exported_plan_verifies(backend: Backend, expected_constant: &str) {
    with_environment(Dialect::Postgres, async |env| {
        env.backend = Some(backend);
        env.publish_customers_example().await;
        let store_access = StoreAccess::new(env).await;
        let hash = store_access.load_publication().await.plans[0].plan.to_string();
        assert_contains_all(
            env.run_cli(&format!("plan show {hash}")).await.expect_success(),
            &["CREATE TEMPORARY TABLE", expected_constant],
        );
        env.run_cli(&format!("plan export {hash} out")).await.expect_success();
        let [compiler, runner] =
            [&store_access.compiler_key, &store_access.runner_key].map(|key| key.get_public_key().to_string());
        std::fs::remove_dir_all(env.resolve_path(".rulebound")).unwrap();
        let verify = format!("verify out --compiler-key {compiler} --runner-key {runner}");
        assert_contains_all(env.run_cli(&verify).await.expect_success(), &[&hash]);
        assert_contains_all(
            env.run_cli(&format!("verify out --compiler-key {runner} --runner-key {compiler}"))
                .await
                .expect_exit_code(3),
            &["UNTRUSTED_DOCUMENT"],
        );

        let key = base64::engine::general_purpose::STANDARD.decode(compiler.trim_start_matches("ed25519:")).unwrap();
        let envelope =
            dsse::Envelope::from_json(&std::fs::read(env.resolve_path("out/plan.dsse.json")).unwrap()).unwrap();
        let verified = dsse::verify(&envelope, &[&dsse::Ed25519Verifier::from_bytes(&key).unwrap()], 1).unwrap();
        let statement: serde_json::Value = serde_json::from_slice(&verified.payload).unwrap();
        assert_eq!(
            (&*verified.payload_type, &statement["subject"][0]["digest"]["sha256"]),
            ("application/vnd.in-toto+json", &hash.into())
        );

        let body = std::fs::read_to_string(env.resolve_path("out/plan.json")).unwrap();
        std::fs::write(env.resolve_path("out/plan.json"), body.replace("deleted", "active")).unwrap();
        assert_contains_all(env.run_cli(&verify).await.expect_exit_code(3), &["UNTRUSTED_DOCUMENT"]);
    })
    .await;
}
