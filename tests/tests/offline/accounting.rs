//! Both backends classify failed rows with the same outcomes.

use std::collections::BTreeSet;

use rulebound_core::Dialect;
use rulebound_plan::documents::{Backend, Cause, PlanBody};
use rulebound_tests::{harness::OfflineDeployment, oracle::Generator};

/// Omits the source's `does_not_fit`, which `pushdown` lists only for the columns that can have a misfit.
fn list_outcomes_and_warnings(flow: &str, dialect: Dialect, backend: Backend) -> BTreeSet<String> {
    let plan = OfflineDeployment::new(flow, dialect).with_backend(backend).compile_rules().unwrap().remove(0).plan;
    let (PlanBody::Write(pipeline), Some(logical)) = (&plan.body, &plan.logical) else {
        panic!("the plan does not write")
    };
    let is_source = |step| logical.get_step(step).unwrap().kind == "source";
    let mut entries = BTreeSet::new();
    for accounting in pipeline.stages.iter().filter_map(|stage| stage.accounting.as_ref()) {
        for outcome in &accounting.outcomes {
            if outcome.cause != Cause::DoesNotFit || !is_source(outcome.step) {
                entries.insert(format!("{} {} {:?} {}", outcome.step, outcome.effect, outcome.column, outcome.cause));
            }
        }
        entries.extend(accounting.warnings.iter().filter(|step| !is_source(**step)).map(|step| format!("{step} warn")));
    }
    entries
}

#[test]
fn random_rules_have_the_same_outcomes_and_warning_steps_on_both_backends() {
    let mut entry_count = 0;
    for seed in 0..100 {
        let dialect = Dialect::ALL[seed as usize % Dialect::ALL.len()];
        let flow = Generator::new(seed).generate_flow("result");
        let [arrow, pushdown] =
            [Backend::Arrow, Backend::Pushdown].map(|backend| list_outcomes_and_warnings(&flow, dialect, backend));
        let (only_arrow, only_pushdown) =
            (Vec::from_iter(arrow.difference(&pushdown)), Vec::from_iter(pushdown.difference(&arrow)));
        assert_eq!((only_arrow, only_pushdown), (vec![], vec![]), "seed {seed}: {flow}");
        entry_count += arrow.len();
    }
    assert!(entry_count > 300, "{entry_count}");
}
