"""Traces, logs, metrics, alerts and lineage, each read by its real consumer."""

import concurrent.futures
import http.server
import json
import re
import socket
import threading
import typing
from datetime import timedelta

import attr
import grpc
import pytest
import trustme
from openlineage.client import event_v2, facet_v2
from openlineage.client.serde import Serde
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from rulebound import Client, RuleboundError
from support import ROOT, execute_sql, find_free_port, run_command, wait_until

TRACE_ID, PARENT_SPAN_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def trigger_failed_run(environment):
    environment.execute_sql("INSERT INTO raw.customers (customer_id, status) VALUES ('a-private-value', 'active')")
    environment.run_cli("run", "customers_prod", code=1)


@pytest.mark.parametrize(
    ("scheme", "ca_variable"),
    [("http", "SSL_CERT_FILE"), ("https", "SSL_CERT_FILE"), ("https", "OTEL_EXPORTER_OTLP_CERTIFICATE")],
)
def test_a_trace_continues_the_parent_trace_and_contains_no_secret(environment, scheme, ca_variable):
    received = []

    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            received.append(request)
            return trace_service_pb2.ExportTraceServiceResponse()

    collector, authority = grpc.server(concurrent.futures.ThreadPoolExecutor()), trustme.CA()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), collector)
    if scheme == "https":
        issued = authority.issue_cert("127.0.0.1")
        pair = (issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes())
        port = collector.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    else:
        port = collector.add_insecure_port("127.0.0.1:0")
    collector.start()
    authority.cert_pem.write_to_path(environment.directory / "ca.pem")
    endpoint = f"{scheme}://127.0.0.1:{port}"
    export = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": endpoint,
        "OTEL_BSP_SCHEDULE_DELAY": 50,
        "OTEL_SERVICE_NAME": "named-by-user",
    }
    environment.start_services(env=export | {ca_variable: environment.directory / "ca.pem"})
    environment.cli_env["TRACEPARENT"] = f"00-{TRACE_ID}-{PARENT_SPAN_ID}-01"
    run_id = json.loads(environment.run_cli("run", "customers_prod", "--json"))["runs"][0]["id"]
    del environment.cli_env["TRACEPARENT"]
    trigger_failed_run(environment)
    wait_until("the last run's span arrives", lambda: "ROWS_FAILED" in str(received))
    assert (environment.runner.terminate(), environment.compiler.terminate()) == (0, 0)
    collector.stop(None)

    groups = [group for request in received for group in request.resource_spans]
    spans = {span.span_id.hex(): span for group in groups for scope in group.scope_spans for span in scope.spans}

    def get_span_path(span):
        parent = span.parent_span_id.hex()
        return span.name if parent == PARENT_SPAN_ID else f"{get_span_path(spans[parent])} > {span.name}"

    paths = {get_span_path(span) for span in spans.values() if span.trace_id.hex() == TRACE_ID}
    steps = ["prove schemas", "Scan(0)", "LoadTable", "Quarantine(0)", "Insert", "commit"]
    assert paths >= {"Runner/Dispatch > verify", *(f"Runner/Dispatch > run > {step}" for step in steps)}
    assert [span.status.message for span in spans.values() if span.status.code == 2] == ["ROWS_FAILED"]
    assert all("named-by-user" in str(group.resource) for group in groups)
    assert "Compiler/CompilePlan" in {span.name for span in spans.values()}
    ended = next(event["span"] for event in environment.runner.read_events() if event["message"] == "run ended")
    assert (ended["trace_id"], ended["run_id"]) == (TRACE_ID, run_id)
    password = environment.shop_url.split(":")[2].partition("@")[0]
    for secret in [password, "a-private-value", "a-masking-secret", "Bearer", "example.com"]:
        assert secret not in str(received) + environment.runner.read_log()


def test_unresponsive_collectors_block_neither_runs_nor_shutdown(environment):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_collector:
        url = f"http://127.0.0.1:{unresponsive_collector.getsockname()[1]}"
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_BSP_SCHEDULE_DELAY": 10, "OTEL_BSP_MAX_QUEUE_SIZE": 8}
        environment.start_services(env=env, lineage__url=url)
        with Client(environment.runner.url, token="admin") as client:
            for _ in range(20):
                client.wait(client.start("customers_prod", request_id="", time_limit=timedelta(seconds=4)))
        # If each run had waited for its two events, all 40 would have timed out by now.
        assert int(re.search(r"lineage_events_lost_total (\d+)", environment.runner.fetch_metrics())[1]) < 40
        assert environment.runner.terminate() == 0


def test_metrics_count_runs_rows_and_refusals_under_bounded_labels(environment):
    environment.start_services()
    environment.run_cli("run", "customers_prod")
    trigger_failed_run(environment)
    environment.run_cli("run", "made-up-by-a-caller", code=3)
    with Client(environment.runner.url, token="wrong") as client, pytest.raises(RuleboundError):
        client.graph("customers_prod")
    with grpc.insecure_channel(environment.runner.address) as channel, pytest.raises(grpc.RpcError):
        channel.unary_unary("/rulebound.v1.Runner/made-up-by-a-caller")(b"")

    metrics, rule = environment.runner.fetch_metrics(), 'deployment="customers_prod",rule="clean_customers"'
    assert set(metrics.splitlines()) >= {
        f'rulebound_runs_total{{{rule},reason="OK"}} 1',
        f'rulebound_runs_total{{{rule},reason="ROWS_FAILED"}} 1',
        f'rulebound_rows_total{{{rule},outcome="rejected"}} 3',
        'rulebound_run_seconds_count{datasource="shop"} 2',
        'rulebound_refusals_total{reason="NOT_PUBLISHED"} 1',
        'rulebound_calls_total{method="Runner/GetGraph",reason="UNAUTHENTICATED"} 1',
        'rulebound_free_run_slots{datasource="shop"} 16',
    }
    assert sum(map(int, re.findall(r"rulebound_rows_total.* (\d+)", metrics))) == 12
    assert "made-up" not in metrics and 'pool="datasource:shop",state="idle"' in metrics
    assert environment.compiler.monitor_address is None

    alerts = (ROOT / "deploy/helm/rulebound/alerts.yaml").read_text()
    assert all(name + "{" in metrics for name in re.findall(r"rulebound_\w+", alerts))
    (environment.directory / "prometheus.yaml").write_text(
        json.dumps(
            {
                "global": {"scrape_interval": "1s"},
                "scrape_configs": [
                    {"job_name": "runner", "static_configs": [{"targets": [environment.runner.monitor_address]}]}
                ],
            }
        )
    )
    address = f"127.0.0.1:{find_free_port()}"
    options = [
        f"--config.file={environment.directory}/prometheus.yaml",
        f"--storage.tsdb.path={environment.directory}/series",
    ]
    prometheus = environment.spawn_process("prometheus", *options, f"--web.listen-address={address}")
    wait_until("Prometheus is ready", lambda: "ready to receive" in prometheus.read_log())
    query = ["promtool", "query", "instant", f"http://{address}", "sum(rulebound_rows_total)"]
    wait_until("Prometheus has scraped", lambda: "=> 12 @" in run_command(*query))


def test_a_lost_run_is_counted_once_by_the_remaining_replicas(environment):
    environment.start_services()
    others = [environment.launch_service("runner").wait_for_listening() for _ in range(2)]
    with Client(environment.runner.url, token="admin") as client, environment.lock_source():
        client.start("customers_prod", request_id="")
        environment.runner.kill()
        wait_until(
            "the lost run is resolved",
            lambda: any(
                "a lost run" in replica.read_log() and "RUNNER_LOST" in replica.fetch_metrics() for replica in others
            ),
        )
    counted = re.findall(r'runs_total.*"RUNNER_LOST"} (\d+)', "".join(replica.fetch_metrics() for replica in others))
    assert counted == ["1"]


def test_a_statements_log_line_names_its_run(environment):
    environment.start_services(env={"RULEBOUND_LOG": "debug"})
    run_id = json.loads(environment.run_cli("run", "customers_prod", "--json"))["runs"][0]["id"]
    lines = [event for event in environment.runner.read_events() if event.get("span", {}).get("otel.name") == "Insert"]
    assert run_id in [span.get("run_id") for event in lines for span in event["spans"]]


def test_an_error_log_line_has_its_run_id_at_level_warn(environment):
    environment.start_services()
    address = f"127.0.0.1:{find_free_port()}"
    runner = environment.launch_service("runner", env={"RULEBOUND_LOG": "warn"}, runner__listen=address)
    with grpc.insecure_channel(address) as channel:
        grpc.channel_ready_future(channel).result(60)
    with Client(f"http://{address}", token="admin") as client, environment.lock_source():
        started = client.start("customers_prod", request_id="")
        execute_sql(environment.store_url, "ALTER TABLE runs RENAME TO away")
    (event,) = wait_until("the error is logged", runner.read_events)
    assert (event["level"], event["span"]["run_id"]) == ("ERROR", started.id)


def test_the_alert_rules_pass_their_promtool_tests():
    assert "SUCCESS" in run_command("promtool", "test", "rules", ROOT / "tests/production/alerts.yaml")


FACETS = {
    "schema": facet_v2.schema_dataset.SchemaDatasetFacet,
    "columnLineage": facet_v2.column_lineage_dataset.ColumnLineageDatasetFacet,
    "errorMessage": facet_v2.error_message_run.ErrorMessageRunFacet,
    "inputStatistics": facet_v2.input_statistics_input_dataset.InputStatisticsInputDatasetFacet,
    "outputStatistics": facet_v2.output_statistics_output_dataset.OutputStatisticsOutputDatasetFacet,
    "dataQualityAssertions": facet_v2.data_quality_assertions_dataset.DataQualityAssertionsDatasetFacet,
}


def build_model(kind, value):
    """Builds the OpenLineage model `kind` from JSON. Raises on an unknown, missing or invalid field."""
    if attr.has(kind):
        fields, hints = attr.fields_dict(kind), typing.get_type_hints(kind)
        return kind(**{fields[k].alias: build_model(hints[k], v) for k, v in value.items() if fields[k].init})
    arguments = [argument for argument in typing.get_args(kind) if argument is not type(None)]
    if typing.get_origin(kind) is list:
        return [build_model(arguments[0], item) for item in value]
    if typing.get_origin(kind) is dict:
        is_facets = arguments[1].__name__.endswith("Facet")
        return {key: build_model(FACETS[key] if is_facets else arguments[1], item) for key, item in value.items()}
    return build_model(arguments[0], value) if arguments else kind(value)


def test_the_openlineage_models_accept_the_events(environment):
    received = []

    class Endpoint(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append((self.headers["authorization"], self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(201)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Endpoint) as endpoint:
        threading.Thread(target=endpoint.serve_forever, daemon=True).start()
        flow = environment.directory / "flow.yaml"
        gate = "  gate: {from: customers, checks: [{unique: email}]}\n"
        flow.write_text(flow.read_text().partition("tests:")[0] + gate)
        url = f"http://127.0.0.1:{endpoint.server_port}/api/v1/lineage"
        environment.start_services(lineage__url=url, lineage__api_key="key")
        environment.run_cli("run", "customers_prod")
        trigger_failed_run(environment)
        wait_until("all events arrive", lambda: len(received) == 6)
        # The command line, hosting the services, waits for its own events.
        environment.cli_env = {"SHOP_URL": environment.shop_url, "RULEBOUND__LINEAGE__URL": url}
        environment.execute_sql("DELETE FROM rulebound.publications")
        environment.publish_flow()
        environment.run_cli("run", "customers_prod", code=1)
        assert len(received) == 8
        environment.execute_sql("UPDATE clean.customers SET email = 'same'")
        environment.run_cli("run", "customers_prod", "--rule", "gate", code=1)
        assert json.loads(received[9][1])["run"]["facets"]["errorMessage"]["message"] == "CHECK_FAILED"
        endpoint.shutdown()

    assert received[0][0] == "Bearer key" and b"a-private-value" not in b"".join(body for _, body in received)
    events = [build_model(event_v2.RunEvent, json.loads(body)) for _, body in received[:6]]
    assert [event.eventType.name for event in events] == ["START", "COMPLETE"] * 2 + ["START", "FAIL"]
    (source,), (target,) = events[1].inputs, events[1].outputs
    server, _, database = environment.shop_url.partition("@")[2].partition("/")
    assert (target.namespace, target.name) == (f"postgres://{server}", f"{database}.clean.customers")
    assert (source.inputFacets["inputStatistics"].rowCount, target.outputFacets["outputStatistics"].rowCount) == (12, 7)
    assert target.facets["schema"].fields[5].type == "decimal(12,2)"
    (origin,) = target.facets["columnLineage"].fields["is_big"].inputFields
    assert (origin.name, origin.field) == (source.name, "amount")
    assert events[3].inputs[0].inputFacets["dataQualityAssertions"].assertions[0].success
    assert Serde.to_dict(events[5])["run"]["facets"]["errorMessage"]["message"].startswith("ROWS_FAILED")
