//! Sorts the rules of a flow topologically, by the datasets that they read and write.

use rulebound_core::names::{Label, format_names};
use rulebound_plan::documents::RuleVersion;

use crate::{
    diagnostics::{Problem, Problems},
    parse::Spanned,
};

fn get_target(rule: &RuleVersion) -> Option<&Label> {
    rule.contract.output.as_ref().map(|output| &output.dataset.name)
}

/// A rule depends on the writers of its inputs. A rule that writes also depends on the quality rules of its inputs.
fn depends_on(rule: &RuleVersion, other: &RuleVersion) -> bool {
    let dataset = get_target(other).or(get_target(rule).map(|_| &other.contract.source.name));
    rule.contract.list_inputs().any(|input| Some(&input.name) == dataset)
}

/// Returns each rule with its dependencies. Independent rules keep the order of the file.
pub fn sort_by_dependencies(
    rules: Vec<Spanned<RuleVersion>>,
    problems: &mut Problems,
) -> Vec<(RuleVersion, Vec<Label>)> {
    for (index, rule) in rules.iter().enumerate() {
        let other_writer = rules.iter().take(index).find(|earlier| get_target(earlier) == get_target(rule));
        if let (Some(other_writer), Some(dataset)) = (other_writer, get_target(rule)) {
            let message = format!("both `{}` and `{}` write `{dataset}`", other_writer.rule, rule.rule);
            problems.add(Problem::new(message).with_help("give each rule a target of its own").with_span(rule.span));
        }
    }
    let list_dependencies = |rule: &RuleVersion| {
        rules.iter().filter(|other| depends_on(rule, other)).map(|other| other.rule.clone()).collect()
    };
    let mut pending: Vec<(&Spanned<RuleVersion>, Vec<Label>)> =
        rules.iter().map(|rule| (rule, list_dependencies(rule))).collect();
    let (mut sorted, mut sorted_names) = (Vec::new(), std::collections::HashSet::new());
    while let Some(ready_index) =
        pending.iter().position(|(_, dependencies)| dependencies.iter().all(|name| sorted_names.contains(name)))
    {
        let (rule, dependencies) = pending.remove(ready_index);
        sorted_names.insert(rule.rule.clone());
        sorted.push((rule.value.clone(), dependencies));
    }
    if let Some((first, _)) = pending.first() {
        let message =
            format!("a cycle keeps {} from running", format_names(pending.iter().map(|(rule, _)| &rule.rule)));
        problems.add(
            Problem::new(message)
                .with_help("no rule may read what it writes, directly or through others")
                .with_span(first.span),
        );
    }
    sorted
}
