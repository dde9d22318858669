//! The limits on how many rows a run may reject or delete.

use rulebound_core::{Result, bail, ensure};
use rulebound_plan::documents::{Output, Strategy, Threshold};

use crate::{
    backend::counters::{RejectedShare, RowCounters},
    execute::{format_count, target::WriteTarget},
};

/// A default limit is exceeded only past both this many rows and half of the total.
pub(super) const DEFAULT_ROW_LIMIT: u64 = 100;

fn exceeds_default_limit(row_count: u64, total: u64) -> bool {
    row_count > DEFAULT_ROW_LIMIT && row_count > total / 2
}

fn describe_limit(limit: Option<&Threshold>) -> String {
    limit.map_or(format!("by default half, or {DEFAULT_ROW_LIMIT} rows if that is more"), ToString::to_string)
}

pub(super) fn exceeds_max_rejected(output: &Output, RejectedShare { rejected, total }: RejectedShare) -> bool {
    match &output.max_rejected {
        Some(limit) => limit.resolve_for_row_count(total) < rejected,
        None => exceeds_default_limit(rejected, total),
    }
}

fn exceeds_max_deleted(output: &Output, removed: u64, total: u64) -> bool {
    match &output.max_deleted {
        Some(limit) => limit.resolve_for_row_count(total) < removed,
        None => !output.allow_empty && exceeds_default_limit(removed, total),
    }
}

/// The rejections of source rows that `max_rejected` applies to. A count includes the rows outside the window.
pub(super) fn get_limited_share(counters: &RowCounters, output: &Output) -> RejectedShare {
    match (&output.max_rejected, counters.list_rejected_shares(None).first()) {
        (Some(Threshold::Percent(_)) | None, Some(share)) => *share,
        (Some(Threshold::Number(_)), _) | (_, None) => {
            RejectedShare { rejected: counters.get_totals().rows_rejected, total: counters.count_all_source_rows() }
        }
    }
}

pub fn check_rejected_rows(counters: &RowCounters, output: &Output) -> Result<()> {
    let limit = output.max_rejected.as_ref();
    let describe = |RejectedShare { rejected, total }: RejectedShare, location: &str| {
        format!(
            "{rejected} of {}{location} were rejected, and `max_rejected` is {}; nothing was written. \
             Correct the rows, or increase `max_rejected`",
            format_count(total, "row"),
            describe_limit(limit)
        )
    };
    let shares = match limit {
        Some(Threshold::Number(_)) => vec![get_limited_share(counters, output)],
        Some(Threshold::Percent(_)) | None => counters.list_rejected_shares(None),
    };
    if let Some(share) = shares.into_iter().find(|share| exceeds_max_rejected(output, *share)) {
        bail!(TooManyRejected, "{}", describe(share, ""));
    }
    // Without most of its rows, an optional lookup would overwrite values with NULL. `max_rejected` is meant for the
    // source, so here it can only loosen the default.
    let is_excessive = |share: &RejectedShare| {
        exceeds_default_limit(share.rejected, share.total) && exceeds_max_rejected(output, *share)
    };
    for lookup in counters.list_lookups() {
        if let Some(share) = counters.list_rejected_shares(Some(lookup)).into_iter().find(is_excessive) {
            bail!(
                TooManyRejected,
                "{}",
                describe(share, &format!(" in the dataset of `{}`", counters.get_step_name(lookup)))
            );
        }
    }
    Ok(())
}

/// `scope_row_count` is the number of target rows that the result replaces.
pub(super) fn check_empty_result(counters: &RowCounters, target: &WriteTarget, scope_row_count: u64) -> Result<()> {
    if counters.get_totals().rows_out > 0 || scope_row_count == 0 {
        return Ok(());
    }
    let (relation, strategy, scope) =
        (target.relation, target.writer.get_strategy(), format_count(scope_row_count, "row"));
    let rejected = counters.count_rejections_affecting_result();
    ensure!(
        rejected == 0,
        EmptyResult,
        "the result is empty after rejecting {}, and `{strategy}` would delete {scope} of `{relation}`; nothing was \
         written. Correct or filter the rejected rows",
        format_count(rejected, "row")
    );
    ensure!(
        strategy != Strategy::Replace || target.rule.output.allow_empty,
        EmptyResult,
        "the result is empty, and `replace` would empty `{relation}` of its {scope}; `allow_empty: true` allows that"
    );
    Ok(())
}

pub(super) fn check_scope_deletion(target: &WriteTarget, result_row_count: u64, scope_row_count: u64) -> Result<()> {
    // A scope that grows loses no rows on balance.
    let (output, removed) = (target.rule.output, scope_row_count.saturating_sub(result_row_count));
    ensure!(
        !exceeds_max_deleted(output, removed, scope_row_count),
        TooManyDeleted,
        "the run would remove {removed} of the {} in scope in `{}`, and `max_deleted` is {}; nothing was \
         written. If that is intended, run once with `--allow-deletes`, or increase `max_deleted`",
        format_count(scope_row_count, "row"),
        target.relation,
        describe_limit(output.max_deleted.as_ref())
    );
    Ok(())
}

/// Checks one partition of `partition: {by}`. `max_deleted` is meant for the whole scope, so here it can only loosen
/// the default.
pub(super) fn check_partition_deletion(target: &WriteTarget, removed: u64, total: u64) -> Result<()> {
    let output = target.rule.output;
    ensure!(
        !(exceeds_default_limit(removed, total) && exceeds_max_deleted(output, removed, total)),
        TooManyDeleted,
        "the run would remove {removed} of the {total} rows of one partition of `{}`, and `max_deleted` is {}; \
         nothing was written. If that is intended, run once with `--allow-deletes`, or increase `max_deleted`",
        target.relation,
        describe_limit(output.max_deleted.as_ref())
    );
    Ok(())
}
