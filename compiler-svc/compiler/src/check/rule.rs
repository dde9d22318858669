//! Checks one rule, and builds its contract.

use std::collections::HashSet;

use rulebound_core::{
    limits::MAX_LOOKUPS,
    names::{Label, format_names},
    value::canonicalize,
};
use rulebound_plan::{
    documents::{Contract, Dataset, Field, Output, Parameter, Partition, Strategy, Threshold},
    logical::{OnFailure, Origins},
};

use super::{
    incremental, lineage,
    scope::ColumnScope,
    typed::{CheckedRule, RuleBody},
};
use crate::{
    diagnostics::{Problem, Problems, Span, bail_problem},
    parse::{Literal, Spanned, syntax, syntax::Flow},
};

/// The implicit steps, which validate the source and the target.
pub const SOURCE_STEP: &str = "source";
pub const TARGET_STEP: &str = "target";

pub struct Checker<'a> {
    pub problems: &'a mut Problems,
    flow: &'a Flow,
    parameters: &'a [Parameter],
    pub target: Option<&'a syntax::Dataset>,
    lookups: Vec<Label>,
    step_names: HashSet<String>,
    pub step_count: usize,
    pub masked: Origins,
    pub quarantines: bool,
}

/// The result is valid only if no problem was added.
pub fn check_rule(
    flow: &Flow,
    name: &Spanned<Label>,
    rule: &syntax::Rule,
    problems: &mut Problems,
) -> Option<CheckedRule> {
    let parameters: Vec<Parameter> =
        rule.parameters.0.iter().map(|(name, declared)| check_parameter(name, &declared.0, problems)).collect();
    let on_misfit = rule.on_misfit.unwrap_or(OnFailure::Fail);
    let mut checker = Checker {
        problems,
        flow,
        parameters: &parameters,
        target: None,
        lookups: Vec::new(),
        step_names: HashSet::from([SOURCE_STEP.into(), TARGET_STEP.into()]),
        step_count: 0,
        masked: Origins::new(),
        quarantines: on_misfit == OnFailure::Quarantine,
    };
    checker.problems.record_result(check_rule_shape(rule).map_err(|problem| problem.with_span(name.span)));
    let mut scope = checker.build_scope(&rule.from);
    let (work, output) = match &rule.into {
        Some(into) => {
            checker.target = checker.resolve_dataset(into);
            let steps = checker.check_steps(&rule.steps, &mut scope, "");
            checker.check_target_columns(into, &scope);
            let output = checker.check_output(rule, into);
            (RuleBody::Write(steps), Some(checker.problems.record_result(output)?))
        }
        None => (RuleBody::Check(checker.check_quality_checks(&rule.checks, &scope)), None),
    };
    let mut contract = Contract {
        source: build_dataset(flow, &rule.from)?,
        lookups: checker.lookups.iter().map(|name| build_dataset(flow, name)).collect::<Option<_>>()?,
        parameters: parameters.clone(),
        output,
        masked: checker.masked,
    };
    let mut groups = None;
    if let (RuleBody::Write(steps), Some(output)) = (&work, &mut contract.output) {
        let mut lineages = lineage::trace_lineage(&contract.source, &contract.lookups, steps);
        output.lineage =
            output.dataset.columns.iter().map(|field| lineages.remove(&field.name).unwrap_or_default()).collect();
        // A step that has a problem is missing here.
        if let Some(option) = rule.incremental.as_ref().filter(|_| steps.len() == rule.steps.len()) {
            let checked = incremental::check_incremental(&option.0, &contract.source, steps, output);
            (output.incremental, groups) =
                problems.record_result(checked.map_err(|problem| problem.with_span(option.span))).unzip();
        }
    }
    Some(CheckedRule { contract, on_misfit, body: work, group_key: groups })
}

fn check_rule_shape(rule: &syntax::Rule) -> Result<(), Problem> {
    let has_write_options =
        rule.write.is_some() || rule.partition.is_some() || rule.allow_empty || rule.incremental.is_some();
    let has_step_options =
        rule.max_rejected.is_some() || rule.max_deleted.is_some() || rule.on_misfit.is_some() || !rule.steps.is_empty();
    match (&rule.into, rule.checks.is_empty()) {
        (Some(_), false) => {
            bail_problem!("a rule has `into` or `checks`, not both", "put the checks in a rule of their own")
        }
        (None, true) => bail_problem!("the rule neither writes nor checks", "add `into` or `checks`"),
        (None, false) if has_write_options || has_step_options => bail_problem!(
            "a rule with `checks` only reads",
            "keep `from`, `parameters` and `checks`, and narrow a check with `when`"
        ),
        _ => Ok(()),
    }
}

fn check_parameter(name: &Spanned<Label>, declared: &syntax::Parameter, problems: &mut Problems) -> Parameter {
    let ty = declared.ty;
    if !ty.is_ordered() || name.contains(['-', '.']) {
        let help = "name it with letters, digits and `_`, and give it a type other than json or binary";
        problems.add(Problem::new("an expression could not use this parameter").with_help(help).with_span(name.span));
    }
    let parse_default = |text: &Spanned<Literal>| {
        canonicalize(text.require_non_null()?, ty).map_err(|reason| Problem::from(reason).with_span(text.span))
    };
    let default = declared.default.as_ref().and_then(|text| problems.record_result(parse_default(text)));
    Parameter { name: name.value.clone(), ty, default }
}

fn build_dataset(flow: &Flow, name: &Label) -> Option<Dataset> {
    let dataset = flow.datasets.get(name)?.0.as_ref()?;
    let columns = dataset.columns.0.iter().map(|(name, declared)| {
        declared.0.map(|declared| Field { name: name.value.clone(), ty: declared.ty, not_null: declared.not_null })
    });
    let key = dataset.key.iter().map(|name| name.value.clone()).collect();
    Some(Dataset { name: name.clone(), columns: columns.collect::<Option<_>>()?, key })
}

impl<'a> Checker<'a> {
    fn resolve_dataset(&mut self, name: &Spanned<Label>) -> Option<&'a syntax::Dataset> {
        let build_unknown_error = || {
            Problem::unknown_name("dataset", name, self.flow.datasets.0.iter().map(|(candidate, _)| &*candidate.value))
                .with_span(name.span)
        };
        self.problems.record_result(self.flow.datasets.get(name).ok_or_else(build_unknown_error))?.0.as_ref()
    }

    fn build_scope(&mut self, name: &Spanned<Label>) -> ColumnScope<'a> {
        ColumnScope::from_dataset(name, self.resolve_dataset(name), self.parameters)
    }

    pub fn add_lookup(&mut self, name: &Spanned<Label>) -> (usize, ColumnScope<'a>) {
        if self.lookups.len() == MAX_LOOKUPS {
            self.problems
                .add(Problem::new(format!("the rule is past the limit of {MAX_LOOKUPS} lookups")).with_span(name.span));
        }
        self.lookups.push(name.value.clone());
        (self.lookups.len() - 1, self.build_scope(name))
    }

    /// Counts and the quarantine identify steps and checks by name, so names must be unique.
    pub fn register_step_name(&mut self, option: Option<&Spanned<Label>>, default: String, span: Span) -> String {
        let step_name = option.map_or(default, |name| name.to_string());
        if !self.step_names.insert(step_name.clone()) {
            let problem =
                Problem::new(format!("the name `{step_name}` is taken")).with_help("give this one another `name`");
            self.problems.add(problem.with_span(option.map_or(span, |name| name.span)));
        }
        step_name
    }

    fn check_target_columns(&mut self, into: &Spanned<Label>, scope: &ColumnScope) {
        for (name, declared) in self.target.iter().flat_map(|target| &target.columns.0).filter(|_| !scope.is_incomplete)
        {
            let (column, target, Some(declared)) = (&name.value, &into.value, declared.0) else { continue };
            let (expected, actual) = (declared.ty.without_length(), scope.find_column(name).map(|column| column.ty));
            let problem = match actual {
                Some(Some(actual)) if actual != expected => {
                    let help = super::describe_conversion(column, actual, expected).unwrap_or(format!(
                        "{actual} cannot be cast to {expected}; declare `{column}` as {actual} in `{target}`"
                    ));
                    Problem::new(format!(
                        "`{column}` is {actual} after the last step, and {} in `{target}`",
                        declared.ty
                    ))
                    .with_help(help)
                }
                Some(_) => continue,
                None => Problem::new(format!("no step makes `{column}`, which `{target}` needs")).with_help(format!(
                    "`derive` it; the columns at that point are {}",
                    format_names(scope.columns.iter().take(30).map(|c| &c.name))
                )),
            };
            self.problems.add(problem.with_span(name.span));
        }
    }

    fn check_output(&self, rule: &syntax::Rule, into: &Spanned<Label>) -> Result<Output, Problem> {
        let dataset = build_dataset(self.flow, into).ok_or_else(Problem::already_reported)?;
        let (name, strategy) = (&into.value, rule.write.as_ref().map_or(Strategy::Upsert, |option| option.value));
        let span = rule.write.as_ref().map_or(into.span, |option| option.span);
        if dataset.key.is_empty() && !strategy.can_delete() {
            bail_problem!(span => "`{strategy}` needs a key, and `{name}` has none", "add `key: [...]` to the dataset, or use `write: replace`");
        }
        for (option, is_given) in [("allow_empty", rule.allow_empty), ("max_deleted", rule.max_deleted.is_some())] {
            if is_given && !strategy.can_delete() {
                bail_problem!(span => "`{option}` has no meaning for `{strategy}`", "only `replace` and `partition_replace` delete rows");
            }
        }
        for (option, limit) in [("max_rejected", &rule.max_rejected), ("max_deleted", &rule.max_deleted)] {
            if let Some(limit) = limit
                && matches!(&limit.value, Threshold::Number(rows) if !rows.is_integer() || *rows < 0)
            {
                bail_problem!(limit.span => "`{option}` is a number of rows or a share", "write a share with its sign, as in `10%`");
            }
        }
        let partition = match (&rule.partition, strategy) {
            (Some(option), Strategy::PartitionReplace) => {
                Some(self.check_partition(option, &dataset).map_err(|problem| problem.with_span(option.span))?)
            }
            (None, Strategy::Upsert | Strategy::DeduplicationKey | Strategy::Replace) => None,
            _ => {
                bail_problem!(span => "`write: partition_replace` and `partition` need each other", "write `partition: {{by: [day]}}`, or `partition: {{column: at, from: start, to: end}}` with two parameters")
            }
        };
        let max_rejected = rule.max_rejected.as_ref().map(|limit| limit.value.clone());
        Ok(Output {
            dataset,
            strategy,
            partition,
            allow_empty: rule.allow_empty,
            max_rejected,
            max_deleted: rule.max_deleted.as_ref().map(|limit| limit.value.clone()),
            quarantines: self.quarantines,
            incremental: None,
            lineage: Vec::new(),
        })
    }

    fn check_partition(&self, option: &syntax::Partition, dataset: &Dataset) -> Result<Partition, Problem> {
        let target = ColumnScope::from_dataset(&dataset.name, self.target, self.parameters);
        match (option.by.as_slice(), &option.column, &option.from, &option.to) {
            ([_, ..], None, None, None) => {
                super::steps::require_distinct_columns(&option.by)?;
                option
                    .by
                    .iter()
                    .map(|name| target.resolve_ordered_column(name).map(|_| name.value.clone()))
                    .collect::<Result<_, _>>()
                    .map(Partition::InBatch)
            }
            ([], Some(column), Some(from), Some(to)) => {
                let ty = target.resolve_ordered_column(column)?.ty;
                for Spanned { value: bound, span } in [from, to] {
                    if !self
                        .parameters
                        .iter()
                        .any(|candidate| candidate.name == *bound && candidate.ty.without_length() == ty)
                    {
                        bail_problem!(*span => "`{bound}` is not a parameter of type {ty}", "add `{bound}: {ty}` to the rule's `parameters`");
                    }
                }
                Ok(Partition::Window { column: column.value.clone(), from: from.value.clone(), to: to.value.clone() })
            }
            _ => bail_problem!(
                "a partition has `by`, or else `column`, `from` and `to`",
                "`from` and `to` name parameters"
            ),
        }
    }
}
