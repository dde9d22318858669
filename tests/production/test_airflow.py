"""The example DAG under Airflow's own scheduler and API server."""

import json
import types
import urllib.request

import pytest

from support import ROOT, find_free_port, run_command, wait_until


def test_a_task_is_idempotent_across_retries_reruns_when_cleared_and_cancels_when_killed(environment):
    environment.start_services(datasources__shop__lock_timeout="5m")
    home, port = environment.directory / "airflow", find_free_port()
    (home / "dags").mkdir(parents=True)
    dag = (ROOT / "examples/airflow/customers.py").read_text().replace("minutes=5", "seconds=1")
    # The first attempt of the run `lost` dies after its rule has committed, as when a worker is lost.
    (home / "dags/customers.py").write_text(
        dag
        + """
def exit_on_first_try(context, result):
    if (context["run_id"], context["ti"].try_number) == ("lost", 1):
        __import__("os")._exit(1)

dag.tasks[0]._post_execute_hook = exit_on_first_try
"""
    )
    env = {
        "AIRFLOW_HOME": home,
        "DO_NOT_TRACK": "1",
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "AIRFLOW__CORE__PARALLELISM": "2",
        "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": "true",
        "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"http://127.0.0.1:{port}/execution/",
        "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "false",
        "AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL": "1",
        "AIRFLOW_CONN_RULEBOUND_DEFAULT": json.dumps(
            {"conn_type": "generic", "host": environment.runner.url, "password": "admin"}
        ),
    }
    run_command("airflow", "db", "migrate", env=env)
    run_command("airflow", "dags", "reserialize", env=env)
    server = environment.spawn_process(
        "airflow", "api-server", "--host", "127.0.0.1", "--port", port, "--workers", 1, env=env
    )
    environment.spawn_process("airflow", "scheduler", "--skip-serve-logs", env=env)
    wait_until("the API server listens", lambda: "running on" in server.read_log(), 180)
    token = json.load(urllib.request.urlopen(f"http://127.0.0.1:{port}/auth/token"))["access_token"]

    def call_api(path, method="GET", **body):
        headers = {"authorization": f"Bearer {token}", "content-type": "application/json"}
        url, data = f"http://127.0.0.1:{port}/api/v2/dags/customers/{path}", json.dumps(body).encode() if body else None
        response = urllib.request.urlopen(urllib.request.Request(url, data, headers, method=method))
        return None if method == "DELETE" else json.load(response)

    def get_task_path(dag_run):
        return f"dagRuns/{dag_run}/taskInstances/clean_customers"

    def wait_for_task(dag_run):
        wait_until("the task ends", lambda: call_api(get_task_path(dag_run))["state"] in ("success", "failed"), 180)
        return call_api(get_task_path(dag_run))["state"], call_api(get_task_path(dag_run))["try_number"]

    def list_runs():
        return json.loads(environment.run_cli("runs", "--json"))["runs"]

    call_api("dagRuns", "POST", dag_run_id="lost", logical_date=None)
    assert wait_for_task("lost") == ("success", 2)
    assert call_api(get_task_path("lost") + "/xcomEntries/return_value")["value"]["rows_inserted"] == 7
    assert len(list_runs()) == 1

    call_api("dagRuns/lost/clear", "POST", dry_run=False)
    assert wait_for_task("lost") == ("success", 3)
    assert call_api(get_task_path("lost") + "/xcomEntries/return_value")["value"]["rows_unchanged"] == 7
    assert len({run["request_id"] for run in list_runs()}) == 2

    with environment.lock_source():
        call_api("dagRuns", "POST", dag_run_id="interrupted", logical_date=None)
        ((session,),) = wait_until("the run waits", environment.list_blocked_sessions, 120)
        environment.execute_sql(f"SELECT pg_terminate_backend({session})")
        wait_until("the retry waits", lambda: len(list_runs()) == 4 and environment.list_blocked_sessions(), 120)
        call_api(get_task_path("interrupted"), "PATCH", new_state="failed")
        wait_until(
            "the run is cancelled",
            lambda: list_runs()[0]["state"] == "cancelled" and not environment.list_blocked_sessions(),
            120,
        )
    killed, interrupted = list_runs()[:2]
    assert (interrupted["error"]["reason"], interrupted["request_id"]) == (
        "DATASOURCE_UNAVAILABLE",
        killed["request_id"],
    )

    # A DAG run that is created again under its old id does not get the old result.
    call_api("dagRuns/lost", "DELETE")
    call_api("dagRuns", "POST", dag_run_id="lost", logical_date=None)
    assert wait_for_task("lost")[0] == "success"
    assert len(list_runs()) == 5

    environment.execute_sql("INSERT INTO raw.customers (customer_id, status) VALUES ('x', 'active')")
    call_api("dagRuns", "POST", dag_run_id="bad_data", logical_date=None)
    assert wait_for_task("bad_data") == ("failed", 1)


def test_a_task_rejects_none_parameters_pins_its_plan_and_cancels_after_an_early_kill(environment, monkeypatch):
    environment.start_services()
    connection = {"conn_type": "generic", "host": environment.runner.url, "password": "admin"}
    monkeypatch.setenv("AIRFLOW_CONN_RULEBOUND_DEFAULT", json.dumps(connection))
    monkeypatch.setenv("AIRFLOW_HOME", str(environment.directory / "airflow"))
    # Importing Airflow reads AIRFLOW_HOME.
    from airflow.exceptions import AirflowFailException

    from rulebound import RuleboundError
    from rulebound.airflow import RunRule

    context = {"ti": types.SimpleNamespace(dag_id="d", run_id="r", task_id="t", map_index=-1, max_tries=0)}
    context["dag_run"] = types.SimpleNamespace(start_date="2026-05-01")
    for options, message in [({"parameters": {"day": None}}, "`day` is None"), ({"plan_hash": "0" * 64}, "plan is")]:
        with pytest.raises(AirflowFailException, match=message):
            RunRule(task_id="t", deployment="customers_prod", **options).execute(context)

    task = RunRule(task_id="t", deployment="customers_prod")
    task.on_kill()
    with environment.lock_source(), pytest.raises((AirflowFailException, RuleboundError)):
        task.execute(context)
    runs = json.loads(environment.run_cli("runs", "--json"))["runs"]
    outcomes = [(run["state"], run["error"]["reason"]) for run in runs]
    assert outcomes == [("cancelled", "CANCELLED"), ("failed", "PIN_MISMATCH")]
