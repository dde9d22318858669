//! The checks of a quality rule.

mod reachability;
mod value_range;

use bigdecimal::BigDecimal;
use rulebound_core::{limits::MAX_STEPS, time::Period};
use rulebound_plan::{
    documents::{Bounds, Check, Threshold},
    logical::{Measurement, Metric},
};

pub use self::reachability::reject_unreachable_bounds;
use super::{
    expression::EvaluationContext,
    functions::check_call,
    rule::Checker,
    scope::ColumnScope,
    steps::{require_distinct_columns, require_single_kind},
};
use crate::{
    check::typed::LookupIndex,
    diagnostics::{Problem, Span, bail_problem},
    parse::{Recovered, Spanned, syntax},
};

impl Checker<'_> {
    pub fn check_quality_checks(
        &mut self,
        checks: &[Spanned<Recovered<syntax::Check>>],
        scope: &ColumnScope,
    ) -> Vec<(Check, Measurement<LookupIndex>)> {
        if let Some(first_excess) = checks.get(MAX_STEPS) {
            self.problems.add(
                Problem::new(format!("the rule is past the limit of {MAX_STEPS} checks")).with_span(first_excess.span),
            );
        }
        let checked = (1..=MAX_STEPS).zip(checks).filter_map(|(index, check)| {
            let checked = self.check_quality_check(check.0.as_ref()?, index, check.span, scope);
            self.problems.record_result(checked.map_err(|problem| problem.with_span(check.span)))
        });
        checked.collect()
    }

    fn check_quality_check(
        &mut self,
        check: &syntax::Check,
        index: usize,
        span: Span,
        scope: &ColumnScope,
    ) -> Result<(Check, Measurement<LookupIndex>), Problem> {
        let kind = require_single_kind(
            "check",
            &[
                ("row_count", check.row_count.is_some()),
                ("not_null", check.not_null.is_some()),
                ("assert", check.assert.is_some()),
                ("unique", check.unique.is_some()),
                ("references", check.references.is_some()),
                ("freshness", check.freshness.is_some()),
                ("measure", check.measure.is_some()),
            ],
        )?;
        let name = self.register_step_name(check.name.as_ref(), format!("{kind}_{index}"), span);
        let metric = self.check_metric(check, scope)?;
        let when = check.when.as_ref().map(|condition| scope.check_condition(condition)).transpose()?;
        if check.row_count.as_ref().is_some_and(|options| options.above.is_some() || options.below.is_some()) {
            bail_problem!(
                "`row_count` takes no options",
                "write `row_count: {{}}`, and its bounds under `warn` or `fail`"
            );
        }
        let read_bounds = |declared: Option<&syntax::Bounds>| {
            declared.map_or(Ok(Bounds::default()), |declared| check_bounds(declared, &metric))
        };
        let (warn, mut fail) = (
            read_bounds(check.warn.as_ref().map(|declared| &declared.0))?,
            read_bounds(check.fail.as_ref().map(|declared| &declared.0))?,
        );
        if warn == Bounds::default() && fail == Bounds::default() {
            match metric {
                Metric::RowCount => fail.below = Some(Threshold::Number(1.into())),
                Metric::Violations(_) | Metric::Duplicates(_) | Metric::Orphans { .. } => {
                    fail.above = Some(Threshold::Number(0.into()))
                }
                Metric::Freshness(_) | Metric::Value(_) => {
                    bail_problem!("`{kind}` needs a bound", "add `warn` or `fail`, as in `fail: {{above: ...}}`")
                }
            }
        }
        Ok((Check { name, kind: kind.into(), warn, fail }, Measurement { when, metric }))
    }

    fn check_metric(&mut self, check: &syntax::Check, scope: &ColumnScope) -> Result<Metric<LookupIndex>, Problem> {
        use syntax::Check as C;
        Ok(match check {
            C { not_null: Some(columns), .. } => {
                require_distinct_columns(columns)?;
                let null_tests = columns.iter().map(|name| check_call("is null", vec![scope.resolve_column(name)?]));
                Metric::Violations(check_call("not", vec![check_call("or", null_tests.collect::<Result<_, _>>()?)?])?)
            }
            C { assert: Some(condition), .. } => Metric::Violations(scope.check_condition(condition)?),
            C { unique: Some(columns), .. } => Metric::Duplicates(self.check_key_columns(columns, scope)?),
            C { references: Some(references), .. } => {
                let (input, referenced_scope) = self.add_lookup(&references.dataset);
                let help =
                    "a quality rule has no steps: declare both columns with one type, or read a view that converts one";
                Metric::Orphans {
                    input,
                    key_pairs: self.check_key_pairs(&references.on, scope, &referenced_scope, help)?,
                }
            }
            C { freshness: Some(column), .. } if scope.resolve_column(column)?.ty.has_date() => {
                Metric::Freshness(scope.resolve_column(column)?)
            }
            C { freshness: Some(column), .. } => {
                bail_problem!(column.span => "freshness is measured on a date or timestamp", "use another column")
            }
            C { measure: Some(text), .. } => match scope.check_expression(text, EvaluationContext::Group(&[]))? {
                value if value.ty.is_number() => Metric::Value(value),
                _ => bail_problem!(text.span => "a measure must be a number", "use an aggregate such as `sum(amount)`"),
            },
            _ => Metric::RowCount,
        })
    }
}

fn check_bounds(declared: &syntax::Bounds, metric: &Metric<LookupIndex>) -> Result<Bounds, Problem> {
    let parse_threshold = |text: &String| match (metric, text.parse::<Threshold>()) {
        (Metric::Freshness(_), _) => {
            Ok(Threshold::Number(BigDecimal::new(text.parse::<Period>()?.as_microseconds().into(), 6).normalized()))
        }
        (Metric::Value(_), Ok(Threshold::Percent(_))) => {
            bail_problem!("a share bounds only a number of rows", "write a number")
        }
        (_, threshold) => Ok(threshold?),
    };
    let read_bounds = |text: &Option<String>| text.as_ref().map(parse_threshold).transpose();
    Ok(Bounds { below: read_bounds(&declared.below)?, above: read_bounds(&declared.above)? })
}
