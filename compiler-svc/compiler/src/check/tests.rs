//! Checks the `tests` of a flow, and parses their rows by column type.

use std::collections::BTreeMap;

use rulebound_core::{
    Reason,
    names::{Label, Name},
    value::canonicalize,
};
use rulebound_plan::documents::{Contract, Dataset, RuleVersion, Test, Values};

use crate::{
    diagnostics::{Problem, Problems, bail_problem},
    parse::{Literal, OrderedMap, Spanned, syntax},
};

/// Each with the name of its rule.
pub fn check_tests(flow: &syntax::Flow, versions: &[RuleVersion], problems: &mut Problems) -> Vec<(Label, Test)> {
    let mut tests = Vec::new();
    for (name, test) in flow.tests.0.iter().filter_map(|(name, test)| Some((name, test.0.as_ref()?))) {
        let checked = find_tested_rule(test, flow, versions)
            .and_then(|version| Ok((version.rule.clone(), check_test(name, test, &version.contract)?)));
        tests.extend(problems.record_result(checked.map_err(|problem| problem.with_span(name.span))));
    }
    tests
}

fn find_tested_rule<'a>(
    test: &syntax::Test,
    flow: &syntax::Flow,
    versions: &'a [RuleVersion],
) -> Result<&'a RuleVersion, Problem> {
    let name = match (&test.rule, flow.rules.0.as_slice()) {
        (Some(name), rules) if flow.rules.get(name).is_none() => {
            return Err(Problem::unknown_name("rule", name, rules.iter().map(|(candidate, _)| &*candidate.value))
                .with_span(name.span));
        }
        (Some(name), _) | (None, [(name, _)]) => name,
        (None, _) => bail_problem!("the flow has several rules", "say which this tests, with `rule:`"),
    };
    versions.iter().find(|version| version.rule == name.value).ok_or_else(Problem::already_reported)
}

fn check_test(name: &str, test: &syntax::Test, contract: &Contract) -> Result<Test, Problem> {
    let inputs = || contract.list_inputs().map(|dataset| &*dataset.name);
    if let Some((unused_name, _)) = test.given.0.iter().find(|(name, _)| !inputs().any(|input| *input == *name.value)) {
        return Err(Problem::unknown_name("input", unused_name, inputs()).with_span(unused_name.span));
    }
    let given = contract.list_inputs().map(|dataset| match test.given.get(&dataset.name) {
        Some(given) => check_rows(given, dataset),
        None => {
            Err(Problem::new(format!("the rule also reads `{}`", dataset.name)).with_help("give its rows, or `[]`"))
        }
    });
    let given = given.collect::<Result<_, _>>()?;

    let fails_before_output =
        test.fails.as_ref().is_some_and(|reason| !reason.eq_ignore_ascii_case(Reason::TooManyRejected.name()));
    let (compared, expected) = match (&contract.output, &test.expect) {
        (Some(_), _) if !test.checks.is_empty() => {
            bail_problem!("this rule has no checks", "use `expect` and `reasons`")
        }
        (None, expect) if expect.is_some() || test.reasons.is_some() => {
            bail_problem!("this rule writes no rows", "use `checks`, as in `checks: {{not_null_1: failed}}`")
        }
        (Some(_), None) if test.reasons.is_none() && test.fails.is_none() => {
            bail_problem!("the test expects nothing", "add `expect`, `reasons` or `fails`")
        }
        (Some(_), Some(expect)) if !expect.is_empty() && fails_before_output => {
            bail_problem!("no rows come out of a run that fails like this", "remove `expect` or `fails`")
        }
        (Some(output), Some(expect)) => {
            let is_named = |name| expect.is_empty() || expect.iter().any(|row| row.get(name).is_some());
            let named_columns = output.dataset.columns.iter().enumerate().filter(|(_, field)| is_named(&field.name));
            (named_columns.map(|(index, _)| index).collect(), Some(check_rows(expect, &output.dataset)?))
        }
        _ => (Vec::new(), None),
    };
    let reason = |given: &Spanned<String>| {
        // A test has no target rows.
        let candidate = Reason::ALL
            .iter()
            .filter(|reason| {
                reason.is_data_failure()
                    && !matches!(reason, Reason::EmptyResult | Reason::TooManyDeleted | Reason::MaskChanged)
            })
            .map(|reason| reason.name());
        let matching_name = candidate.clone().find(|name| name.eq_ignore_ascii_case(given));
        matching_name
            .map(String::from)
            .ok_or_else(|| Problem::unknown_name("reason", given, candidate).with_span(given.span))
    };
    Ok(Test {
        name: name.into(),
        parameters: check_parameters(test, contract)?,
        given,
        compared,
        rows: expected,
        reasons: test
            .reasons
            .as_ref()
            .map(|given| given.0.iter().map(|(reason, rows)| (reason.value.clone(), *rows)).collect()),
        verdicts: test.checks.0.iter().map(|(check, verdict)| (check.value.clone(), verdict.to_string())).collect(),
        fails: test.fails.as_ref().map(reason).transpose()?,
    })
}

fn check_parameters(test: &syntax::Test, contract: &Contract) -> Result<BTreeMap<String, String>, Problem> {
    let declared = || contract.parameters.iter();
    if let Some(name) = declared()
        .find(|item| item.default.is_none() && test.parameters.get(&item.name).is_none())
        .map(|item| &item.name)
    {
        bail_problem!("the rule needs the parameter `{name}`", "add `parameters: {{{name}: ...}}`");
    }
    let parse_value = |(name, text): &(Spanned<Label>, Spanned<Literal>)| {
        let build_unknown_error = || {
            Problem::unknown_name("parameter", name, declared().map(|candidate| &*candidate.name)).with_span(name.span)
        };
        let parameter = declared().find(|candidate| candidate.name == name.value).ok_or_else(build_unknown_error)?;
        canonicalize(text.require_non_null()?, parameter.ty)
            .map_err(|reason| Problem::from(reason).with_span(text.span))?;
        Ok((name.to_string(), text.require_non_null()?.into()))
    };
    test.parameters.0.iter().map(parse_value).collect()
}

/// With a value for each of the dataset's columns. Text may be longer than declared, as it may in a real source.
fn check_rows(given: &syntax::Rows, dataset: &Dataset) -> Result<Vec<Values>, Problem> {
    let row = |given: &OrderedMap<Name, Spanned<Literal>>| {
        let mut values = vec![None; dataset.columns.len()];
        for (name, literal) in &given.0 {
            let build_unknown_error = || {
                Problem::unknown_name("column", name, dataset.columns.iter().map(|item| &*item.name))
                    .with_span(name.span)
            };
            let (field, value) = dataset
                .columns
                .iter()
                .zip(&mut values)
                .find(|(field, _)| field.name == name.value)
                .ok_or_else(build_unknown_error)?;
            let parse_value = literal.0.as_ref().map(|text| canonicalize(text, field.ty.without_length()));
            *value = parse_value.transpose().map_err(|reason| Problem::from(reason).with_span(literal.span))?;
        }
        Ok(values)
    };
    given.iter().map(row).collect()
}
