"""Runs the commands in the docs verbatim."""

import json
import os
import re
import shutil
import urllib.parse
from pathlib import Path

import jsonschema
import pymysql
import pytest
import yaml

from support import EXAMPLE, ROOT, find_tool, read_code_blocks, run_command


def build_path_with_tools(*programs):
    return os.pathsep.join([os.environ["PATH"], *(str(Path(find_tool(*program)).parent) for program in programs)])


def test_the_tutorial_output_matches_the_page(environment):
    directory = environment.directory / "tutorial"
    shutil.copytree(EXAMPLE, directory / "examples/customers")
    page, separator = (ROOT / "docs/tutorial.md").read_text(), "-- next --"
    steps = re.findall(r"^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", page, re.S | re.M)
    script = f"echo '{separator}'\n".join(commands for commands, _ in steps)
    env = {"SHOP_URL": environment.create_database(), "PATH": build_path_with_tools(["psql", "postgresql"])}
    outputs = run_command("bash", "-euc", script, cwd=directory, env=env).split(separator)
    assert len(outputs) == len(steps) > 7
    for (_, expected), output in zip(steps, outputs, strict=True):
        assert re.search(".*".join(re.escape(part.strip()) for part in expected.split("…")), output, re.S), output


def test_the_grpcurl_examples_need_only_reflection(environment):
    environment.start_services()
    environment.execute_sql("DROP SCHEMA clean CASCADE")
    environment.run_cli("revoke", "customers_prod")
    addresses = {"COMPILER": environment.compiler.address, "RUNNER": environment.runner.address}
    env = environment.cli_env | addresses | {"PATH": build_path_with_tools(["grpcurl"], ["jq"])}
    output = run_command(
        "bash",
        "-euo",
        "pipefail",
        "-c",
        "".join(read_code_blocks("docs/api.md", "sh")),
        cwd=environment.directory,
        env=env,
    )
    assert "rulebound.v1.Runner.Dispatch" in output and '"rowsInserted": "7"' in output


def test_the_api_page_lists_every_call():
    calls = re.findall(r"rpc (\w+)", "".join(path.read_text() for path in ROOT.glob("proto/rulebound/v1/*.proto")))
    assert [call for call in calls if f"`{call}`" not in (ROOT / "docs/api.md").read_text()] == []


@pytest.mark.parametrize("engine", ["postgres", "mysql"])
def test_the_least_privileges_are_enough_for_every_command(environment, engine):
    (grants,) = read_code_blocks("docs/deployment.md", f"sql {engine}")
    server = urllib.parse.urlsplit(environment.shop_url if engine == "postgres" else os.environ["RULEBOUND_MYSQL_URL"])
    if engine == "postgres":
        environment.execute_sql(f"REVOKE ALL ON DATABASE {server.path[1:]} FROM PUBLIC")
        execute, grants = environment.execute_sql, grants.replace("DATABASE shop", f"DATABASE {server.path[1:]}")
    else:
        account = {"user": server.username, "password": server.password}
        execute = pymysql.connect(host=server.hostname, port=server.port, autocommit=True, **account).cursor().execute
        names = (EXAMPLE / "customers.csv").read_text().split(",")[:7]
        texts = ", ".join(f"{name} text" for name in names)
        row = "'1', 'n', 'a@b', '1', 'usa', 'N/A', 'active', '2026-01-01'"
        execute("CREATE DATABASE raw")
        execute(f"CREATE TABLE raw.customers ({texts}, updated_at datetime)")
        execute(f"INSERT INTO raw.customers VALUES ({row})" + f", ({row.replace('N/A', '1')})" * 4)
    environment.cli_env = {"SHOP_URL": server.geturl()}
    environment.run_cli("apply", "flow.yaml", "deployment.yaml", "--create-tables")
    for statement in filter(str.strip, grants.split(";")):
        execute(statement)

    path = server.path if engine == "postgres" else ""
    url = f"{engine}://rulebound:change-me@{server.hostname}:{server.port}{path}"
    environment.cli_env = {
        "SHOP_URL": url,
        "RULEBOUND__RETENTION__QUARANTINE": "0s",
        "RULEBOUND__RETENTION__LEDGER": "0s",
    }
    flow = (environment.directory / "flow.yaml").read_text()
    for option in ["write: upsert", "write: replace", "incremental: {cursor: updated_at}"]:
        (environment.directory / "flow.yaml").write_text(flow.replace("max_rejected", f"{option}\n    max_rejected"))
        environment.run_cli("apply", "flow.yaml", "deployment.yaml", "--publish")
        for command in ["preview", "run", "run", "quarantine", "prune"]:
            environment.run_cli(command, "customers_prod")
    environment.run_cli("test", "flow.yaml")
    environment.run_cli("profile", "shop", "raw.customers")
    assert json.loads(environment.run_cli("runs", "--json"))["runs"][0]["incremental"]


def parse_yaml_1_2(text):
    """Parses like an editor does: YAML 1.2 has no date type."""
    return json.loads(json.dumps(yaml.safe_load(text), default=str))


def test_the_json_schemas_accept_the_examples_and_reject_invalid_flows():
    schemas = {kind: json.loads(run_command("rulebound", "schema", kind)) for kind in ("flow", "deployment")}
    texts = [path.read_text() for path in ROOT.glob("examples/*/*.yaml")] + read_code_blocks("docs/rules.md", "yaml")
    files = [file for file in map(parse_yaml_1_2, texts) if "flow" in file]
    assert len(files) > 10
    for file in files:
        jsonschema.validate(file, schemas["deployment" if "deployment" in file else "flow"])
    flow = (EXAMPLE / "flow.yaml").read_text()
    for valid, invalid in [("trim:", "trimm:"), ("on_failure: reject", "on_failure: drop"), (", to: bigint", "")]:
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(parse_yaml_1_2(flow.replace(valid, invalid)), schemas["flow"])


def test_a_browser_renders_the_report_with_row_values_escaped(environment):
    environment.start_services()
    environment.execute_sql(
        "UPDATE raw.customers SET amount = '</code><img src=x><script>document.title=1</script>' WHERE amount = 'N/A'"
    )
    environment.run_cli("run", "customers_prod")
    environment.run_cli("report", "customers_prod", "--out", "report.html")
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    assert browser, "install Chromium"
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    options = [
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        f"--user-data-dir={environment.directory}/browser",
        *offline,
    ]
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    page = run_command(
        browser, *options, *as_root, "--dump-dom", (environment.directory / "report.html").as_uri(), timeout=120
    )
    assert "<title>customers_prod · Rulebound</title>" in page and "<dt>inserted</dt><dd>7</dd>" in page
    assert "&lt;img src=x&gt;" in page and "<img" not in page and "<script" not in page
