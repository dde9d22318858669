"""An operator for Airflow 3."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from airflow.exceptions import AirflowFailException
from airflow.sdk import BaseOperator, Connection, Context

from rulebound import Client, RuleboundError, counts
from rulebound.v1.runner_pb2 import Run


class RunRule(BaseOperator):
    """Runs one rule, at most once for each time that the task is scheduled or cleared, and returns its counts.

    The connection's host is the runner's URL and its password the token. Its extra has other arguments of `Client`.
    """

    template_fields: Sequence[str] = ("deployment", "rule", "parameters", "publication", "plan_hash")

    def __init__(
        self,
        *,
        deployment: str,
        rule: str = "",
        parameters: Mapping[str, str] | None = None,
        full: bool = False,
        publication: int | str = 0,
        plan_hash: str = "",
        conn_id: str = "rulebound_default",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.deployment = deployment
        self.rule = rule
        self.parameters = parameters
        self.full = full
        self.publication = publication
        self.plan_hash = plan_hash
        self.conn_id = conn_id
        self._active_run: tuple[Client, Run] | None = None
        self._is_killed = False

    def execute(self, context: Context) -> dict[str, int]:
        task = context["ti"]
        for name, value in (self.parameters or {}).items():
            if value is None:
                raise AirflowFailException(f"the parameter `{name}` is None")
        # A retry does not change `max_tries`, and clearing increases it. A DAG run that is deleted and created
        # again has the same run id, and another start date.
        started_at = str(context["dag_run"].start_date)
        request_id = json.dumps([task.dag_id, task.run_id, started_at, task.task_id, task.map_index, task.max_tries])
        connection = Connection.get(self.conn_id)
        url = f"{connection.host}:{connection.port}" if connection.port else str(connection.host)
        with Client(url, token=connection.password, **connection.extra_dejson) as client:
            try:
                run = client.start(
                    self.deployment,
                    self.rule,
                    request_id=request_id,
                    parameters={name: str(value) for name, value in (self.parameters or {}).items()},
                    full=self.full,
                    publication=int(self.publication),
                    plan_hash=self.plan_hash,
                )
                self.log.info("run %s", run.id)
                self._active_run = (client, run)
                if self._is_killed:
                    self._cancel_active_run()
                run = client.wait(run)
                self._active_run = None
                return counts(run)
            except RuleboundError as error:
                self._active_run = None
                if error.retryable:
                    raise
                raise AirflowFailException(str(error)) from error
            finally:
                # After a timeout, Airflow calls `on_kill` only once the channel is closed.
                self._cancel_active_run()

    def on_kill(self) -> None:
        self._is_killed = True
        self._cancel_active_run()

    def _cancel_active_run(self) -> None:
        active_run, self._active_run = self._active_run, None
        if active_run:
            client, run = active_run
            client.cancel(run)
