"""Tests of deploy/. There is no kubelet or container engine, so each container's command runs as a process."""

import base64
import json
import shutil
import subprocess
import tempfile
import tomllib
from pathlib import Path

import grpc
import pytest
import trustme
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from support import ROLES, ROOT, compute_sha256, execute_sql, find_free_port, find_tool, run_command, wait_until

CHART = ROOT / "deploy/helm/rulebound"


class Cluster:
    """A kube-apiserver, and a namespace that enforces Pod Security `restricted`."""

    def __init__(self, environment):
        directory, (client, peer, port) = environment.directory, [find_free_port() for _ in range(3)]
        etcd, peers = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}"
        urls = [f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}", f"--listen-peer-urls={peers}"]
        environment.spawn_process(find_tool("etcd"), f"--data-dir={directory}/etcd", *urls)
        authority = trustme.CA()
        authority.cert_pem.write_to_path(directory / "cluster.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(directory / "apiserver.pem")
        (directory / "tokens.csv").write_text("admin,admin,admin,system:masters\n")
        keys = ["tls-cert-file", "tls-private-key-file", "service-account-key-file", "service-account-signing-key-file"]
        environment.spawn_process(
            find_tool("kube-apiserver", "kubernetes-server"),
            *(f"--{key}={directory}/apiserver.pem" for key in keys),
            f"--etcd-servers={etcd}",
            f"--secure-port={port}",
            f"--token-auth-file={directory}/tokens.csv",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-account-issuer=test",
            "--service-cluster-ip-range=10.0.0.0/24",
        )
        server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(directory / "cluster.pem")}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": "admin"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin", "namespace": "data"}}],
            "current-context": "test",
        }
        (directory / "kubeconfig").write_text(json.dumps(config))
        self.programs = {
            "kubectl": find_tool("kubectl", "kubernetes-client"),
            "helm": find_tool("helm", "kubernetes-helm"),
        }
        self.environment, self.env = environment, {"KUBECONFIG": directory / "kubeconfig", "HOME": directory}
        ready = [self.programs["kubectl"], "get", "--raw=/readyz"]
        wait_until(
            "the server is ready", lambda: subprocess.run(ready, env=self.env, capture_output=True).stdout == b"ok"
        )
        self.run_client("kubectl", "create", "namespace", "data")
        self.run_client("kubectl", "label", "namespace", "data", "pod-security.kubernetes.io/enforce=restricted")
        self.run_client("kubectl", "create", "serviceaccount", "default")

    def run_client(self, program, *arguments, **options):
        return run_command(self.programs[program], *arguments, env=self.env, **options)

    def get_resource(self, *resource):
        return json.loads(self.run_client("kubectl", "get", *resource, "-o", "json"))

    def create_resource(self, manifest, code=0):
        return self.run_client(
            "kubectl", "create", "-f", "-", input=json.dumps({"apiVersion": "v1"} | manifest), code=code
        )

    def create_pod(self, name, spec, code=0):
        return self.create_resource({"kind": "Pod", "metadata": {"name": name}, "spec": spec}, code)

    def mount_volumes(self, name, spec):
        """Admits a pod, and writes its volumes under a directory named after it."""
        self.create_pod(name, spec)
        root, volumes = self.environment.directory / name, {volume["name"]: volume for volume in spec["volumes"]}
        for mount in spec["containers"][0]["volumeMounts"]:
            directory, volume = root / mount["mountPath"].lstrip("/"), volumes[mount["name"]]
            directory.mkdir(parents=True)
            if "configMap" in volume:
                files = self.get_resource("configmap", volume["configMap"]["name"])["data"]
            elif "emptyDir" in volume:
                files = {}
            else:
                data, items = (
                    self.get_resource("secret", volume["secret"]["secretName"])["data"],
                    volume["secret"].get("items"),
                )
                keys = [item["key"] for item in items] if items else data
                files = {key: base64.b64decode(data[key]).decode() for key in keys}
            for file, text in files.items():
                (directory / file).write_text(text)
        return root


def build_loopback_env(service):
    return {f"RULEBOUND__{service.upper()}__{key}": "127.0.0.1:0" for key in ("LISTEN", "MONITOR_LISTEN")}


def list_secret_names(spec):
    return {volume["secret"]["secretName"] for volume in spec["volumes"] if "secret" in volume}


@pytest.fixture
def cluster(environment):
    return Cluster(environment)


@pytest.fixture
def tls_database():
    """Yields the URL of a PostgreSQL server that is verified as the remote host `db.test`, and its CA in PEM."""
    servers, authority = ROOT / "scripts/servers", trustme.CA()
    with tempfile.TemporaryDirectory() as directory:
        try:
            url, issued = run_command(servers, "start", "postgres", directory).strip(), authority.issue_cert("db.test")
            execute_sql(url, "ALTER SYSTEM SET ssl = on")
            run_command(servers, "stop", directory)
            for name, pem in {"server.crt": issued.cert_chain_pems[0], "server.key": issued.private_key_pem}.items():
                pem.write_to_path(Path(directory, "data", name))
                Path(directory, "data", name).chmod(0o600)
            run_command(servers, "start", "postgres", directory)
            yield url.replace("127.0.0.1", "db.test") + "?hostaddr=127.0.0.1", authority.cert_pem.bytes().decode()
        finally:
            run_command(servers, "stop", directory)


def test_the_chart_passes_admission_and_its_manifests_run_the_example(environment, cluster, tls_database):
    database_url, database_ca = tls_database
    run_command(
        find_tool("psql", "postgresql"),
        database_url,
        "-v",
        "ON_ERROR_STOP=1",
        "-f",
        "source.sql",
        cwd=environment.directory,
    )
    privileged = {"containers": [{"name": "c", "image": "i"}]}
    assert 'violates PodSecurity "restricted' in cluster.create_pod("unrestricted", privileged, code=1)
    cluster.run_client("helm", "lint", "--strict", CHART)
    cluster.run_client("helm", "install", "rulebound", CHART)
    for service in ("compiler", "runner"):
        deployment = cluster.get_resource("deployment", f"rulebound-{service}")["spec"]
        cluster.create_pod(f"default-{service}", deployment["template"]["spec"])
        assert deployment["replicas"] == 2
        assert cluster.get_resource("pdb", f"rulebound-{service}")["spec"]["selector"] == deployment["selector"]
        ingress = cluster.get_resource("networkpolicy", f"rulebound-{service}")["spec"]["ingress"]
        assert [rule["ports"][0]["port"] for rule in ingress] == ["grpc"]

    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    pems = {"ca.crt": authority.cert_pem, "tls.crt": issued.cert_chain_pems[0], "tls.key": issued.private_key_pem}
    for name, data in {
        "rulebound-compiler": {"signing.key": (environment.directory / "compiler.key").read_text()},
        "rulebound-runner": {"signing.key": (environment.directory / "runner.key").read_text()},
        "rulebound-store": {"url": database_url},
        "database-ca": {"ca.crt": database_ca, "ca.key": "not mounted"},
        "rulebound-tls": {file: pem.bytes().decode() for file, pem in pems.items()},
        "rulebound-operator": {"token": "second"},
        "shop": {"url": database_url},
        "masking": {"secret": "a-masking-secret-to-keep"},
        "lineage": {"api-key": "key"},
    }.items():
        cluster.create_resource({"kind": "Secret", "metadata": {"name": name}, "stringData": data})
    collector = find_free_port()
    values = {
        "trust": {
            "compilerKeys": [environment.public_keys["compiler"]],
            "runnerKeys": [environment.public_keys["runner"]],
        },
        "callers": [
            {"name": name, "token_sha256": compute_sha256(name), "roles": ROLES} for name in ("first", "second")
        ],
        "store": {"caSecretName": "database-ca"},
        "tls": {"clientCertificates": True},
        "telemetry": {"otlpEndpoint": f"http://127.0.0.1:{collector}"},
        "runner": {
            "datasources": {
                "shop": {"secretName": "shop", "caSecretName": "database-ca", "writable": ["clean"], "max_runs": 8}
            },
            "maskingSecret": "masking",
            "retention": {"runs": "90d"},
            "lineage": {"url": f"http://127.0.0.1:{collector}/lineage", "secretName": "lineage"},
            "autoscaling": {"enabled": True},
            "drainSeconds": 900,
        },
    }
    before = deployment["template"]["metadata"]["annotations"]
    cluster.run_client("helm", "upgrade", "rulebound", CHART, "-f", "-", input=json.dumps(values))
    assert cluster.get_resource("hpa", "rulebound-runner")["spec"]["minReplicas"] == 2
    assert (
        cluster.get_resource("networkpolicy", "rulebound-runner")["spec"]["egress"][-1]["ports"][0]["port"] == collector
    )

    environment.cli_env, specs = {"RULEBOUND_TOKEN": "first", "RULEBOUND_CA_FILE": environment.directory / "ca.crt"}, {}
    authority.cert_pem.write_to_path(environment.directory / "ca.crt")
    for service in ("compiler", "runner"):
        template = cluster.get_resource("deployment", f"rulebound-{service}")["spec"]["template"]
        specs[service] = spec = template["spec"]
        (container,), root = spec["containers"], cluster.mount_volumes(service, spec)
        config = (root / "etc/rulebound/config/rulebound.toml").read_text()
        assert f'monitor_listen = "0.0.0.0:{container["readinessProbe"]["grpc"]["port"]}"' in config
        assert f'\nlisten = "0.0.0.0:{container["ports"][0]["containerPort"]}"' in config
        command = [argument.replace("/etc", f"{root}/etc") for argument in container["command"]]
        env = {variable["name"]: variable["value"] for variable in container["env"]} | build_loopback_env(service)
        if service == "runner":
            spill_directory = tomllib.loads(config)["runner"]["spill_directory"]
            assert {"name": "spill", "mountPath": spill_directory} in container["volumeMounts"]
            env["RULEBOUND__RUNNER__SPILL_DIRECTORY"] = f"{root}{spill_directory}"
        process = environment.spawn_process(*command, env=env).wait_for_listening()
        # Like a kubelet probe, this uses neither TLS nor a token.
        with grpc.insecure_channel(process.monitor_address) as channel:
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health_pb2.HealthCheckResponse.SERVING
        environment.cli_env[f"RULEBOUND_{service.upper()}"] = f"https://{process.address}"
    assert template["metadata"]["annotations"] != before
    assert specs["runner"]["terminationGracePeriodSeconds"] > 900
    assert list_secret_names(specs["compiler"]) - list_secret_names(specs["runner"]) == {"rulebound-compiler"}
    shared_secrets = list_secret_names(specs["compiler"]) & list_secret_names(specs["runner"])
    assert shared_secrets == {"rulebound-store", "rulebound-tls", "database-ca"}
    assert not list(environment.directory.rglob("ca.key"))

    environment.run_cli("apply", "flow.yaml", "deployment.yaml", "--create-tables")
    assert "SECOND_PERSON_REQUIRED" in environment.run_cli("publish", "customers_prod", code=3)
    environment.run_cli("publish", "customers_prod", "--token", "second")

    cluster.run_client("kubectl", "apply", "-f", ROOT / "deploy/cronjob.yaml")
    job = cluster.get_resource("cronjob", "customers-prod")["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    root, (container,) = cluster.mount_volumes("job", job), job["containers"]
    env = {variable["name"]: variable.get("value") for variable in container["env"]}
    assert env["RULEBOUND_RUNNER"].endswith(
        f":{cluster.get_resource('service', 'rulebound-runner')['spec']['ports'][0]['port']}"
    )
    env |= {
        "RULEBOUND_RUNNER": environment.cli_env["RULEBOUND_RUNNER"],
        "RULEBOUND_TOKEN": "second",
        "RULEBOUND_CA_FILE": f"{root}{env['RULEBOUND_CA_FILE']}",
    }
    command = [argument.replace("$(JOB)", "customers-prod-1") for argument in container["command"]]
    first, retry = (json.loads(run_command(*command, env=env))["runs"][0] for _ in range(2))
    assert (first["counts"]["rows_inserted"], first["id"]) == (7, retry["id"])


def test_the_chart_renders_for_a_mesh_and_the_prometheus_operator():
    options = ["tls.providedByMesh=true", "telemetry.prometheusOperator=true", "networkPolicy.enabled=false"]
    rendered = run_command(find_tool("helm", "kubernetes-helm"), "template", CHART, "--set", ",".join(options))
    kinds = {manifest["kind"]: manifest for manifest in yaml.safe_load_all(rendered)}
    assert kinds["PrometheusRule"]["spec"] == yaml.safe_load((CHART / "alerts.yaml").read_text())
    assert "rulebound-tls" not in rendered and "NetworkPolicy" not in kinds


@pytest.mark.parametrize(
    ("runner_values", "memory_limit_mb", "memory", "volume_source"),
    [
        ({}, 1024, "1536Mi", {"emptyDir": {}}),
        ({"memoryLimitMb": 64}, 64, "320Mi", {"emptyDir": {}}),
        (
            {"memoryLimitMb": 2048, "resources": {"limits": {"memory": "4Gi"}}, "spillVolume": {"ephemeral": {"a": 1}}},
            2048,
            "4Gi",
            {"ephemeral": {"a": 1}},
        ),
    ],
)
def test_the_chart_matches_the_memory_to_the_limit(runner_values, memory_limit_mb, memory, volume_source):
    helm, values = find_tool("helm", "kubernetes-helm"), json.dumps({"runner": runner_values})
    rendered = run_command(helm, "template", "r", CHART, "-f", "-", input=values)
    manifests = {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(rendered)}
    config = tomllib.loads(manifests["ConfigMap", "r-runner"]["data"]["rulebound.toml"])
    spec = manifests["Deployment", "r-runner"]["spec"]["template"]["spec"]
    resources = spec["containers"][0]["resources"]
    assert config["runner"]["memory_limit_mb"] == memory_limit_mb
    assert resources == {"requests": {"cpu": "500m", "memory": memory}, "limits": {"memory": memory}}
    assert {"name": "spill"} | volume_source in spec["volumes"]
    assert "spill" not in json.dumps(manifests["Deployment", "r-compiler"])


def test_the_compose_stack_is_valid_and_its_configuration_runs_the_example(environment):
    stack = shutil.copytree(
        ROOT / "deploy/compose", environment.directory / "compose", ignore=shutil.ignore_patterns("local")
    )
    run_command(stack / "setup")
    services = json.loads(run_command(find_tool("docker-compose"), "config", "--format", "json", cwd=stack))["services"]
    password = services["postgres"]["environment"]["POSTGRES_PASSWORD"]
    environment.cli_env = {
        "RULEBOUND_TOKEN": run_command("sh", "-c", ". local/env; echo $RULEBOUND_TOKEN", cwd=stack).strip()
    }
    for file in stack.glob("local/*/*-url"):
        database = file.name.removesuffix("-url")
        assert file.read_text() == f"postgres://postgres:{password}@postgres/{database}?sslmode=disable\n"
        file.write_text(getattr(environment, f"{database}_url"))
    config_file, (_, spill) = stack / "local/runner/rulebound.toml", services["runner"]["volumes"]
    runner_config = tomllib.loads(config_file.read_text())["runner"]
    assert runner_config["spill_directory"] == spill["target"] and not spill.get("read_only")
    assert Path(spill["source"]).is_dir()
    assert int(services["runner"]["mem_limit"]) == 1.5 * runner_config["memory_limit_mb"] * 2**20
    config_file.write_text(config_file.read_text().replace(spill["target"], spill["source"]))
    for name in ("compiler", "runner"):
        volume = services[name]["volumes"][0]
        command = [argument.replace(volume["target"], volume["source"]) for argument in services[name]["command"]]
        environment.cli_env[f"RULEBOUND_{name.upper()}"] = (
            environment.spawn_process(*command, env=build_loopback_env(name)).wait_for_listening().url
        )
    environment.publish_flow()
    assert "7 inserted" in environment.run_cli("run", "customers_prod")


def test_the_workflow_is_valid():
    assert run_command(find_tool("actionlint"), ROOT / ".github/workflows/ci.yml") == ""
