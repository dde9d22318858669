"""Dispatches rules, and watches their runs."""

import time
from collections.abc import Iterator, Mapping
from datetime import timedelta

from rulebound.channel import open_channel
from rulebound.errors import RuleboundError, translate_errors
from rulebound.v1 import runner_pb2 as api
from rulebound.v1.compiler_pb2_grpc import CompilerStub
from rulebound.v1.runner_pb2_grpc import RunnerStub

# After this many consecutive `WatchRun` failures, one second apart, the outcome is reported as unknown.
_MAX_WATCH_FAILURES = 15
# For a call that does not wait for a run.
_CALL_TIMEOUT_SECONDS = 120


def counts(run: api.Run) -> dict[str, int]:
    """A run's counts by name, zeros included."""
    return {field.name: getattr(run.counts, field.name) for field in api.Counts.DESCRIPTOR.fields}


class Client:
    """A connection to one service. `runner` and `compiler` are its generated stubs, for every other call."""

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        ca_file: str | None = None,
        cert_file: str | None = None,
        key_file: str | None = None,
        tls_by_mesh: bool = False,
    ) -> None:
        self._channel = open_channel(url, token, [ca_file, key_file, cert_file], tls_by_mesh)
        self.runner = RunnerStub(self._channel)
        self.compiler = CompilerStub(self._channel)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()

    def graph(self, deployment: str) -> api.GetGraphResponse:
        with translate_errors():
            return self.runner.GetGraph(api.GetGraphRequest(deployment=deployment), timeout=_CALL_TIMEOUT_SECONDS)

    def start(
        self,
        deployment: str,
        rule: str = "",
        *,
        request_id: str,
        parameters: Mapping[str, str] | None = None,
        full: bool = False,
        allow_deletes: bool = False,
        rebuild: bool = False,
        publication: int = 0,
        plan_hash: str = "",
        time_limit: timedelta | None = None,
    ) -> api.Run:
        """Starts a rule, or returns the run that has `request_id`. The run continues if this process exits."""
        request = api.DispatchRequest(
            deployment=deployment,
            rule=rule,
            request_id=request_id,
            parameters=parameters,
            full=full,
            allow_deletes=allow_deletes,
            rebuild=rebuild,
            expected_publication=publication,
            expected_plan_hash=plan_hash,
            time_limit_ms=0 if time_limit is None else max(1, time_limit // timedelta(milliseconds=1)),
            detach=True,
        )
        with translate_errors():
            return self.runner.Dispatch(request, timeout=_CALL_TIMEOUT_SECONDS).run

    def watch(self, run: api.Run) -> Iterator[api.Run]:
        """Yields the run as its phase or row progress changes, reconnecting as needed. The last one has ended."""
        if run.state != api.RUN_STATE_RUNNING:
            yield run
        failure_count = 0
        while run.state == api.RUN_STATE_RUNNING:
            updates = self.runner.WatchRun(api.WatchRunRequest(run_id=run.id))
            try:
                with translate_errors():
                    for update in updates:
                        run, failure_count = update.run, 0
                        yield run
            except RuleboundError as error:
                failure_count += 1
                if failure_count == _MAX_WATCH_FAILURES or not error.retryable:
                    raise RuleboundError("COMMIT_UNKNOWN", f"{error}; the run may continue", True, run) from error
                time.sleep(1)
            finally:
                updates.cancel()

    def wait(self, run: api.Run) -> api.Run:
        """Returns the run once it has succeeded, reconnecting as needed. Raises `RuleboundError` otherwise."""
        for update in self.watch(run):
            run = update
        if run.HasField("error"):
            raise RuleboundError(run.error.reason, run.error.message, run.error.retryable, run)
        return run

    def cancel(self, run: api.Run) -> api.Run:
        """Cancels the run, and returns it once it has ended. A run that is already committing completes."""
        with translate_errors():
            return self.runner.CancelRun(api.CancelRunRequest(run_id=run.id), timeout=_CALL_TIMEOUT_SECONDS).run
