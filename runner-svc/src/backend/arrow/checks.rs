//! Measures the checks of a quality rule.

use rulebound_arrow::Measurements;
use rulebound_core::Result;
use rulebound_plan::InputIndex;
use rulebound_sql::program::ArrowProgram;
use rulebound_store::Run;
use tokio::sync::watch;

use super::{
    build_measure_plan,
    scans::{BatchSink, find_input, wait_for_task},
};
use crate::{backend::checks::CheckValues, execute::Execution};

pub async fn measure_checks(
    execution: &mut Execution<'_>,
    program: &ArrowProgram,
    progress: &watch::Sender<Run>,
) -> Result<CheckValues> {
    let (plan, context, now) =
        (build_measure_plan(execution)?, execution.context.clone(), execution.arguments.started_at);
    let mut sink =
        BatchSink::start(&context, |input| Measurements::scan_source(context.clone(), plan.clone(), now, input))?;
    sink.append_input(execution, find_input(program, InputIndex::SOURCE)?, progress, |_| ()).await?;
    let mut measurements = wait_for_task(execution.session, sink.end_input()).await?;
    for (check_index, input_index) in plan.list_references() {
        let mut sink = BatchSink::start(&context, |input| measurements.scan_reference(check_index, input))?;
        sink.append_input(execution, find_input(program, input_index)?, progress, |_| ()).await?;
        measurements = wait_for_task(execution.session, sink.end_input()).await?;
    }
    let row_count = measurements.row_count;
    let values = wait_for_task(execution.session, context.spawn_task(measurements.compute_values())?).await?;
    Ok(CheckValues { row_count, values })
}
