use rulebound_api::proto::*;
use rulebound_core::{Dialect, limits};
use rulebound_tests::harness::{StoreAccess, for_each_dialect, with_environment};
use tonic::Code;
use tonic_types::StatusExt;

use crate::{assert_contains_all, build_copy_flow, build_flow};

fn join_items(count: usize, format_item: impl Fn(usize) -> String) -> String {
    (0..count).map(format_item).collect::<Vec<_>>().join(", ")
}

fn build_filter_flow(expression: &str) -> String {
    build_copy_flow("id: integer, t: text", &format!("steps: [{{filter: \"{expression}\"}}]"))
}

/// Uses a compiler process, so that a crash or stack overflow is detected.
#[tokio::test]
async fn input_over_a_limit_is_refused_without_crashing_the_service() {
    let build_nested = |open: &str, inner: &str, close: &str, depth: usize| {
        format!("{}{inner}{}", open.repeat(depth), close.repeat(depth))
    };
    let alias_bomb: String = (1..12)
        .map(|level| format!("a{level}: &a{level} [{}]\n", join_items(9, |_| format!("*a{}", level - 1))))
        .collect();
    let cases = [
        (format!("a0: &a0 [x]\n{alias_bomb}"), "aliases expanded"),
        (build_nested("[", "", "]", 100_000), "YAML"),
        ("- ".repeat(100_000), "deeper"),
        ("#".repeat(limits::MAX_FILE_BYTES + 1), "larger than the limit"),
        (
            build_copy_flow(
                "id: integer",
                &format!("steps: [{}]", join_items(limits::MAX_STEPS + 1, |_| "{filter: id > 0}".into())),
            ),
            "1000 steps",
        ),
        (
            build_copy_flow(
                &format!("id: integer, {}", join_items(limits::MAX_COLUMNS, |n| format!("c{n}: text"))),
                "",
            ),
            "1000 columns",
        ),
        (
            build_copy_flow(
                "id: integer",
                &format!(
                    "steps: [{{map_values: {{column: id, values: {{{}}}}}}}]",
                    join_items(limits::MAX_MAPPINGS + 1, |n| format!("{n}: 0"))
                ),
            ),
            "10000 values",
        ),
        (build_filter_flow(&build_nested("(", "id", ")", 900)), "deeper"),
        (build_filter_flow(&build_nested("(", "id", ")", 50_000)), "tokens"),
        (build_filter_flow(&build_nested("not ", "true", "", 1_900)), "deeper"),
        (build_filter_flow(&build_nested("case when ", "id", " then 1", 200)), "cannot read"),
        (build_filter_flow(&build_nested("cast(", "id id", " as text)", 200)), "cannot read"),
        (build_filter_flow(&build_nested("abs(", "id id", ")", 200)), "cannot read"),
        (build_filter_flow(&build_nested("", "id", " + id", 900)), "deeper"),
        (build_filter_flow(&format!("t = '{}'", "x".repeat(limits::MAX_EXPRESSION_BYTES))), "longer than the limit"),
        (build_filter_flow("matches(t, '((a{200}){200}){200}')"), "repetitions expanded"),
        (build_filter_flow(&format!("matches(t, '{}')", build_nested("(", "a", ")", 900))), "invalid pattern"),
    ];
    with_environment(Dialect::Postgres, async |env| {
        let services = env.start_services().await;
        let mut compiler = env.clients.compiler().unwrap();
        for (text, expected) in cases {
            let request = CheckFlowRequest { flow: Some(SourceFile { name: "f".into(), text }), deployment: None };
            let diagnostics = compiler.check_flow(request).await.unwrap().into_inner().diagnostics;
            assert_contains_all(
                diagnostics.iter().map(|diagnostic| &*diagnostic.message).collect::<String>(),
                &[expected],
            );
        }
        let huge = SourceFile { name: "f".into(), text: " ".repeat(limits::MAX_MESSAGE_BYTES) };
        assert_eq!(
            compiler.release_flow(ReleaseFlowRequest { flow: Some(huge) }).await.unwrap_err().code(),
            tonic::Code::OutOfRange
        );
        assert!(services.compiler.read_memory_kb("VmHWM") < 200_000);
        assert_contains_all(
            env.expect_request_failure(DispatchRequest { request_id: "x".repeat(1_025), ..env.build_request() }).await,
            &["INVALID_REQUEST"],
        );
    })
    .await;
}

#[track_caller]
fn assert_invalid_request(status: tonic::Status, expected_code: Code, expected_message: &str) {
    let reason = status.get_details_error_info().map(|info| info.reason);
    assert_eq!((status.code(), reason.as_deref()), (expected_code, Some("INVALID_REQUEST")), "{status:?}");
    assert!(status.get_details_retry_info().is_none());
    assert_contains_all(status.message(), &[expected_message]);
}

#[tokio::test]
async fn a_request_that_grpc_rejects_has_error_info() {
    with_environment(Dialect::Postgres, async |env| {
        let hosted_clients = env.clients.clone();
        let services = env.start_services().await;
        let text = " ".repeat(limits::MAX_MESSAGE_BYTES);
        for clients in [&hosted_clients, &env.clients] {
            let flow = Some(SourceFile { name: "f".into(), text: text.clone() });
            let status = clients.compiler().unwrap().release_flow(ReleaseFlowRequest { flow }).await.unwrap_err();
            assert_invalid_request(status, Code::OutOfRange, "limit of 4 MiB");
            let status = clients.runner().unwrap().get_run(GetRunRequest { run_id: text.clone() }).await.unwrap_err();
            assert_invalid_request(status, Code::OutOfRange, "limit of 4 MiB");
        }
        let endpoint = tonic::transport::Endpoint::new(services.remote.compiler.clone().unwrap()).unwrap();
        let mut client = tonic::client::Grpc::new(endpoint.connect().await.unwrap());
        for (method, expected_code, expected_message) in [
            ("Runner/GetRun", Code::Unimplemented, "other service"),
            ("Compiler/Unknown", Code::Unimplemented, "older version"),
            // Its field 1 is a message, and the request has a string there.
            ("Compiler/ReleaseFlow", Code::Internal, "failed to decode"),
        ] {
            let mut request = tonic::Request::new(GetRunRequest { run_id: "garbage".into() });
            request.metadata_mut().insert("authorization", "Bearer admin".parse().unwrap());
            let (path, codec) =
                (format!("/rulebound.v1.{method}"), tonic_prost::ProstCodec::<_, GetRunResponse>::default());
            client.ready().await.unwrap();
            let status = client.unary(request, path.parse().unwrap(), codec).await.unwrap_err();
            assert_invalid_request(status, expected_code, expected_message);
        }
    })
    .await;
}

#[tokio::test]
async fn each_list_accepts_only_its_own_page_tokens() {
    with_environment(Dialect::Postgres, async |env| {
        env.publish_customers_example().await;
        env.run_flow().await;
        let fetch_page = async |list_index: usize, page_token: &str| {
            let (mut compiler, mut runner) = (env.clients.compiler().unwrap(), env.clients.runner().unwrap());
            let (page_size, page_token) = (1, page_token.to_owned());
            match list_index {
                0 => {
                    let request = ListRunsRequest { page_size, page_token, ..Default::default() };
                    runner.list_runs(request).await.map(|page| page.into_inner().next_page_token)
                }
                1 => {
                    let request = ListAuditEventsRequest { page_size, page_token, ..Default::default() };
                    compiler.list_audit_events(request).await.map(|page| page.into_inner().next_page_token)
                }
                _ => {
                    let request =
                        ListDocumentsRequest { kind: "plan".into(), page_size, page_token, ..Default::default() };
                    compiler.list_documents(request).await.map(|page| page.into_inner().next_page_token)
                }
            }
        };
        let mut tokens = Vec::new();
        for list_index in 0..3 {
            tokens.push(fetch_page(list_index, "").await.unwrap());
        }
        tokens.extend(["garbage", "\0", "1/garbage", "/"].map(String::from));
        for list_index in 0..3 {
            for (token_index, token) in tokens.iter().enumerate() {
                let result = fetch_page(list_index, token).await;
                if token_index == list_index {
                    assert_ne!(&result.unwrap(), token);
                } else {
                    assert_invalid_request(result.unwrap_err(), Code::InvalidArgument, "`page_token`");
                }
            }
        }
    })
    .await;
}

#[tokio::test]
async fn sql_size_is_linear_in_the_step_count() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer, v bigint); INSERT INTO raw.src VALUES (1, 1), (2, 0)").await;
        let mut sizes = Vec::new();
        for steps in [50, 100] {
            let doubling = join_items(steps, |_| "{derive: {v: v + v}, on_failure: reject}".into());
            env.publish_flow(&build_copy_flow(
                "id: integer, v: bigint",
                &format!("write: replace, steps: [{doubling}]"),
            ))
            .await;
            sizes.push(
                StoreAccess::new(env)
                    .await
                    .load_published_plan()
                    .await
                    .queries
                    .iter()
                    .map(|query| query.text.len())
                    .sum::<usize>(),
            );
            env.run_flow().await;
            assert_eq!(
                env.read_table("dst").await,
                if steps == 50 { vec!["1|1125899906842624", "2|0"] } else { vec!["2|0"] }
            );
        }
        assert!(sizes[1] < 3 * sizes[0] && sizes[1] < 200_000, "{sizes:?}");
    })
    .await;
}

#[tokio::test]
async fn rules_at_the_limits_run() {
    for_each_dialect(async |env| {
        let _services = env.start_services().await;
        env.execute_sql(&format!(
            "CREATE TABLE raw.src (id integer, t text, {})",
            join_items(200, |n| format!("c{n} varchar(9) DEFAULT '{n}'"))
        ))
        .await;
        env.execute_sql("INSERT INTO raw.src (id, t) VALUES (1, 'k9999')").await;
        let build_columns = |ty: &str| format!("id: integer, {}", join_items(200, |n| format!("c{n}: {ty}")));
        let casts = join_items(200, |n| format!("{{cast: {{column: c{n}, to: integer}}, on_failure: quarantine}}"));
        let mapping = join_items(limits::MAX_MAPPINGS, |n| format!("k{n}: v{n}"));
        for (rule, query, expected) in [
            (
                build_flow(&build_columns("text"), "id", &build_columns("integer"), &format!("steps: [{casts}]")),
                "c199",
                "199",
            ),
            (
                build_copy_flow(
                    "id: integer, t: text",
                    &format!("steps: [{{map_values: {{column: t, values: {{{mapping}}}}}}}]"),
                ),
                "t",
                "v9999",
            ),
            (
                build_copy_flow(
                    "id: integer, t: text",
                    &format!(
                        "steps: [{}]",
                        join_items(limits::MAX_STEPS, |_| "{normalize_text: {column: t, trim: true}}".into())
                    ),
                ),
                "t",
                "k9999",
            ),
            (
                build_filter_flow(&format!("t in ({})", join_items(9_000, |n| format!("'k{}'", n + 1_000)))),
                "t",
                "k9999",
            ),
            (build_filter_flow(&format!("{}id{} = 1", "abs(".repeat(240), ")".repeat(240))), "id", "1"),
            (build_filter_flow(&format!("id = 1{}", " or id = 2".repeat(600))), "id", "1"),
        ] {
            env.execute_sql("DROP TABLE IF EXISTS clean.dst").await;
            env.publish_flow(&rule).await;
            env.run_flow().await;
            assert_eq!(env.execute_sql(&format!("SELECT {query} FROM clean.dst")).await, [expected]);
        }
    })
    .await;
}
