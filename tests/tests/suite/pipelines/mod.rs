//! Flows of many rules, loads between datasources, and incremental runs.

mod flows;
mod groups;
mod incremental;
mod incremental_property;

use rulebound_core::Dialect;
use rulebound_tests::harness::{TestEnvironment, with_environment};

/// Calls `test` with a source and a target environment. The target reads its `raw` tables from the source.
pub async fn with_remote_source(
    source_dialect: Dialect,
    target_dialect: Dialect,
    test: impl AsyncFnOnce(&mut TestEnvironment, &mut TestEnvironment),
) {
    let with_source = async |source: &mut TestEnvironment| {
        let with_target = async |target: &mut TestEnvironment| {
            target.use_remote_source(source).await;
            test(source, target).await;
        };
        with_environment(target_dialect, with_target).await;
    };
    with_environment(source_dialect, with_source).await;
}
