"""The Python client, replicas, and rotation under load."""

import concurrent.futures
import contextlib
import itertools
import re
import socket
import threading
import time
from datetime import timedelta

import pytest
import trustme

from rulebound import Client, RuleboundError, counts
from rulebound.v1 import compiler_pb2, runner_pb2
from support import execute_sql, wait_until


def dispatch(client, request_id="", **options):
    return client.wait(client.start("customers_prod", request_id=request_id, **options))


def test_the_client_returns_counts_and_classifies_errors_as_retryable(environment):
    environment.start_services()
    with Client(environment.runner.url, token="admin") as client:
        first = dispatch(client, "night")
        assert counts(first).items() >= {"rows_in": 12, "rows_inserted": 7, "rows_merged": 0}.items()
        assert dispatch(client, "night").id == first.id
        environment.publish_flow()
        assert dispatch(client, plan_hash=first.plan_hash).publication == 2
        with pytest.raises(RuleboundError, match="the plan is"):
            dispatch(client, plan_hash="0" * 64)
        with pytest.raises(RuleboundError) as permanent_error:
            dispatch(client, publication=9)
        with environment.lock_source(), pytest.raises(RuleboundError) as retryable_error:
            dispatch(client, time_limit=timedelta(milliseconds=200))
        environment.runner.kill()
        with pytest.raises(RuleboundError) as unavailable_error:
            client.graph("customers_prod")
    assert [
        (error.value.reason, error.value.retryable) for error in (permanent_error, retryable_error, unavailable_error)
    ] == [
        ("PIN_MISMATCH", False),
        ("TIME_LIMIT", True),
        ("SERVICE_UNAVAILABLE", True),
    ]
    assert retryable_error.value.run.commit == runner_pb2.COMMIT_NOT_COMMITTED
    with Client(environment.compiler.url, token="admin") as client:
        request = compiler_pb2.GetDeploymentRequest(deployment="customers_prod")
        assert client.compiler.GetDeployment(request).publication.number == 2
    with pytest.raises(ValueError, match="in the clear"):
        Client("http://runner.invalid:7412", token="admin")


@contextlib.contextmanager
def start_load_balancer(replicas, idle_timeout=None, should_disconnect=lambda: True):
    """Like a Kubernetes Service, assigns each new connection to one of the current `replicas`, round robin."""

    def receive(source):
        while True:
            try:
                return source.recv(65536)
            except TimeoutError:
                if should_disconnect():
                    raise

    def copy_stream(source, sink):
        with contextlib.suppress(OSError), source, sink:
            while data := receive(source):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def accept_connections():
        with contextlib.suppress(OSError):
            for connection_index in itertools.count():
                client = server.accept()[0]
                replica = socket.create_connection(replicas[connection_index % len(replicas)].address.split(":"))
                for connection in client, replica:
                    connection.settimeout(idle_timeout)
                for socket_pair in [(client.dup(), replica.dup()), (replica, client)]:
                    socket_pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=copy_stream, args=socket_pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=accept_connections, daemon=True).start()
        yield f"http://127.0.0.1:{server.getsockname()[1]}"


def test_calls_are_balanced_across_replicas_without_errors(environment):
    environment.start_services(runner__connection_age="300ms")
    replicas = [
        environment.runner,
        environment.launch_service("runner", runner__connection_age="300ms").wait_for_listening(),
    ]
    with start_load_balancer(replicas) as url, Client(url, token="admin") as client:
        wait_until(
            "both replicas have executed runs",
            lambda: dispatch(client) and all(replica.read_log().count("run ended") > 5 for replica in replicas),
        )
    assert "call failed" not in replicas[0].read_log() + replicas[1].read_log()


def test_a_draining_replica_finishes_its_run_and_new_calls_go_to_another(environment):
    environment.start_services()
    replicas, successor = [environment.runner], environment.launch_service("runner").wait_for_listening()
    with start_load_balancer(replicas) as url, Client(url, token="admin") as client:
        with concurrent.futures.ThreadPoolExecutor() as threads:
            with environment.lock_source():
                first = threads.submit(dispatch, client)
                wait_until("the run waits", environment.list_blocked_sessions)
                replicas[0] = successor
                environment.runner.child.terminate()
                wait_until("the drain begins", lambda: "draining" in environment.runner.read_log())
                wait_until(
                    "calls reach the new replica",
                    lambda: client.graph("customers_prod") and "GetGraph" in successor.fetch_metrics(),
                )
                second = client.start("customers_prod", request_id="")
            assert counts(first.result())["rows_inserted"] == 7
        assert counts(client.wait(second))["rows_unchanged"] == 7
    assert environment.runner.child.wait(10) == 0
    assert second.id in successor.read_log()


def test_a_draining_service_completes_its_in_flight_calls(environment):
    environment.start_services(datasources__shop__lock_timeout="30s")
    with concurrent.futures.ThreadPoolExecutor() as threads:
        with environment.lock_source():
            preview = threads.submit(environment.run_cli, "preview", "customers_prod")
            wait_until("the preview waits", environment.list_blocked_sessions)
            environment.runner.child.terminate()
            time.sleep(4)
        assert "would succeed" in preview.result()
    assert environment.runner.child.wait(10) == 0


def test_the_cli_resumes_watching_after_repeated_idle_disconnects(environment):
    environment.start_services(datasources__shop__lock_timeout="2m")

    def count_watch_calls():
        return sum(
            map(int, re.findall(r'calls_total{method="Runner/WatchRun".* (\d+)', environment.runner.fetch_metrics()))
        )

    with (
        start_load_balancer([environment.runner], idle_timeout=0.5, should_disconnect=count_watch_calls) as url,
        concurrent.futures.ThreadPoolExecutor() as threads,
    ):
        with environment.lock_source():
            command = threads.submit(environment.run_cli, "run", "customers_prod", "--runner", url)
            wait_until(
                "the disconnects exceed the CLI's retry limit", lambda: command.done() or count_watch_calls() > 16
            )
        assert "7 inserted" in command.result()


def test_certificates_and_passwords_rotate_under_a_running_service(environment):
    environment.start_services()
    directory, role = environment.directory, environment.shop_url.rpartition("/")[2]
    environment.execute_sql(f"CREATE ROLE {role} SUPERUSER LOGIN")

    def rotate_secrets(name):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(directory / f"{name}.pem")
        issued = authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(directory / "tls.crt")
        issued.private_key_pem.write_to_path(directory / "tls.key")
        environment.execute_sql(f"ALTER ROLE {role} PASSWORD '{name}'")
        for file, url in [("shop-url", environment.shop_url), ("store-url", environment.store_url)]:
            (directory / file).write_text(f"postgres://{role}:{name}@{url.partition('@')[2]}")

    def connect(authority):
        return Client(f"https://{runner.address}", token="admin", ca_file=str(directory / f"{authority}.pem"))

    rotate_secrets("old")
    files = {"datasources__shop__url_file": "shop-url", "store__url_file": "store-url"}
    runner = environment.launch_service(
        "runner", tls__cert_file="tls.crt", tls__key_file="tls.key", **files
    ).wait_for_listening()
    with connect("old") as before:
        dispatch(before)
        rotate_secrets("new")
        wait_until("both files are read", lambda: runner.read_log().count("a secret was rotated") == 2)
        environment.execute_sql(
            f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = '{role}'"
        )
        dispatch(before)
    with connect("new") as after:
        dispatch(after)
    (directory / "tls.key").write_text("half written")
    with connect("new") as after:
        dispatch(after)
    assert "the old certificate stays in use" in runner.read_log()


def test_replicas_migrate_concurrently_and_start_on_a_newer_store_schema(environment):
    for replica in [environment.launch_service(service) for service in ["compiler", "runner"] * 3]:
        replica.wait_for_listening()
    later = "(2, 'later', now(), true, '', 0)"
    execute_sql(environment.store_url, f"INSERT INTO _sqlx_migrations VALUES {later}; ALTER TABLE runs ADD later text")
    environment.start_services()
    assert "7 inserted" in environment.run_cli("run", "customers_prod")
