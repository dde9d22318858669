//! A `GROUP BY` query. Its operands are computed in an inner query, and expressions over its results in an outer one.

use rulebound_core::types::DataType;
use rulebound_plan::logical::AggregateFunction;
use rulebound_sql::{Alias, Expr, Function, Op, Select, Source, stage};

use super::{
    casts::cast_boolean_to_integer,
    graph::{ExpressionGraph, Term},
};

pub struct Grouping<'g> {
    graph: &'g ExpressionGraph,
    keys: Vec<DataType>,
    /// The keys, then the operands.
    inputs: Vec<(Term<'g>, DataType)>,
    /// Each with the index of its operand in `inputs`.
    aggregates: Vec<(Op, Option<usize>)>,
}

/// Converts a value to the type on which the engine groups correctly.
pub fn to_grouping_key(value: Term, ty: DataType) -> Term {
    let grouping_type = value.get_dialect().get_grouping_type(ty);
    if grouping_type == ty { value } else { value.cast(ty).convert(grouping_type) }
}

fn find_or_insert<T>(list: &mut Vec<T>, item: T, is_same: impl Fn(&T, &T) -> bool) -> usize {
    list.iter().position(|existing| is_same(existing, &item)).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}

impl<'g> Grouping<'g> {
    pub fn new(graph: &'g ExpressionGraph, keys: Vec<(Term<'g>, DataType)>) -> Self {
        let inputs = keys
            .iter()
            .map(|(term, ty)| (to_grouping_key(*term, *ty), graph.lowering.get_grouping_type(*ty)))
            .collect();
        Self { graph, keys: keys.into_iter().map(|(_, ty)| ty).collect(), inputs, aggregates: Vec::new() }
    }

    pub fn list_inputs(&self) -> Vec<(Term<'g>, DataType)> {
        self.inputs.clone()
    }

    /// The output column of a key.
    pub fn get_key(&self, index: usize) -> Term<'g> {
        let stored = self.graph.input(&stage::get_value_column(index));
        self.keys
            .get(index)
            .filter(|ty| self.graph.lowering.get_grouping_type(**ty) != **ty)
            .map_or(stored, |ty| stored.convert(*ty))
    }

    /// Returns the output column of the aggregate.
    pub fn add_aggregate(&mut self, aggregate: AggregateFunction, operand: Option<(Term<'g>, DataType)>) -> Term<'g> {
        let compares_booleans = matches!(
            (aggregate, operand),
            (AggregateFunction::Min | AggregateFunction::Max, Some((_, DataType::Boolean)))
        );
        let operand = operand.map(|(term, ty)| match aggregate {
            AggregateFunction::CountIf => (self.graph.number(1).null_unless(term), DataType::Integer),
            AggregateFunction::Count => (self.graph.number(1).null_unless(term.is_not_null()), DataType::Integer),
            _ if compares_booleans => (cast_boolean_to_integer(term), DataType::Integer),
            _ => (term, ty),
        });
        let op = match aggregate {
            AggregateFunction::CountRows => Op::CountRows,
            AggregateFunction::Count | AggregateFunction::CountIf => Op::Call(Function::Count),
            AggregateFunction::CountDistinct => Op::CountDistinct,
            AggregateFunction::Sum => Op::Call(Function::Sum),
            AggregateFunction::Min => Op::Call(Function::Min),
            AggregateFunction::Max => Op::Call(Function::Max),
        };
        let input =
            operand.map(|operand| find_or_insert(&mut self.inputs, operand, |left, right| left.0.id == right.0.id));
        let index = find_or_insert(&mut self.aggregates, (op, input), PartialEq::eq);
        let result = self.get_key(self.keys.len() + index);
        match (aggregate, operand.and_then(|(_, ty)| ty.get_digits())) {
            _ if compares_booleans => result.gt(0),
            // PostgreSQL sums small integers as a bigint, which arithmetic could overflow.
            (AggregateFunction::Sum, Some((integer_digits, 0))) => {
                DataType::decimal(integer_digits + rulebound_plan::logical::SUM_DIGITS, 0)
                    .map_or(result, |ty| result.cast(ty))
            }
            _ => result,
        }
    }

    /// Groups a source whose columns are [`Self::inputs`].
    pub fn build_select(&self, source: Source) -> Select {
        let column = |index| Expr::Column(Alias::From, stage::get_value_column(index));
        let group_by: Vec<Expr> = (0..self.keys.len()).map(column).collect();
        let aggregates =
            self.aggregates.iter().map(|(op, input)| Expr::Apply(op.clone(), input.map(column).into_iter().collect()));
        let items = group_by
            .iter()
            .cloned()
            .chain(aggregates)
            .enumerate()
            .map(|(index, expr)| (expr, stage::get_value_column(index)));
        Select { group_by: group_by.clone(), ..Select::new(items.collect(), source) }
    }
}
