//! SQL as a plan stores it.

use rulebound_core::names::Label;
use serde::{Deserialize, Serialize};

/// A statement's text, and one parameter for each placeholder.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sql {
    pub text: String,
    pub params: Vec<Param>,
}

/// Every parameter is bound as text, and cast in the statement.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Param {
    #[serde(rename = "value")]
    Value(String),
    /// A run parameter.
    #[serde(rename = "named")]
    Named(Label),
    #[serde(rename = "run_id")]
    RunId,
    /// When the run began, in UTC.
    #[serde(rename = "now")]
    Now,
    /// Where an incremental run starts.
    #[serde(rename = "since")]
    Since,
    /// HMAC's padded keys, in hex, made from the runner's secret.
    #[serde(rename = "mask_inner_key")]
    MaskInnerKey,
    #[serde(rename = "mask_outer_key")]
    MaskOuterKey,
}
