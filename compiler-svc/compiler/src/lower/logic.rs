//! Comparisons and conditionals. An operand that the result does not depend on cannot fail the row.

use rulebound_core::types::DataType;
use rulebound_plan::{
    documents::Cause,
    logical::{Comparison, LogicFunction, MapDefault},
};
use rulebound_sql::{Function, Infix, Op};

use super::{
    fallible::FallibleTerm,
    graph::{ExpressionGraph, Term},
};

/// A mapping with more text entries is lowered to a binary search.
const MAX_LINEAR_MAP_ENTRIES: usize = 12;

/// None if the operand count is wrong.
pub fn lower_logic_function<'g>(
    graph: &'g ExpressionGraph,
    function: &LogicFunction,
    values: &[FallibleTerm<'g>],
    ty: DataType,
) -> Option<FallibleTerm<'g>> {
    use LogicFunction::*;
    let terms: Vec<Term> = values.iter().map(|value| value.term).collect();
    let term = match (function, terms.as_slice()) {
        (And, [_, ..]) => return Some(short_circuit(graph.conjunction(terms), values, Term::is_not_false)),
        (Or, [_, ..]) => return Some(short_circuit(graph.disjunction(terms), values, Term::is_not_true)),
        (Coalesce, [_, ..]) => {
            return Some(short_circuit(graph.apply(Op::Call(Function::Coalesce), terms), values, Term::is_null));
        }
        (Case, _) => return lower_case(graph, values),
        (SimpleCase, _) => {
            let (operand, branches) = values.split_first()?;
            let (branches, otherwise) = branches.as_chunks::<2>();
            let branches = branches.iter().flat_map(|[candidate, result]| {
                [FallibleTerm { term: operand.term.eq(candidate.term), ..candidate.clone() }, result.clone()]
            });
            let result = lower_case(graph, &branches.chain(otherwise.iter().cloned()).collect::<Vec<_>>())?;
            return Some(result.with_prior_failures(operand.failures.clone()));
        }
        (Not, [value]) => value.logical_not(),
        (IsNull, [value]) => value.is_null(),
        (IsTrue, [value]) => value.is_true(),
        (Compare(comparison), [left, right]) => left.infix(to_infix(*comparison), *right),
        (IsDistinctFrom, [left, right]) => left.not_eq(*right).coalesce(left.is_null().not_eq(right.is_null())),
        (In, [value, list @ ..]) if !list.is_empty() => value.in_list(list.iter().copied()),
        (Between, [value, low, high]) => value.between(*low, *high),
        (NullIf, [left, right]) => left.null_unless(left.eq(*right).is_not_true()),
        (Least, _) => select_extreme(graph, &terms, Infix::LessOrEqual)?,
        (Greatest, _) => select_extreme(graph, &terms, Infix::GreaterOrEqual)?,
        (Map { entries, default }, [value]) => {
            let otherwise = match default {
                MapDefault::Unchanged => *value,
                MapDefault::Constant(default) => {
                    graph.typed_constant(default.as_deref(), ty).null_unless(value.is_not_null())
                }
            };
            let mut entries: Vec<_> = entries.iter().collect();
            entries.sort();
            lower_map(*value, &entries, otherwise, ty)
        }
        (
            And
            | Or
            | Coalesce
            | Not
            | IsNull
            | IsTrue
            | Compare(_)
            | IsDistinctFrom
            | In
            | Between
            | NullIf
            | Map { .. },
            _,
        ) => {
            return None;
        }
    };
    Some(FallibleTerm::from(term).with_prior_failures(values.iter().flat_map(|value| value.failures.clone())))
}

fn to_infix(comparison: Comparison) -> Infix {
    match comparison {
        Comparison::Equal => Infix::Equal,
        Comparison::NotEqual => Infix::NotEqual,
        Comparison::Less => Infix::Less,
        Comparison::LessOrEqual => Infix::LessOrEqual,
        Comparison::Greater => Infix::Greater,
        Comparison::GreaterOrEqual => Infix::GreaterOrEqual,
    }
}

/// An operand's failures count only if `is_undecided` is true of every operand before it.
fn short_circuit<'g>(
    result: Term<'g>,
    operands: &[FallibleTerm<'g>],
    is_undecided: fn(Term<'g>) -> Term<'g>,
) -> FallibleTerm<'g> {
    let failures = operands.iter().enumerate().flat_map(|(index, operand)| match index {
        0 => operand.failures.clone(),
        _ => operand.list_failures_if(|| {
            result.graph.conjunction(operands.iter().take(index).map(|earlier| is_undecided(earlier.term)))
        }),
    });
    FallibleTerm::from(result).with_prior_failures(failures)
}

fn lower_case<'g>(graph: &'g ExpressionGraph, operands: &[FallibleTerm<'g>]) -> Option<FallibleTerm<'g>> {
    let (branches, [otherwise]) = operands.as_chunks::<2>() else { return None };
    let term =
        graph.case(branches.iter().map(|[condition, result]| (condition.term, result.term)), Some(otherwise.term));
    let build_branch_index = || {
        graph.case(
            branches.iter().zip(0..).map(|([condition, _], index)| (condition.term, graph.number(index))),
            Some(graph.number(branches.len())),
        )
    };
    let mut failures: Vec<(Term, Cause)> = Vec::new();
    for ([condition, result], index) in branches.iter().zip(0..) {
        failures.extend(condition.list_failures_if(|| build_branch_index().gt_eq(index)));
        failures.extend(result.list_failures_if(|| build_branch_index().eq(index)));
    }
    failures.extend(otherwise.list_failures_if(|| build_branch_index().eq(graph.number(branches.len()))));
    Some(FallibleTerm { term, failures })
}

/// The result is NULL if any operand is.
fn select_extreme<'g>(graph: &'g ExpressionGraph, terms: &[Term<'g>], comparison: Infix) -> Option<Term<'g>> {
    if terms.len() <= 1 {
        return terms.first().copied();
    }
    let (left, right) = terms.split_at(terms.len() / 2);
    let (left, right) = (select_extreme(graph, left, comparison)?, select_extreme(graph, right, comparison)?);
    Some(graph.case([(left.infix(comparison, right), left), (left.is_not_null(), right)], None))
}

/// `entries` are sorted. Only text sorts in the same order here as in the database.
fn lower_map<'g>(
    value: Term<'g>,
    entries: &[&(String, Option<String>)],
    otherwise: Term<'g>,
    ty: DataType,
) -> Term<'g> {
    let graph = value.graph;
    let (lower_half, upper_half) = entries.split_at(entries.len() / 2);
    match upper_half.first() {
        Some((pivot, _)) if ty.is_text() && entries.len() > MAX_LINEAR_MAP_ENTRIES => {
            value.lt(graph.text(pivot)).if_else(
                lower_map(value, lower_half, otherwise, ty).mark_cold(),
                lower_map(value, upper_half, otherwise, ty).mark_cold(),
            )
        }
        _ => {
            let branches = entries.iter().map(|(from, to)| {
                (value.eq(graph.typed_constant(Some(from), ty)), graph.typed_constant(to.as_deref(), ty))
            });
            graph.case(branches, Some(otherwise))
        }
    }
}
