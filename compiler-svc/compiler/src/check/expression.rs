//! Type-checks expressions.

use bigdecimal::BigDecimal;
use rulebound_core::{names::Name, types::DataType, value::canonicalize};
use rulebound_plan::logical::{CastOptions, ExpressionKind, TypedExpression};

use super::{coerce, functions, scope::ColumnScope};
use crate::{
    diagnostics::{Problem, bail_problem},
    parse::{
        expression::{self, UntypedExpression},
        syntax::Expression,
    },
};

/// Whether an expression is evaluated for each row or for each group.
#[derive(Clone, Copy)]
pub enum EvaluationContext<'a> {
    Row,
    /// With the key columns.
    Group(&'a [Name]),
}

impl ColumnScope<'_> {
    pub fn check_expression(&self, text: &Expression, context: EvaluationContext) -> Result<TypedExpression, Problem> {
        let parsed =
            expression::parse_expression(&text.0).and_then(|syntax| Ok((self.check_syntax(&syntax, context)?, syntax)));
        self.resolve_bare_column_name(text, parsed, context).map_err(|problem| problem.with_span(text.span))
    }

    /// YAML removes the double quotes around a bare name, so the whole text may be a column name.
    pub fn resolve_bare_column_name(
        &self,
        text: &Expression,
        parsed: Result<(TypedExpression, UntypedExpression), Problem>,
        context: EvaluationContext,
    ) -> Result<TypedExpression, Problem> {
        let (text, column) = (&text.0, UntypedExpression::Column(text.0.clone()));
        match parsed {
            _ if self.find_column(text).is_none() => parsed.map(|(typed, _)| typed),
            Ok((_, syntax)) if syntax != column => bail_problem!(
                "`{text}` is both a column's name and an expression",
                "write '\"{text}\"' for the column, or ({text}) for the expression"
            ),
            _ => self.check_syntax(&column, context),
        }
    }

    pub fn check_condition(&self, text: &Expression) -> Result<TypedExpression, Problem> {
        let typed = self.check_expression(text, EvaluationContext::Row)?;
        let ty = typed.ty;
        if ty != DataType::Boolean {
            bail_problem!(text.span => "a condition must be boolean, and this is {ty}", "compare it with something");
        }
        Ok(typed)
    }

    pub fn check_syntax(
        &self,
        syntax: &UntypedExpression,
        context: EvaluationContext,
    ) -> Result<TypedExpression, Problem> {
        match syntax {
            UntypedExpression::Column(name) => {
                let column = self.resolve_name(name)?;
                if matches!(context, EvaluationContext::Group(by) if !by.iter().any(|key| &**key == name)) {
                    let problem = Problem::new(format!("`{name}` has many values in a group")).with_highlight(name);
                    return Err(problem.with_help(match context {
                        _ if !column.ty.is_ordered() => "put it inside `count`, the only aggregate of json and binary",
                        EvaluationContext::Group([]) => "put it inside an aggregate such as `max`",
                        _ => "put it inside an aggregate such as `max`, or in `by`",
                    }));
                }
                Ok(column)
            }
            UntypedExpression::Parameter(name) => {
                match self.parameters.iter().find(|parameter| &*parameter.name == name) {
                    Some(parameter) => Ok(TypedExpression {
                        ty: parameter.ty.without_length(),
                        kind: ExpressionKind::Parameter(parameter.name.clone()),
                    }),
                    None => Err(Problem::unknown_name(
                        "parameter",
                        name,
                        self.parameters.iter().map(|parameter| &*parameter.name),
                    )),
                }
            }
            UntypedExpression::Number(digits) => check_number(digits),
            UntypedExpression::Text(text) => {
                Ok(TypedExpression::new_constant(Some(canonicalize(text, DataType::Text)?), DataType::Text))
            }
            UntypedExpression::Boolean(value) => {
                Ok(TypedExpression::new_constant(Some(value.to_string()), DataType::Boolean))
            }
            UntypedExpression::Null => Ok(TypedExpression::new_constant(None, DataType::Text)),
            UntypedExpression::Cast(value, to) => {
                let cast = coerce::build_cast(self.check_syntax(value, context)?, *to, CastOptions::default());
                cast.map_err(|problem| self.suppress_if_incomplete(problem.with_highlight("cast")))
            }
            UntypedExpression::Call(name, operands) => {
                // Before the operands, whose errors depend on whether `name` is an aggregate.
                functions::require_known_function(name)?;
                let is_aggregate = functions::is_aggregate(name);
                if is_aggregate && matches!(context, EvaluationContext::Row) {
                    let problem = Problem::new(format!("`{name}` works on a group of rows")).with_highlight(name);
                    return Err(
                        problem.with_help("use it in the `measures` of an `aggregate` step or in a `measure` check, outside any other aggregate")
                    );
                }
                let context = if is_aggregate { EvaluationContext::Row } else { context };
                let operands =
                    operands.iter().map(|operand| self.check_syntax(operand, context)).collect::<Result<_, _>>()?;
                functions::check_call(name, operands)
                    .map_err(|problem| self.suppress_if_incomplete(problem.with_highlight(name)))
            }
        }
    }

    /// An earlier step that failed to parse may have changed any type.
    pub fn suppress_if_incomplete(&self, problem: Problem) -> Problem {
        if self.is_incomplete && !problem.message.starts_with("unknown") {
            Problem::already_reported()
        } else {
            problem
        }
    }
}

/// A numeric literal has the narrowest type that represents it exactly.
fn check_number(digits: &str) -> Result<TypedExpression, Problem> {
    let ty = if digits.contains(['e', 'E']) {
        DataType::Double
    } else if digits.parse::<i32>().is_ok() {
        DataType::Integer
    } else if digits.parse::<i64>().is_ok() {
        DataType::Bigint
    } else {
        let Some(value) = digits.parse::<BigDecimal>().ok().filter(|_| digits.len() <= 100) else {
            bail_problem!("a number is written with digits and a point, up to 65 digits")
        };
        let scale = u32::try_from(value.fractional_digit_count()).unwrap_or(0);
        coerce::build_decimal_type(u32::try_from(value.digits()).unwrap_or(0).saturating_sub(scale), scale)?
    };
    Ok(TypedExpression::new_constant(Some(canonicalize(digits, ty)?), ty))
}
