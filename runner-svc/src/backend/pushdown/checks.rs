//! Measures the checks of a quality rule with one query.

use rulebound_core::{Result, bail};
use rulebound_sql::program::MeasureQuery;

use crate::{backend::checks::CheckValues, execute::Execution};

pub async fn measure_checks(execution: &mut Execution<'_>, query: &MeasureQuery) -> Result<CheckValues> {
    let rows = execution.query_rows(&query.build_statement()).await?;
    execution.datasource.connector.check_warnings(execution.session).await?;
    let [row] = rows.as_slice() else { bail!(SqlRefused, "the plan's query does not return exactly one row") };
    Ok(CheckValues { row_count: row.parse_count(0)?, values: row.iter_values().skip(1).collect() })
}
