//! The arguments of a run, and their binding to the parameters of a statement.

use std::collections::BTreeMap;

use bigdecimal::BigDecimal;
use rulebound_core::{
    Reason, Result, ensure,
    names::{Label, format_names},
    time,
    value::canonicalize,
};
use rulebound_plan::{
    Param,
    documents::{Contract, Id, Partition, Plan},
    logical::LogicalPlan,
};
use rulebound_sql::program::Statement;
use uuid::Uuid;

use crate::masks::{MaskKeys, RunMasks};

/// Deliberately not `Debug`: it holds the masking key.
pub struct RunArguments {
    pub run_id: Uuid,
    pub started_at: i64,
    /// A missing parameter is bound as NULL, as in a preflight.
    pub parameters: BTreeMap<Label, String>,
    pub mask_keys: Option<MaskKeys>,
    /// Makes an incremental rule read its whole source.
    pub full: bool,
    /// Disables `max_deleted`.
    pub allow_deletes: bool,
    /// Makes the whole target equal to the result.
    pub rebuild: bool,
    /// The hashes under which the ledger has runs with the same parameters.
    pub parameter_hashes: Option<[Id; 2]>,
    pub masks: RunMasks,
}

/// Parses the `supplied` values as their declared types, and adds the defaults.
pub fn parse_parameters(contract: &Contract, supplied: &BTreeMap<String, String>) -> Result<BTreeMap<Label, String>> {
    let list_declared_names = || contract.parameters.iter().map(|parameter| &parameter.name);
    if let Some(unknown) =
        supplied.keys().filter(|name| !list_declared_names().any(|declared| **declared == ***name)).min()
    {
        let declared_names =
            if contract.parameters.is_empty() { "none".into() } else { format_names(list_declared_names()) };
        return Err(Reason::InvalidRequest
            .with_message(format!("the rule has no parameter `{unknown}`; it has {declared_names}")));
    }
    let values = contract.parameters.iter().map(|parameter| {
        let (name, ty) = (&parameter.name, parameter.ty);
        let value = match supplied.get(&**name) {
            Some(text) => canonicalize(text, ty).map_err(|message| format!("parameter `{name}`: {message}")),
            None => {
                parameter.default.clone().ok_or_else(|| format!("the rule needs the parameter `{name}`, of type {ty}"))
            }
        };
        value.map(|value| (name.clone(), value)).map_err(|message| Reason::InvalidRequest.with_message(message))
    });
    let values = values.collect::<Result<_>>()?;
    check_window(contract, &values).map(|()| values)
}

/// A window whose bounds are swapped selects nothing, and its run would succeed.
fn check_window(contract: &Contract, values: &BTreeMap<Label, String>) -> Result<()> {
    let partition = contract.output.as_ref().and_then(|output| output.partition.as_ref());
    let Some(Partition::Window { from, to, .. }) = partition else { return Ok(()) };
    let (Some(start), Some(end)) = (values.get(from), values.get(to)) else { return Ok(()) };
    let is_number = contract.parameters.iter().any(|parameter| parameter.name == *from && parameter.ty.is_number());
    // The canonical text of every other type sorts as its values do.
    let is_ordered = match is_number {
        true => start.parse::<BigDecimal>().ok() <= end.parse::<BigDecimal>().ok(),
        false => start <= end,
    };
    ensure!(is_ordered, InvalidRequest, "the window starts after its end: `{from}` is {start}, and `{to}` is {end}");
    Ok(())
}

impl RunArguments {
    /// Creates the arguments of a new run with no options.
    pub fn new(parameters: BTreeMap<Label, String>, mask_keys: Option<MaskKeys>) -> Self {
        Self {
            run_id: Uuid::now_v7(),
            started_at: time::get_current_microseconds(),
            parameters,
            mask_keys,
            full: false,
            allow_deletes: false,
            rebuild: false,
            parameter_hashes: None,
            masks: RunMasks::default(),
        }
    }

    /// A hash of every argument that can change a result row of `plan`. Checkpoints store it.
    pub fn compute_hash(&self, plan: &Plan) -> Result<Id> {
        let uses_mask_keys = plan.logical.as_ref().is_some_and(LogicalPlan::uses_masking_key)
            || plan.queries.iter().any(|query| query.params.contains(&Param::MaskInnerKey));
        let mask_keys = self.mask_keys.as_ref().filter(|_| uses_mask_keys).map(MaskKeys::get_padded_keys);
        Id::hash_json(&(&self.parameters, mask_keys))
    }

    /// Returns a value for each placeholder of `statement`. `since` is where an incremental read starts.
    pub fn bind_parameters(&self, statement: &Statement, since: Option<&str>) -> Result<Vec<Option<String>>> {
        let get_padded_keys = || {
            self.mask_keys.as_ref().map(MaskKeys::get_padded_keys).ok_or_else(|| {
                Reason::InvalidConfig
                    .with_message("`method: hash` needs a secret that never changes: set `masking.secret_env` or `masking.secret_file` in the runner's configuration")
            })
        };
        let get_value = |param: &Param| {
            Ok(match param {
                Param::Value(text) => Some(text.clone()),
                Param::Named(name) => self.parameters.get(name).cloned(),
                Param::RunId => Some(self.run_id.to_string()),
                Param::Now => Some(time::format_utc(self.started_at)),
                Param::Since => since.map(Into::into),
                Param::MaskInnerKey => Some(get_padded_keys()?.0.to_owned()),
                Param::MaskOuterKey => Some(get_padded_keys()?.1.to_owned()),
            })
        };
        statement.get_sql().params.iter().map(get_value).collect()
    }
}
