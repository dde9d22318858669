//! Builds the physical plan of a run, from its verified plan and its arguments.

use std::sync::Arc;

use rulebound_arrow::{InputOptions, MeasurePlan, PlanOptions, RulePlan};
use rulebound_core::Result;
use rulebound_kernels::Arguments;
use rulebound_plan::{
    StageIndex,
    documents::{Effect, Storage},
    logical::{LogicalPlan, build_invalid_plan_error},
};
use rulebound_sql::program::{ArrowProgram, InputProgram};

use crate::{execute::Execution, masks::MaskKeys, verify::WriteRule};

pub(super) fn build_kernel_arguments(execution: &Execution<'_>) -> Arguments {
    let masking_key = execution.arguments.mask_keys.as_ref().map(MaskKeys::get_masking_key).cloned();
    Arguments { parameters: execution.arguments.parameters.clone(), masking_key }
}

fn get_logical_plan<'a>(execution: &Execution<'a>) -> Result<&'a LogicalPlan> {
    execution.plan.logical.as_ref().ok_or_else(|| build_invalid_plan_error("`arrow` requires one"))
}

pub fn build_measure_plan(execution: &Execution<'_>) -> Result<Arc<MeasurePlan>> {
    MeasurePlan::build(get_logical_plan(execution)?, &build_kernel_arguments(execution)).map(Arc::new)
}

/// The rows with `retained_outcomes` keep their `source_row`, as failed rows do.
pub fn build_rule_plan(
    execution: &Execution<'_>,
    (rule, program): (WriteRule, &ArrowProgram),
    retained_outcomes: Vec<(StageIndex, u32)>,
) -> Result<Arc<RulePlan>> {
    let (plan, contract) = (execution.plan, execution.plan.get_contract());
    let inputs = program.inputs.iter().zip(contract.list_inputs()).map(|(input, dataset)| {
        let InputProgram { has_own_session, scan, .. } = input;
        let columns = dataset.columns.iter().zip(&scan.columns);
        let scaled_integers =
            columns.filter(|(_, column)| column.ty.is_integer() && column.storage == Storage::UnboundedDecimal);
        InputOptions {
            is_imported: *has_own_session,
            scaled_integer_columns: scaled_integers.map(|(field, _)| field.name.clone()).collect(),
        }
    });
    let options = PlanOptions {
        logical: get_logical_plan(execution)?,
        pipeline: rule.pipeline,
        contract,
        arguments: &build_kernel_arguments(execution),
        dialect: plan.datasource.dialect,
        inputs: inputs.collect(),
        retained_effects: if plan.is_trial() {
            &[Effect::Quarantine, Effect::Reject, Effect::Fail]
        } else {
            &[Effect::Quarantine]
        },
        retained_outcomes,
        has_groups: contract.get_incremental().is_some(),
    };
    RulePlan::build(&options).map(Arc::new)
}
