"""Test support: child processes that listen on loopback and are killed when their test ends."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
import urllib.request
import uuid
from pathlib import Path

import psycopg2

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples/customers"
ROLES = ["author", "publisher", "operator"]


def run_command(*command, code=0, env=None, **options):
    variables = os.environ | {name: str(value) for name, value in (env or {}).items()}
    result = subprocess.run(
        [str(argument) for argument in command], capture_output=True, text=True, env=variables, **options
    )
    assert result.returncode == code, result.stdout + result.stderr
    return result.stdout if code == 0 else result.stdout + result.stderr


def find_tool(program, package=None):
    return run_command(ROOT / "scripts/servers", "tool", program, package or program).strip()


def wait_until(description, condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting until {description}"
        time.sleep(0.1)
    return result


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def compute_sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def read_code_blocks(page, language):
    """Returns the fenced code blocks of `page` that are tagged with `language`."""
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def execute_sql(url, text):
    with contextlib.closing(psycopg2.connect(url)) as connection:
        connection.autocommit = True
        cursor = connection.cursor()
        cursor.execute(text)
        return cursor.fetchall() if cursor.description else None


class Process:
    def __init__(self, command, log_file, env=None):
        self.log_file = log_file
        with log_file.open("w") as file:
            self.child = subprocess.Popen(
                [str(argument) for argument in command],
                stdout=file,
                stderr=file,
                env=os.environ | {name: str(value) for name, value in (env or {}).items()},
                start_new_session=True,
            )

    def read_log(self):
        return self.log_file.read_text()

    def read_events(self):
        return [json.loads(line) for line in self.read_log().splitlines()]

    def wait_for_listening(self):
        def is_listening():
            assert self.child.poll() is None, self.read_log()
            return '"listening"' in self.read_log()

        wait_until("the service listens", is_listening)
        event = next(event for event in self.read_events() if event["message"] == "listening")
        self.address, self.monitor_address = event["address"], event.get("monitor_address")
        self.url = f"http://{self.address}"
        return self

    def fetch_metrics(self):
        return urllib.request.urlopen(f"http://{self.monitor_address}/metrics").read().decode()

    def terminate(self):
        self.child.terminate()
        return self.child.wait(30)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.child.pid, signal.SIGKILL)
        self.child.wait()


class TestEnvironment:
    """A directory with the customers example and both signing keys, a source database and a store database."""

    def __init__(self, directory):
        self.directory, self.processes = directory, []
        self.shop_url, self.store_url = self.create_database(), self.create_database()
        shutil.copytree(EXAMPLE, directory, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
        run_command(
            find_tool("psql", "postgresql"), self.shop_url, "-v", "ON_ERROR_STOP=1", "-f", "source.sql", cwd=directory
        )
        self.public_keys = {
            name: run_command("rulebound", "keygen", directory / f"{name}.key").strip()
            for name in ("compiler", "runner")
        }
        compiler_key, runner_key = self.public_keys.values()
        token_hash = compute_sha256("admin")
        (self.directory / "services.toml").write_text(f"""
            compiler = {{listen = "127.0.0.1:0", signing_key_file = "compiler.key"}}
            runner = {{listen = "127.0.0.1:0", monitor_listen = "127.0.0.1:0", signing_key_file = "runner.key"}}
            trust = {{compiler_keys = ["{compiler_key}"], runner_keys = ["{runner_key}"]}}
            store.url = "{self.store_url}"
            masking.secret = "a-masking-secret-to-keep"
            datasources.shop = {{url = "{self.shop_url}", writable = ["clean"]}}
            callers = [{{name = "admin", token_sha256 = "{token_hash}", roles = {ROLES}, row_values = true}}]
        """)

    @staticmethod
    def create_database():
        server, name = os.environ["RULEBOUND_POSTGRES_URL"], f"t{uuid.uuid4().hex}"
        execute_sql(server, f"CREATE DATABASE {name}")
        return f"{server.rpartition('/')[0]}/{name}"

    def spawn_process(self, *command, env=None):
        self.processes.append(Process(command, self.directory / f"{len(self.processes)}.log", env))
        return self.processes[-1]

    def launch_service(self, service, env=None, **overrides):
        """Starts a service that accepts the token `admin`. Each override is a configuration key, as `section__key`."""
        env = (env or {}) | {f"RULEBOUND__{key.upper()}": value for key, value in overrides.items()}
        return self.spawn_process(f"rulebound-{service}", "--config", self.directory / "services.toml", env=env)

    def start_services(self, env=None, **overrides):
        """Starts both services and publishes the example."""
        self.compiler = self.launch_service("compiler", env, **overrides).wait_for_listening()
        self.runner = self.launch_service("runner", env, **overrides).wait_for_listening()
        self.cli_env = {
            "RULEBOUND_COMPILER": self.compiler.url,
            "RULEBOUND_RUNNER": self.runner.url,
            "RULEBOUND_TOKEN": "admin",
        }
        self.publish_flow()

    def publish_flow(self, flow="flow.yaml", deployment="deployment.yaml"):
        self.run_cli("apply", flow, deployment, "--create-tables", "--publish")

    def run_cli(self, *arguments, code=0):
        return run_command("rulebound", *arguments, code=code, env=self.cli_env, cwd=self.directory)

    def execute_sql(self, text):
        return execute_sql(self.shop_url, text)

    @contextlib.contextmanager
    def lock_source(self):
        """Holds a lock on the source table, which blocks runs."""
        with contextlib.closing(psycopg2.connect(self.shop_url)) as connection:
            connection.cursor().execute("LOCK raw.customers")
            yield

    def list_blocked_sessions(self):
        waiting = "datname = current_database() AND wait_event_type = 'Lock' AND application_name = 'rulebound'"
        return self.execute_sql(f"SELECT pid FROM pg_stat_activity WHERE {waiting}")

    def close(self):
        for process in self.processes:
            process.kill()
