//! The standard OpenTelemetry variables that control trace export.

use std::net::TcpListener;

use rulebound_core::Dialect;
use rulebound_tests::harness::{Output, with_environment};

use crate::assert_contains_all;

#[tokio::test]
async fn the_standard_variables_turn_trace_export_off() {
    with_environment(Dialect::Postgres, async |env| {
        for (name, value, should_export) in [
            ("OTEL_SDK_DISABLED", "false", true),
            ("OTEL_SDK_DISABLED", "TRUE", false),
            ("OTEL_TRACES_EXPORTER", "otlp", true),
            ("OTEL_TRACES_EXPORTER", "none", false),
        ] {
            let collector = TcpListener::bind("127.0.0.1:0").unwrap();
            collector.set_nonblocking(true).unwrap();
            let mut command = env.build_service_command("runner");
            command
                .env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", collector.local_addr().unwrap()))
                .env(name, value);
            let mut runner = env.spawn_process(command);
            env.run_cli(&format!("runs --token admin --runner {}", runner.wait_for_address().await))
                .await
                .expect_success();
            // Shutdown flushes the spans.
            runner.send_signal("TERM");
            assert_eq!(runner.wait_for_exit().await, Some(0));
            assert_eq!(collector.accept().is_ok(), should_export, "{name}={value}");
        }
    })
    .await;
}

#[tokio::test]
async fn an_unsupported_exporter_setting_is_rejected_by_name() {
    with_environment(Dialect::Postgres, async |env| {
        let collector = TcpListener::bind("127.0.0.1:0").unwrap();
        for (name, value) in [
            ("OTEL_SDK_DISABLED", "1"),
            ("OTEL_TRACES_EXPORTER", "zipkin"),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf"),
            ("OTEL_EXPORTER_OTLP_CERTIFICATE", "missing.pem"),
        ] {
            let mut command = env.build_service_command("runner");
            command
                .env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("https://{}", collector.local_addr().unwrap()))
                .env(name, value);
            assert_contains_all(Output::capture(command).await.stderr, &[name, "INVALID_CONFIG"]);
        }
    })
    .await;
}
