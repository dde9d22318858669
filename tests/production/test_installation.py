"""Installing outside the checkout, with no protoc. Builds are unoptimised, and reuse dependencies, to save time."""

import os
import tarfile
from pathlib import Path

import pytest

from support import ROOT, read_code_blocks, run_command

CRATES = ["rulebound", "rulebound-compiler", "rulebound-runner"]
TARGET_DIRECTORY = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()


def cargo_install(environment, *arguments):
    options = [
        "--debug",
        "--root",
        environment.directory / "installed",
        "--target-dir",
        TARGET_DIRECTORY / "installing",
    ]
    env = {"PROTOC": "/nonexistent", "CARGO_PROFILE_DEV_DEBUG": "false", "CARGO_BUILD_BUILD_DIR": TARGET_DIRECTORY}
    run_command("cargo", "install", *options, *arguments, cwd=environment.directory, env=env)


def assert_binaries_run_the_example(environment, monkeypatch):
    bin_directory = environment.directory / "installed/bin"
    assert sorted(path.name for path in bin_directory.iterdir()) == CRATES
    # The container image provides only these shared libraries.
    linked = {
        line.split()[0].split(".")[0]
        for name in CRATES
        for line in run_command("ldd", bin_directory / name).splitlines()
    }
    assert {name for name in linked if name.startswith("lib")} <= {"libc", "libm", "libgcc_s"}
    monkeypatch.setenv("PATH", str(bin_directory))
    environment.start_services()
    assert "7 inserted" in environment.run_cli("run", "customers_prod")


def test_the_binaries_install_from_a_git_url(environment, monkeypatch):
    cargo_install(environment, "--locked", "--git", ROOT.as_uri(), *CRATES)
    assert_binaries_run_the_example(environment, monkeypatch)


def test_the_binaries_install_from_their_packages(environment, monkeypatch):
    packaging = ["--workspace", "--exclude", "rulebound-tests", "--no-verify", "--allow-dirty", "--locked"]
    run_command("cargo", "package", *packaging, "--target-dir", environment.directory, cwd=ROOT)
    for package in environment.directory.glob("package/*.crate"):
        with tarfile.open(package) as archive:
            archive.extractall(environment.directory / "crates", filter="data")
    directories = {path.name.rpartition("-")[0]: path for path in (environment.directory / "crates").iterdir()}
    # The crates are not published, so these patches replace the registry.
    patches = [f'--config=patch.crates-io.{name}.path="{directory}"' for name, directory in directories.items()]
    # Packages do not carry the workspace's `[patch]` table, so they need crates that the workspace never downloads.
    run_command("cargo", "fetch", "--target", "host-tuple", *patches, cwd=directories["rulebound"])
    for name in CRATES:
        cargo_install(environment, "--offline", "--path", directories[name], *patches)
    assert_binaries_run_the_example(environment, monkeypatch)


def test_the_wheel_installs_in_a_new_venv_and_runs_the_example(environment):
    environment.start_services()
    run_command("python", "-m", "venv", environment.directory / "venv")
    run_command(environment.directory / "venv/bin/pip", "install", "--quiet", *TARGET_DIRECTORY.glob("wheel/*.whl"))
    (example,) = [block for block in read_code_blocks("docs/orchestrators.md", "python") if "client.wait" in block]
    assert (
        run_command(
            environment.directory / "venv/bin/python", "-c", example, env=environment.cli_env, cwd=environment.directory
        )
        == "7\n"
    )


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_completions_name_the_commands(shell):
    assert "preview" in run_command("rulebound", "completions", shell)


def test_bash_completes_a_command():
    script = '. <(rulebound completions bash); COMP_WORDS=(rulebound pre); COMP_CWORD=1; _rulebound rulebound pre rulebound; echo "$COMPREPLY"'  # noqa: E501
    assert run_command("bash", "-c", script) == "preview\n"
