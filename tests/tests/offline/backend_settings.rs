//! The `backend` of a deployment file, and the runner's memory settings.

use rulebound_compiler_core::{SourceFile, check_deployment, check_flow, diagnose};
use rulebound_plan::documents::Backend;
use rulebound_service::config::Config;
use rulebound_tests::harness::{CUSTOMERS_FLOW, assert_contains_all};

const DEPLOYMENT: &str = include_str!("../../../examples/customers/deployment.yaml");

#[test]
fn a_deployment_takes_a_backend_and_auto_is_the_default() {
    let flow = check_flow(CUSTOMERS_FLOW).ok().unwrap();
    for (line, expected) in [
        ("", None),
        ("backend: auto", None),
        ("backend: arrow", Some(Backend::Arrow)),
        ("backend: pushdown", Some(Backend::Pushdown)),
    ] {
        let deployment = check_deployment(&format!("{DEPLOYMENT}{line}"), &flow.release, &flow.versions);
        assert_eq!(deployment.ok().unwrap().backend, expected);
    }
    let [flow, deployment] = [CUSTOMERS_FLOW.into(), format!("{DEPLOYMENT}backend: arow")]
        .map(|text| SourceFile { name: "file.yaml".into(), text });
    assert_contains_all(&diagnose(&flow, Some(&deployment))[0].rendered, &["did you mean `arrow`"]);
}

#[test]
fn the_memory_settings_have_defaults_and_are_validated() {
    let directory = tempfile::tempdir().unwrap();
    let load_config = |text: &str| {
        std::fs::write(directory.path().join("rulebound.toml"), text).unwrap();
        Config::load(Some(&directory.path().join("rulebound.toml")))
    };
    let defaults = load_config("").unwrap().runner;
    assert_eq!((defaults.memory_limit_mb, defaults.spill_directory), (1024, std::env::temp_dir()));
    let runner = load_config("runner = {memory_limit_mb = 16, spill_directory = 'spill'}").unwrap().runner;
    assert_eq!((runner.memory_limit_mb, runner.spill_directory), (16, directory.path().join("spill")));
    for (text, expected) in [
        ("runner.memory_limit_mb = 15", "`runner.memory_limit_mb` is 15, and must be at least 16"),
        ("runner.memory_limit = 64", "did you mean `memory_limit_mb`"),
        ("compiler.memory_limit_mb = 64", "unknown field `memory_limit_mb`"),
    ] {
        assert_contains_all(load_config(text).err().unwrap().message, &[expected]);
    }
}
