//! Aggregates with DataFusion: by group, or over all rows.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, new_empty_array},
    datatypes::{DataType as ArrowType, SchemaRef},
};
use datafusion_functions_aggregate::{
    count::count_udaf,
    min_max::{max_udaf, min_udaf},
    sum::sum_udaf,
};
use datafusion_physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};
use datafusion_physical_plan::{
    Accumulator,
    aggregates::{AggregateExec, AggregateMode, PhysicalGroupBy},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use rulebound_core::Result;

use super::datafusion::{build_column_reference, run_blocking_operator};
use crate::{
    batches::{BatchStream, build_batch, copy_batch, list_columns},
    errors::translate_datafusion_error,
    resources::RunContext,
};

/// Each ignores NULL.
#[derive(Clone, Copy)]
pub enum Reduction {
    Count,
    /// Of a decimal that has enough digits for the sum.
    Sum,
    Min,
    Max,
}

fn build_function(
    reduction: Reduction,
    column: usize,
    schema: &SchemaRef,
) -> datafusion_common::Result<AggregateFunctionExpr> {
    let function = match reduction {
        Reduction::Count => count_udaf(),
        Reduction::Sum => sum_udaf(),
        Reduction::Min => min_udaf(),
        Reduction::Max => max_udaf(),
    };
    let alias = format!("{}({column})", function.name());
    AggregateExprBuilder::new(function, vec![build_column_reference(column)])
        .schema(schema.clone())
        .alias(alias)
        .build()
}

/// Returns one row for each key, with the key's columns and then the reductions. It has consumed `input` by then.
pub async fn aggregate_groups(
    context: &RunContext,
    input: BatchStream,
    key_columns: &[usize],
    reductions: &[(Reduction, usize)],
) -> Result<BatchStream> {
    // The operator needs distinct names, and a column can be several keys.
    let columns: Vec<usize> = key_columns.iter().copied().chain(reductions.iter().map(|(_, column)| *column)).collect();
    let input = input.try_filter(|batch| std::future::ready(batch.num_rows() > 0));
    let mut input =
        input.map(move |batch| batch.and_then(|batch| build_batch(list_columns(&batch, &columns)?, batch.num_rows())));
    let Some(first_batch) = input.try_next().await? else { return Ok(stream::empty().boxed()) };
    let (input, schema) = (stream::iter([Ok(first_batch.clone())]).chain(input).boxed(), first_batch.schema());
    let groups = run_blocking_operator(context, (&first_batch, input), |source| {
        let keys = (0..key_columns.len()).map(|index| (build_column_reference(index), index.to_string())).collect();
        let functions = (key_columns.len()..).zip(reductions);
        let functions =
            functions.map(|(column, (reduction, _))| build_function(*reduction, column, &schema).map(Arc::new));
        let (functions, filters) = (functions.collect::<Result<_, _>>()?, vec![None; reductions.len()]);
        let keys = PhysicalGroupBy::new_single(keys);
        Ok(Arc::new(AggregateExec::try_new(AggregateMode::Single, keys, functions, filters, source, schema.clone())?))
    });
    Ok(groups.await?.map(|batch| copy_batch(&batch?)).boxed())
}

/// One reduction over all rows.
pub struct TotalAccumulator(Box<dyn Accumulator>);

impl TotalAccumulator {
    pub fn new(reduction: Reduction, ty: &ArrowType) -> Result<Self> {
        let function = build_function(reduction, 0, build_batch(vec![new_empty_array(ty)], 0)?.schema_ref());
        function.and_then(|function| function.create_accumulator()).map(Self).map_err(translate_datafusion_error)
    }

    pub fn add_values(&mut self, values: ArrayRef) -> Result<()> {
        self.0.update_batch(&[values]).map_err(translate_datafusion_error)
    }

    /// Returns an array of one row.
    pub fn compute_total(&mut self) -> Result<ArrayRef> {
        self.0.evaluate().and_then(|total| total.to_array()).map_err(translate_datafusion_error)
    }
}
