use rulebound_api::proto::*;
use rulebound_client::Clients;
use rulebound_core::Dialect;
use rulebound_tests::harness::{StoreAccess, TestEnvironment, with_environment};
use tonic::Code;

use crate::assert_contains_all;

/// Calls each RPC, and returns its name, its required role and its error code.
macro_rules! call_rpcs {
    ($clients:expr; $($role:literal $service:ident.$method:ident($request:expr),)*) => {{
        let clients: &Clients = $clients;
        vec![$((stringify!($method), $role, clients.$service().unwrap().$method($request).await.err().map(|status| status.code())),)*]
    }};
}

async fn call_every_rpc(
    env: &TestEnvironment,
    clients: &Clients,
    run_id: &str,
) -> Vec<(&'static str, &'static str, Option<Code>)> {
    let store_access = StoreAccess::new(env).await;
    let publication = store_access.load_publication().await;
    let release_id = store_access
        .load_document::<rulebound_plan::documents::Deployment>(publication.revision)
        .await
        .release
        .to_string();
    let (plan_hash, deployment_id) = (publication.plans[0].plan.to_string(), publication.revision.to_string());
    let (rule_version_id, (flow, file)) = (
        publication.plans[0].rule_version.to_string(),
        env.build_source_files(rulebound_tests::harness::CUSTOMERS_FLOW),
    );
    let (deployment, run_id) = (|| "d".to_owned(), || run_id.to_owned());
    let preview = CompilePreviewRequest { plan_hash: plan_hash.clone() };
    let trial = env.clients.compiler().unwrap().compile_preview(preview).await.unwrap().into_inner().trial;
    call_rpcs! { clients;
        "viewer" compiler.check_flow(CheckFlowRequest { flow: Some(flow.clone()), deployment: None }),
        "author" compiler.release_flow(ReleaseFlowRequest { flow: Some(flow) }),
        "author" compiler.create_deployment(CreateDeploymentRequest { release_id, deployment: Some(file) }),
        "author" compiler.compile_plan(CompilePlanRequest { deployment_id: deployment_id.clone(), rule_version_id: rule_version_id.clone(), snapshot_ids: Vec::new() }),
        "viewer" compiler.get_deployment(GetDeploymentRequest { deployment: deployment() }),
        "viewer" compiler.get_document(GetDocumentRequest { id: plan_hash.clone() }),
        "viewer" compiler.list_documents(ListDocumentsRequest { kind: "plan".into(), ..Default::default() }),
        "viewer" compiler.list_audit_events(ListAuditEventsRequest::default()),
        "author" runner.create_tables(CreateTablesRequest { deployment_id: deployment_id.clone() }),
        "author" runner.capture_schemas(CaptureSchemasRequest { deployment_id: deployment_id.clone() }),
        "author" runner.test_plan(TestPlanRequest { plan_hash: plan_hash.clone() }),
        "viewer" runner.get_graph(GetGraphRequest { deployment: deployment(), ..Default::default() }),
        "operator" runner.dispatch(env.build_request()),
        "viewer" runner.get_run(GetRunRequest { run_id: run_id() }),
        "viewer" runner.watch_run(WatchRunRequest { run_id: run_id() }),
        "operator" runner.cancel_run(CancelRunRequest { run_id: run_id() }),
        "viewer" runner.list_runs(ListRunsRequest::default()),
        "row_values" runner.list_quarantine(ListQuarantineRequest { deployment: deployment() }),
        "viewer" compiler.draft_flow(DraftFlowRequest::default()),
        "viewer" compiler.compile_preview(CompilePreviewRequest { plan_hash: plan_hash.clone() }),
        "author" compiler.compile_tests(CompileTestsRequest { flow: Some(SourceFile::default()), datasource: Some(Datasource { name: "shop".into(), ..Default::default() }) }),
        "viewer" compiler.explain_plan(ExplainPlanRequest { plan_hash: plan_hash.clone() }),
        "viewer" compiler.diff_deployment(DiffDeploymentRequest { deployment: deployment() }),
        "viewer" compiler.get_file_schemas(GetFileSchemasRequest {}),
        "viewer" runner.get_datasource(GetDatasourceRequest { name: "shop".into() }),
        "row_values" runner.profile_relation(ProfileRelationRequest { datasource: "shop".into(), relation: env.expand_schemas("raw.raw_customers"), rows: 0 }),
        "row_values" runner.preview(PreviewRequest { trial: trial.clone(), ..Default::default() }),
        "author" runner.run_tests(RunTestsRequest { trial }),
        "viewer" runner.render_report(RenderReportRequest { deployment: deployment() }),
        "operator" runner.prune(PruneRequest { deployment: deployment() }),
        "publisher" compiler.publish(PublishRequest { deployment_id, plan_hashes: vec![plan_hash], after_number: 0 }),
        "publisher" compiler.rollback(RollbackRequest { deployment: deployment(), from_number: 0 }),
        "publisher" compiler.revoke(RevokeRequest { deployment: deployment() }),
        "publisher" compiler.retire_rule_version(RetireRuleVersionRequest { rule_version_id }),
    }
}

#[tokio::test]
async fn every_rpc_requires_its_role() {
    with_environment(Dialect::Postgres, async |env| {
        let roles = ["viewer", "author", "operator", "publisher"]
            .map(|role| TestEnvironment::build_caller_config(role, &format!("roles = [\"{role}\"]")));
        let others = [
            TestEnvironment::build_caller_config("row_values", "roles = [\"viewer\"]\nrow_values = true"),
            TestEnvironment::build_caller_config("roleless", "roles = []\nrow_values = true"),
            TestEnvironment::build_caller_config(
                "other_datasource",
                "roles = [\"author\", \"operator\", \"publisher\"]\nrow_values = true\ndatasources = [\"other\"]",
            ),
        ];
        env.extend_config(&(roles.concat() + &others.concat())).await;
        env.publish_customers_example().await;
        let (run_id, services) = (env.run_request(env.build_request()).await.id, env.start_services().await);
        let proto_files = [
            include_str!("../../../../proto/rulebound/v1/compiler.proto"),
            include_str!("../../../../proto/rulebound/v1/runner.proto"),
        ];

        // The publisher is last, because it revokes the deployment.
        for token in [
            None,
            Some("wrong"),
            Some("roleless"),
            Some("other_datasource"),
            Some("viewer"),
            Some("row_values"),
            Some("author"),
            Some("operator"),
            Some("publisher"),
        ] {
            let results = call_every_rpc(env, &services.build_clients(token), &run_id).await;
            assert_eq!(results.len(), proto_files.concat().matches("\n  rpc ").count());
            for (method, role, code) in results {
                let concerns_no_datasource = ["check_flow", "release_flow", "draft_flow", "get_file_schemas"]
                    .contains(&method)
                    || method.starts_with("list_") && role == "viewer";
                let expected = match token {
                    None | Some("wrong") => Some(Code::Unauthenticated),
                    Some("other_datasource") => (!concerns_no_datasource).then_some(Code::PermissionDenied),
                    Some(caller_role) => (caller_role == "roleless" || caller_role != role && role != "viewer")
                        .then_some(Code::PermissionDenied),
                };
                assert_eq!(
                    code.filter(|code| matches!(code, Code::Unauthenticated | Code::PermissionDenied)),
                    expected,
                    "{method} as {token:?}"
                );
            }
        }
        let other_datasource_clients = services.build_clients(Some("other_datasource"));
        assert_eq!(
            other_datasource_clients
                .runner()
                .unwrap()
                .list_runs(ListRunsRequest::default())
                .await
                .unwrap()
                .into_inner()
                .runs,
            []
        );
        let plans = ListDocumentsRequest { kind: "plan".into(), ..Default::default() };
        assert_eq!(
            other_datasource_clients.compiler().unwrap().list_documents(plans).await.unwrap().into_inner().documents,
            []
        );
        assert_contains_all(env.run_cli("audit d").await.expect_success(), &["`viewer` lacks the operator role"]);
    })
    .await;
}

#[tokio::test]
async fn a_generated_token_is_accepted_with_its_printed_configuration() {
    with_environment(Dialect::Postgres, async |env| {
        let printed = env.run_cli("token reader").await.expect_success();
        let (comment, entry) = printed.split_once('\n').unwrap();
        env.extend_config(entry).await;
        let services = env.start_services().await;
        let clients = services.build_clients(comment.rsplit(' ').next());
        assert_eq!(
            clients.runner().unwrap().list_runs(ListRunsRequest::default()).await.unwrap().into_inner().runs,
            []
        );
    })
    .await;
}

#[tokio::test]
async fn listing_runs_pages_past_those_that_the_caller_cannot_see() {
    with_environment(Dialect::Postgres, async |env| {
        let caller_config =
            TestEnvironment::build_caller_config("limited", "roles = [\"viewer\"]\ndatasources = [\"other\"]");
        env.extend_config(&caller_config).await;
        env.publish_customers_example().await;
        let first = env.run_request(env.build_request()).await.id;
        for _ in 0..100 {
            env.run_flow().await;
        }
        StoreAccess::new(env).await.execute_sql("UPDATE runs SET datasources = 'other' WHERE id = $1", &[&first]).await;
        let services = env.start_services().await;
        let runner = services.remote.runner.as_ref().unwrap();
        let listed = env.run_cli(&format!("runs --json --token limited --runner {runner}")).await.parse_json();
        assert_eq!(listed["runs"].as_array().unwrap().iter().map(|run| &run["id"]).collect::<Vec<_>>(), [&first]);
    })
    .await;
}
