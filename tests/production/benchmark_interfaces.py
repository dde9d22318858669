"""Times each tool through the Python client and through the command line, on a small and a large table."""

import statistics
import tempfile
import time
from pathlib import Path

from rulebound import Client
from rulebound.v1 import compiler_pb2, runner_pb2
from support import TestEnvironment

DEPLOYMENT = "customers_prod"


def measure_median_seconds(work, *arguments):
    def measure_once():
        start = time.perf_counter()
        work(*arguments)
        return time.perf_counter() - start

    return f"{statistics.median(measure_once() for _ in range(5)):.3f}"


def build_client_calls(environment, client, compiler):
    """Maps each CLI command to a function that makes the equivalent calls."""
    runner = client.runner
    flow = compiler_pb2.SourceFile(text=(environment.directory / "flow.yaml").read_text())
    (plan,) = client.graph(DEPLOYMENT).rules

    def run_preview():
        trial = compiler.CompilePreview(compiler_pb2.CompilePreviewRequest(plan_hash=plan.plan_hash)).trial
        runner.Preview(runner_pb2.PreviewRequest(trial=trial))

    def run_test():
        datasource = runner.GetDatasource(runner_pb2.GetDatasourceRequest()).datasource
        (trial,) = compiler.CompileTests(compiler_pb2.CompileTestsRequest(flow=flow, datasource=datasource)).trials
        runner.RunTests(runner_pb2.RunTestsRequest(trial=trial))

    profile = runner_pb2.ProfileRelationRequest(datasource="shop", relation="raw.customers")
    report = runner_pb2.RenderReportRequest(deployment=DEPLOYMENT)
    explain = compiler_pb2.ExplainPlanRequest(plan_hash=plan.plan_hash)
    return {
        f"run {DEPLOYMENT}": lambda: client.wait(client.start(DEPLOYMENT, request_id="")),
        f"preview {DEPLOYMENT}": run_preview,
        "profile shop raw.customers": lambda: runner.ProfileRelation(profile),
        "test flow.yaml": run_test,
        f"explain {DEPLOYMENT}": lambda: compiler.ExplainPlan(explain),
        f"report {DEPLOYMENT} --out report.html": lambda: runner.RenderReport(report),
    }


def run_benchmark(environment):
    environment.start_services()
    with (
        Client(environment.runner.url, token="admin") as client,
        Client(environment.compiler.url, token="admin") as compiler_client,
    ):
        commands, columns = build_client_calls(environment, client, compiler_client.compiler), []
        for copies in (0, 83_333):
            environment.execute_sql(f"""INSERT INTO raw.customers
                SELECT 12 * n + CAST(customer_id AS integer), name, email, phone, country, amount, status, updated_at
                FROM raw.customers, generate_series(1, {copies}) AS n""")
            environment.run_cli("run", DEPLOYMENT, "--json")
            environment.execute_sql("VACUUM ANALYZE")
            columns.append([measure_median_seconds(calls) for calls in commands.values()])
            columns.append([measure_median_seconds(environment.run_cli, *command.split()) for command in commands])
    print("| | 12 rows: Python | CLI | 1M rows: Python | CLI |\n|---|---|---|---|---|")
    for command, *cells in zip(commands, *columns, strict=True):
        print(f"| `{command.split()[0]}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        environment = TestEnvironment(Path(directory))
        try:
            (environment.directory / "flow.yaml").write_text(
                (environment.directory / "flow.yaml").read_text().replace("33%", "50%")
            )
            run_benchmark(environment)
        finally:
            environment.close()
