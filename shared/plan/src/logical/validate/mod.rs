//! Checks a logical plan against its rule's contract, independently of the compiler that built it.
//!
//! It never compares a plan with one that this release would generate, so stored plans outlive changes to the compiler.

mod accounting;
mod expressions;
mod operators;
mod schema;

use rulebound_core::{
    Result,
    limits::{MAX_LOOKUPS, MAX_STEPS},
};

use super::LogicalPlan;
use crate::documents::{Contract, Plan};

/// Returns the validator's error with a formatted detail, unless a condition holds.
macro_rules! require {
    ($condition:expr, $($detail:tt)+) => {
        if !$condition {
            return Err($crate::logical::build_invalid_plan_error(format_args!($($detail)+)));
        }
    };
}
use require;

/// A node for each step, and the implicit ones: three for each input, and a window filter.
const MAX_NODES: usize = MAX_STEPS + 3 * (MAX_LOOKUPS + 1) + 1;

/// Checks structure, types, operand counts, declared columns, masks and limits, and that the plan's accounting
/// follows its logical plan. A plan of format 1 has only SQL, and passes.
pub fn validate_plan(plan: &Plan, contract: &Contract) -> Result<()> {
    let Some(logical) = &plan.logical else {
        require!(plan.is_format_1(), "profile `{}` requires one", plan.profile);
        return Ok(());
    };
    validate_size(logical)?;
    operators::validate_operators(logical, contract)?;
    accounting::validate_accounting(logical, &plan.body)
}

fn validate_size(logical: &LogicalPlan) -> Result<()> {
    let count = logical.nodes.len().max(logical.steps.len());
    require!(count <= MAX_NODES, "it has {count} nodes or steps, and the limit is {MAX_NODES}");
    Ok(())
}
