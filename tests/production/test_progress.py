"""A run's progress: in the Python client, and on a pseudo-terminal whose screen is emulated."""

import contextlib
import os
import pty
import re
import select
import signal
import subprocess
import termios
import time

import pyte

from rulebound import Client
from support import wait_until

FLOW = """
flow: pair
datasets:
  source: {columns: {name: text}}
  left: {columns: {name: text}}
  right: {columns: {name: text}}
rules:
  first: {from: source, into: left, write: replace}
  second: {from: source, into: right, write: replace}
"""
DEPLOYMENT = """
deployment: pair
flow: pair
backend: {backend}
datasets:
  source: {{datasource: shop, relation: raw.{source}}}
  left: {{datasource: shop, relation: clean.left_copy}}
  right: {{datasource: shop, relation: clean.right_copy}}
"""
BAR_PATTERN = r"^. (first|second) \d+s "


class Terminal:
    def __init__(self, environment, *arguments):
        self.descriptor, child_descriptor = pty.openpty()
        termios.tcsetwinsize(child_descriptor, (40, 100))
        self.screen, self.output = pyte.Screen(100, 40), b""
        self.stream = pyte.ByteStream(self.screen)
        env = os.environ | environment.cli_env | {"TERM": "xterm"}
        self.child = subprocess.Popen(
            ["rulebound", *arguments], stdout=child_descriptor, stderr=child_descriptor, env=env
        )
        os.close(child_descriptor)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.child.kill()
        self.child.wait()
        os.close(self.descriptor)

    def read_lines(self):
        """Returns the screen's lines, up to the last that is not empty."""
        # Linux reports the end of the output as EIO.
        with contextlib.suppress(OSError):
            while select.select([self.descriptor], [], [], 0)[0] and (data := os.read(self.descriptor, 65536)):
                self.output += data
                self.stream.feed(data)
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip().splitlines()

    def list_bars(self):
        return [line for line in self.read_lines() if re.match(BAR_PATTERN, line)]

    def wait_for_exit(self):
        wait_until("the command exits", lambda: self.read_lines() is not None and self.child.poll() is not None)
        return self.read_lines()


def publish_pair(environment, backend, source="customers"):
    (environment.directory / "pair.yaml").write_text(FLOW)
    (environment.directory / "pair.deployment.yaml").write_text(DEPLOYMENT.format(backend=backend, source=source))
    environment.publish_flow("pair.yaml", "pair.deployment.yaml")


def create_slow_source(environment):
    """Creates a view of 200,000 rows, which takes at least two seconds to read."""
    environment.execute_sql("""
        CREATE TABLE raw.numbers AS SELECT n FROM generate_series(1, 200000) AS n;
        ANALYZE raw.numbers;
        CREATE VIEW raw.slow AS
        SELECT concat(n, CASE WHEN n % 5000 = 0 THEN pg_sleep(0.05)::text END) AS name FROM raw.numbers
    """)


def test_each_long_run_has_a_bar_that_leaves_no_trace(environment):
    environment.start_services()
    publish_pair(environment, "pushdown")
    with contextlib.ExitStack() as stack:
        with environment.lock_source():
            start_time = time.monotonic()
            terminal = stack.enter_context(Terminal(environment, "run", "pair"))
            wait_until("something is printed", terminal.read_lines)
            assert time.monotonic() - start_time >= 0.5
            wait_until("both bars show", lambda: len(terminal.list_bars()) == 2)
            assert all(re.fullmatch(BAR_PATTERN + "(locking|reading)", bar) for bar in terminal.list_bars())
        lines = terminal.wait_for_exit()
    assert terminal.child.returncode == 0
    assert sorted(line for line in lines if not line.startswith("  ")) == [
        "first: succeeded, committed",
        "second: succeeded, committed",
    ]
    assert not re.search("locking|reading|writing|committing", "".join(lines))


def test_cancelling_erases_the_bars(environment):
    environment.start_services()
    publish_pair(environment, "pushdown")
    with environment.lock_source(), Terminal(environment, "run", "pair") as terminal:
        wait_until("both bars show", lambda: len(terminal.list_bars()) == 2)
        terminal.child.send_signal(signal.SIGINT)
        lines = terminal.wait_for_exit()
        assert {"first: cancelling", "second: cancelled, not committed"} <= set(lines)
        assert not terminal.list_bars()


def test_json_output_has_no_bar(environment):
    environment.start_services()
    publish_pair(environment, "pushdown")
    with contextlib.ExitStack() as stack:
        with environment.lock_source():
            terminal = stack.enter_context(Terminal(environment, "run", "pair", "--json"))
            wait_until("the runs wait", environment.list_blocked_sessions)
            time.sleep(1)
        terminal.wait_for_exit()
    assert b'"runs"' in terminal.output and b"\x1b" not in terminal.output


def test_the_bar_of_an_arrow_run_counts_rows(environment):
    environment.start_services()
    create_slow_source(environment)
    publish_pair(environment, "arrow", "slow")
    with Terminal(environment, "run", "pair", "--rule", "first") as terminal:
        terminal.wait_for_exit()
        assert re.search(r"first \d+s .*: [1-9][\d,]+ (of about [\d,]+ rows|rows read)", terminal.output.decode())
        assert not terminal.list_bars()


def test_the_client_yields_throttled_row_progress(environment):
    environment.start_services()
    create_slow_source(environment)
    publish_pair(environment, "arrow", "slow")
    with Client(environment.runner.url, token="admin") as client:
        start_time = time.monotonic()
        updates = list(client.watch(client.start("pair", "first", request_id="")))
        seconds = time.monotonic() - start_time
    row_counts = [run.rows_read for run in updates]
    assert row_counts == sorted(row_counts) and len(set(row_counts)) > 3
    assert (updates[-1].backend, updates[-1].rows_read, updates[-1].rows_written) == ("arrow", 200_000, 200_000)
    assert len(updates) <= 5 * seconds + len({run.phase for run in updates}) + 1
