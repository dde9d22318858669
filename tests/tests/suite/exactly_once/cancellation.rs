use std::time::Duration;

use rulebound_api::proto::*;
use rulebound_tests::harness::{TestEnvironment, for_each_dialect, wait_until};

use super::{
    block_source_readers, build_request_with_id, create_slow_source, format_outcome, start_run, wait_for_no_statements,
    wait_for_run_end, wait_for_write_statement,
};
use crate::{assert_contains_all, build_copy_flow};

/// Reading the source takes 60 seconds, so a run ends earlier only if it is cancelled.
async fn publish_slow_flow(env: &mut TestEnvironment) {
    create_slow_source(env, 60).await;
    env.publish_flow(&build_copy_flow("id: integer", "")).await;
}

async fn assert_rolled_back(env: &mut TestEnvironment) {
    let statements_ended = wait_for_no_statements(env, "raw.src");
    tokio::time::timeout(Duration::from_secs(2), statements_ended)
        .await
        .expect("the statement still runs 2 s after cancellation");
    assert_eq!(env.read_table("dst").await, [""; 0]);
}

#[tokio::test]
async fn a_cancelled_run_stops_its_statement_and_can_be_retried() {
    for_each_dialect(async |env| {
        publish_slow_flow(env).await;
        let (_replica, replica_clients) = env.start_runner().await;
        for clients in [replica_clients.clone(), env.clients.clone()] {
            let run = start_run(&replica_clients, build_request_with_id(env, "same")).await;
            wait_for_write_statement(env, "raw.src").await;
            let run = clients
                .runner()
                .unwrap()
                .cancel_run(CancelRunRequest { run_id: run.id })
                .await
                .unwrap()
                .into_inner()
                .run
                .unwrap();
            assert_eq!((run.state(), format_outcome(&run)), (RunState::Cancelled, "not_committed CANCELLED".into()));
            assert_rolled_back(env).await;
        }
        env.execute_sql("UPDATE raw.delay SET seconds = 0").await;
        assert_eq!(
            TestEnvironment::format_counts(&env.run_request(build_request_with_id(env, "same")).await),
            "in=1 out=1 inserted=1"
        );
    })
    .await;
}

#[tokio::test]
async fn a_time_limit_or_grpc_deadline_cancels_the_run() {
    for_each_dialect(async |env| {
        publish_slow_flow(env).await;
        let _services = env.start_services().await;
        assert_contains_all(
            env.expect_request_failure(DispatchRequest { time_limit_ms: 500, ..env.build_request() }).await,
            &["TIME_LIMIT"],
        );
        assert_rolled_back(env).await;

        let (mut runner, mut request) = (env.clients.runner().unwrap(), tonic::Request::new(env.build_request()));
        request.set_timeout(Duration::from_secs(4));
        runner.dispatch(request).await.unwrap_err();
        let runs = runner.list_runs(ListRunsRequest::default()).await.unwrap().into_inner().runs;
        assert_eq!(runs.len(), 2);
        assert_eq!(format_outcome(&wait_for_run_end(&env.clients, &runs[0]).await), "not_committed TIME_LIMIT");
        assert_rolled_back(env).await;
    })
    .await;
}

#[tokio::test]
async fn a_signal_cancels_the_run_but_a_dropped_connection_does_not() {
    for_each_dialect(async |env| {
        publish_slow_flow(env).await;
        // SIGTERM gives a retryable exit code so that a supervisor restarts the command. SIGINT does not.
        for (signal, exit_code) in [("INT", 1), ("TERM", 75)] {
            let mut cli = env.spawn_process(env.build_cli_command("run d"));
            wait_for_write_statement(env, "raw.src").await;
            cli.send_signal(signal);
            assert_eq!(cli.wait_for_exit().await, Some(exit_code), "{}", cli.read_log());
            assert_rolled_back(env).await;
        }

        let mut cli = env.spawn_process(env.build_cli_command("run d"));
        wait_for_write_statement(env, "raw.src").await;
        let run_id = env.run_cli("runs d --json").await.parse_json()["runs"][0]["id"].as_str().unwrap().to_owned();
        let cancelled = env.run_cli(&format!("cancel {run_id} --json")).await.parse_json();
        assert_eq!(cancelled["runs"][0]["error"]["retryable"], false);
        assert_eq!(cli.wait_for_exit().await, Some(1), "{}", cli.read_log());
        assert_rolled_back(env).await;

        env.execute_sql("UPDATE raw.delay SET seconds = 0").await;
        let gate = block_source_readers(env).await;
        let services = env.start_services().await;
        let mut cli =
            env.spawn_process(env.build_cli_command(&format!(
                "run d --token admin --runner {}",
                services.remote.runner.as_ref().unwrap()
            )));
        wait_for_write_statement(env, "raw.src").await;
        cli.send_signal("KILL");
        cli.wait_for_exit().await;
        drop(gate);
        wait_until("the run commits", async || env.read_table("dst").await == ["1"]).await;
    })
    .await;
}

#[tokio::test]
async fn sigterm_turns_readiness_off_then_drains_then_rolls_back() {
    use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};
    for (seconds, drain, expected) in [(60, "5s", "not_committed CANCELLED"), (0, "30s", "committed")] {
        for_each_dialect(async |env| {
            create_slow_source(env, seconds).await;
            env.extend_config(&format!("[runner]\ndrain = \"{drain}\"")).await;
            env.publish_flow(&build_copy_flow("id: integer", "")).await;
            let (mut runner, clients) = env.start_runner().await;
            let mut health = HealthClient::new(
                tonic::transport::Endpoint::new(runner.wait_for_address().await).unwrap().connect().await.unwrap(),
            );
            let gate = block_source_readers(env).await;
            let run = start_run(&clients, env.build_request()).await;
            wait_for_write_statement(env, "raw.src").await;
            runner.send_signal("TERM");
            wait_until("readiness is off", async || {
                let response = health.check(HealthCheckRequest::default()).await;
                response.is_ok_and(|response| response.into_inner().status() == ServingStatus::NotServing)
            })
            .await;
            assert_eq!(
                clients.runner().unwrap().dispatch(env.build_request()).await.unwrap_err().code(),
                tonic::Code::Unavailable
            );
            drop(gate);
            assert_eq!(runner.wait_for_exit().await, Some(0));
            assert_eq!(format_outcome(&wait_for_run_end(&env.clients, &run).await), expected);
            if seconds == 60 {
                assert_rolled_back(env).await;
            }
        })
        .await;
    }
}

#[tokio::test]
async fn max_connection_age_interrupts_no_call() {
    rulebound_tests::harness::with_environment(rulebound_core::Dialect::Postgres, async |env| {
        create_slow_source(env, 2).await;
        env.publish_flow(&build_copy_flow("id: integer", "")).await;
        env.extend_config("[runner]\nconnection_age = \"20ms\"").await;
        let services = env.start_services().await;
        env.run_remote_cli(&services, "run d").await.expect_success();
        env.execute_sql("UPDATE raw.delay SET seconds = 0").await;
        for _ in 0..200 {
            env.run_flow().await;
        }
        assert!(!services.runner.read_log().contains("panicked"));
    })
    .await;
}

#[tokio::test]
async fn a_killed_command_is_not_listed_as_running() {
    for_each_dialect(async |env| {
        publish_slow_flow(env).await;
        // Drops the hosted runner, which would otherwise resolve the lost run.
        env.clients = rulebound::RemoteArguments::default().create_clients().unwrap();
        let mut cli = env.spawn_process(env.build_cli_command("run d"));
        wait_for_write_statement(env, "raw.src").await;
        cli.send_signal("KILL");
        cli.wait_for_exit().await;
        wait_until("it is listed as lost", async || {
            env.run_cli("runs --json").await.expect_success().contains("RUNNER_LOST")
        })
        .await;
        assert_rolled_back(env).await;
    })
    .await;
}
