//! Checks a list of steps, and updates the column scope after each.

use std::collections::BTreeSet;

use rulebound_core::{
    limits::MAX_STEPS,
    names::{Name, format_names},
};
use rulebound_plan::logical::{Direction, OnFailure, Origins, TypedExpression};

use super::{
    assignments,
    coerce::{coerce_constant, unify_comparable_types},
    expression::EvaluationContext,
    rule::Checker,
    scope::{ColumnScope, ScopeColumn},
    typed::{Action, Lookup, Step},
};
use crate::{
    diagnostics::{Problem, Span, bail_problem},
    parse::{OrderedMap, Spanned, expression::parse_ordering, syntax, syntax::Columns},
};

impl<'a> Checker<'a> {
    /// `prefix` is prepended to default step names.
    pub fn check_steps(&mut self, steps: &syntax::Steps, scope: &mut ColumnScope<'a>, prefix: &str) -> Vec<Step> {
        let mut checked = Vec::new();
        for (index, step) in (1..).zip(steps) {
            self.step_count += 1;
            if self.step_count > MAX_STEPS {
                self.problems
                    .add(Problem::new(format!("the rule is past the limit of {MAX_STEPS} steps")).with_span(step.span));
                break;
            }
            let Some(parsed_step) = &step.0 else {
                scope.is_incomplete = true;
                continue;
            };
            let result = self.check_step(parsed_step, step.span, scope, &|kind| format!("{prefix}{kind}_{index}"));
            checked.extend(self.problems.record_result(result.map_err(|problem| problem.with_span(step.span))));
        }
        checked
    }

    fn check_step(
        &mut self,
        step: &syntax::Step,
        span: Span,
        scope: &mut ColumnScope<'a>,
        default_name: &dyn Fn(&str) -> String,
    ) -> Result<Step, Problem> {
        let kind = require_single_kind(
            "step",
            &[
                ("filter", step.filter.is_some()),
                ("assert", step.assert.is_some()),
                ("derive", step.derive.is_some()),
                ("cast", step.cast.is_some()),
                ("normalize_text", step.normalize_text.is_some()),
                ("regex_replace", step.regex_replace.is_some()),
                ("fill_null", step.fill_null.is_some()),
                ("map_values", step.map_values.is_some()),
                ("deduplicate", step.deduplicate.is_some()),
                ("lookup", step.lookup.is_some()),
                ("aggregate", step.aggregate.is_some()),
                ("mask", step.mask.is_some()),
            ],
        );
        let kind = kind.inspect_err(|_| scope.is_incomplete = true)?;
        let name = self.register_step_name(step.name.as_ref(), default_name(kind), span);
        let on_failure = step.on_failure.as_ref().map_or(OnFailure::Fail, |option| option.value);
        self.quarantines |= on_failure == OnFailure::Quarantine;
        let action = self.check_action(step, scope, &name)?;
        Ok(Step { name, has_explicit_name: step.name.is_some(), kind, on_failure, action })
    }

    fn check_action(
        &mut self,
        step: &syntax::Step,
        scope: &mut ColumnScope<'a>,
        name: &str,
    ) -> Result<Action, Problem> {
        use syntax::Step as S;
        match step {
            S { filter: Some(condition), .. } => scope.check_condition(condition).map(Action::Filter),
            S { assert: Some(condition), .. } => scope.check_condition(condition).map(Action::Assert),
            S { derive: Some(columns), .. } => Ok(self.check_derive(columns, scope)),
            S { cast: Some(step), .. } => {
                self.check_assignments(&step.columns, scope, |value| assignments::check_cast(step, value))
            }
            S { normalize_text: Some(step), .. } => {
                self.check_assignments(&step.columns, scope, |value| assignments::check_normalize_text(step, value))
            }
            S { regex_replace: Some(step), .. } => {
                self.check_assignments(&step.columns, scope, assignments::check_regex_replace(step)?)
            }
            S { fill_null: Some(step), .. } => {
                self.check_assignments(&step.columns, scope, |value| assignments::check_fill_null(step, value))
            }
            S { map_values: Some(step), .. } => {
                self.check_assignments(&step.columns, scope, |value| assignments::check_map_values(step, value))
            }
            S { mask: Some(step), .. } => {
                let masked =
                    scope.columns.iter_mut().filter(|column| step.columns.iter().any(|name| name.value == column.name));
                self.masked.extend(masked.flat_map(|column| std::mem::take(&mut column.origins)));
                self.check_assignments(&step.columns, scope, |value| assignments::check_mask(step, value))
            }
            S { deduplicate: Some(step), .. } => self.check_deduplicate(step, scope),
            S { lookup: Some(step), .. } => self.check_lookup(step, scope, name),
            S { aggregate: Some(step), .. } => self.check_aggregate(step, scope),
            _ => Err(Problem::already_reported()),
        }
    }

    fn check_assignments(
        &mut self,
        columns: &Columns,
        scope: &mut ColumnScope,
        build_expression: impl Fn(TypedExpression) -> Result<TypedExpression, Problem>,
    ) -> Result<Action, Problem> {
        require_distinct_columns(columns)?;
        let mut checked_assignments = Vec::new();
        for name in columns {
            let expression = scope
                .resolve_column(name)
                .and_then(|value| build_expression(value).map_err(|problem| scope.suppress_if_incomplete(problem)));
            let value = self.problems.record_result(expression.map_err(|problem| problem.with_span(name.span)));
            let origins = scope.find_column(name).map(|column| column.origins.clone());
            scope.is_incomplete |= origins.is_none();
            if let Some(origins) = origins {
                scope.set_column(name, value.as_ref().map(|value| value.ty), origins)?;
            }
            checked_assignments.extend(value.map(|value| (name.value.clone(), value)));
        }
        Ok(Action::Assign(checked_assignments))
    }

    /// A constant is coerced to the type of the target column with the same name.
    fn check_column_value(
        &mut self,
        name: &Name,
        text: &syntax::Expression,
        scope: &ColumnScope,
        over: EvaluationContext,
    ) -> Option<TypedExpression> {
        let value = self.problems.record_result(scope.check_expression(text, over))?;
        let declared = self.target.and_then(|target| target.columns.get(name)?.0);
        Some(declared.and_then(|declared| coerce_constant(&value, declared.ty.without_length())?.ok()).unwrap_or(value))
    }

    fn check_derive(&mut self, columns: &OrderedMap<Name, syntax::Expression>, scope: &mut ColumnScope) -> Action {
        let mut checked_assignments = Vec::new();
        for (name, text) in &columns.0 {
            let value = self.check_column_value(name, text, scope, EvaluationContext::Row);
            let origins = value.as_ref().map(|value| scope.list_origins(value)).unwrap_or_default();
            self.problems.record_result(scope.set_column(name, value.as_ref().map(|value| value.ty), origins));
            checked_assignments.extend(value.map(|value| (name.value.clone(), value)));
        }
        Action::Assign(checked_assignments)
    }

    pub fn check_key_columns(&mut self, by: &Columns, scope: &ColumnScope) -> Result<Vec<Name>, Problem> {
        require_distinct_columns(by)?;
        Ok(by
            .iter()
            .filter_map(|name| {
                self.problems.record_result(scope.resolve_ordered_column(name)).map(|_| name.value.clone())
            })
            .collect())
    }

    fn check_deduplicate(&mut self, step: &syntax::Deduplicate, scope: &ColumnScope) -> Result<Action, Problem> {
        let by = self.check_key_columns(&step.by, scope)?;
        let mut order = Vec::new();
        for text in &step.order_by {
            let parsed = parse_ordering(&text.0);
            let direction =
                parsed.as_ref().ok().filter(|_| scope.find_column(&text.0).is_none()).map(|(_, direction)| *direction);
            let checked =
                parsed.and_then(|(syntax, _)| Ok((scope.check_syntax(&syntax, EvaluationContext::Row)?, syntax)));
            let ordering = scope.resolve_bare_column_name(text, checked, EvaluationContext::Row).and_then(|typed| {
                if typed.list_columns().is_empty() {
                    bail_problem!(
                        "this is the same in every row, and so gives no order",
                        "name a column, as in `'\"2023\" desc'`"
                    );
                }
                Ok((typed, direction.unwrap_or_default()))
            });
            order.extend(self.problems.record_result(ordering.map_err(|problem| problem.with_span(text.span))));
        }
        for column in scope.columns.iter().filter(|column| !by.contains(&column.name)) {
            order.push((scope.resolve_name(&column.name)?, Direction::default()));
        }
        if let Some((unordered, _)) = order.iter().find(|(value, _)| !value.ty.is_ordered()) {
            let (names, ty) = (format_names(unordered.list_columns()), unordered.ty);
            bail_problem!(
                "ties are broken by every other column, and {names} is {ty}, which has no order",
                "leave it out of the dataset, or bring it in with a `lookup` after this step"
            );
        }
        let by =
            by.into_iter().map(|name| scope.resolve_name(&name).map(|key| (name, key.ty))).collect::<Result<_, _>>()?;
        Ok(Action::Deduplicate { by, order })
    }

    /// The column pairs of a `match`, each cast to its common type.
    pub fn check_key_pairs(
        &mut self,
        key_names: &OrderedMap<Name, Spanned<Name>>,
        left_scope: &ColumnScope,
        right_scope: &ColumnScope,
        type_mismatch_help: &str,
    ) -> Result<Vec<(TypedExpression, TypedExpression)>, Problem> {
        if key_names.is_empty() {
            bail_problem!("`match` is empty", "write `match: {{column: lookup_column}}`");
        }
        let check_pair = |(left_name, right_name): &(Spanned<Name>, Spanned<Name>)| {
            let (values, _) = unify_comparable_types(vec![
                left_scope.resolve_ordered_column(left_name)?,
                right_scope.resolve_ordered_column(right_name)?,
            ])
            .map_err(|problem| {
                left_scope.suppress_if_incomplete(
                    right_scope.suppress_if_incomplete(problem.with_help(type_mismatch_help).with_span(left_name.span)),
                )
            })?;
            <[TypedExpression; 2]>::try_from(values).map(Into::into).map_err(|_| Problem::already_reported())
        };
        Ok(key_names.0.iter().filter_map(|entry| self.problems.record_result(check_pair(entry))).collect())
    }

    fn check_lookup(
        &mut self,
        step: &syntax::Lookup,
        scope: &mut ColumnScope<'a>,
        name: &str,
    ) -> Result<Action, Problem> {
        let (input, mut lookup_scope) = self.add_lookup(&step.dataset);
        let steps = self.check_steps(&step.steps, &mut lookup_scope, &format!("{name}."));
        let help = "cast the left column in an earlier step, or the right column in the lookup's `steps`";
        let key_pairs = self.check_key_pairs(&step.on, scope, &lookup_scope, help)?;
        let mut take = Vec::new();
        for (new_name, column_name) in &step.take.0 {
            let value = self.problems.record_result(lookup_scope.resolve_column(column_name));
            let ty = value.as_ref().map(|value| value.ty);
            take.extend(value.map(|value| (new_name.value.clone(), value)));
            scope.set_column(
                new_name,
                ty,
                lookup_scope.find_column(column_name).map(|column| column.origins.clone()).unwrap_or_default(),
            )?;
        }
        Ok(Action::Lookup(Lookup { input, steps, key_pairs, take, optional: step.optional }))
    }

    fn check_aggregate(&mut self, step: &syntax::Aggregate, scope: &mut ColumnScope) -> Result<Action, Problem> {
        let by = self.check_key_columns(&step.by, scope).inspect_err(|_| scope.is_incomplete = true)?;
        let mut output_scope =
            ColumnScope { columns: by.iter().filter_map(|name| scope.find_column(name).cloned()).collect(), ..*scope };
        output_scope.is_incomplete |= by.len() < step.by.len();
        let mut measures = Vec::new();
        for (name, text) in &step.measures.0 {
            if by.contains(name) {
                self.problems.add(
                    Problem::new(format!("`{}` is already in `by`", name.value))
                        .with_help("rename the measure")
                        .with_span(name.span),
                );
                continue;
            }
            let value = self.check_column_value(name, text, scope, EvaluationContext::Group(&by));
            let origins: Origins = value.as_ref().map(|value| scope.list_origins(value)).unwrap_or_default();
            output_scope.set_column(name, value.as_ref().map(|value| value.ty), origins)?;
            measures.extend(value.map(|value| (name.value.clone(), value)));
        }
        let by =
            by.into_iter().map(|name| scope.resolve_name(&name).map(|key| (name, key))).collect::<Result<_, _>>()?;
        *scope = output_scope;
        Ok(Action::Aggregate {
            by,
            measures,
            origins: scope.columns.iter().map(|ScopeColumn { origins, .. }| origins.clone()).collect(),
        })
    }
}

/// Returns the one key that names the kind of a step or check.
pub fn require_single_kind(item_kind: &str, kinds: &[(&'static str, bool)]) -> Result<&'static str, Problem> {
    let present_kinds: Vec<&str> = kinds.iter().filter(|(_, is_present)| *is_present).map(|(kind, _)| *kind).collect();
    let (known_kinds, given_kinds) = (format_names(kinds.iter().map(|(kind, _)| kind)), format_names(&present_kinds));
    match present_kinds.as_slice() {
        [kind] => Ok(kind),
        [] => bail_problem!("this {item_kind} does not say what to do", "give one of {known_kinds}"),
        _ => bail_problem!("one {item_kind} has {given_kinds}", "start each with its own `- `"),
    }
}

pub fn require_distinct_columns(columns: &Columns) -> Result<(), Problem> {
    let mut seen_names = BTreeSet::new();
    match columns.iter().find(|name| !seen_names.insert(&name.value)) {
        Some(Spanned { value: name, span }) => bail_problem!(*span => "`{name}` is listed twice", "remove one"),
        None if columns.is_empty() => bail_problem!("the list of columns is empty", "name at least one"),
        None => Ok(()),
    }
}
