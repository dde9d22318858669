//! Rule versions and releases: the content of a flow, with no physical names.

use std::{collections::BTreeSet, fmt, str::FromStr};

use bigdecimal::BigDecimal;
use rulebound_core::{
    keywords,
    names::{Label, Name},
    types::DataType,
    value,
};
use serde::{Deserialize, Serialize};

use super::{Document, Id, Kind};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RuleVersion {
    pub flow: Label,
    pub rule: Label,
    /// A flow with only this rule, as JSON. It does not depend on the formatting of the file.
    pub definition: String,
    pub contract: Contract,
}

/// The inputs, parameters and output of a rule. Its plans are verified against it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Contract {
    pub source: Dataset,
    /// One for each `lookup` step or `references` check, in order.
    pub lookups: Vec<Dataset>,
    pub parameters: Vec<Parameter>,
    /// A quality rule has none.
    pub output: Option<Output>,
    /// The dataset columns whose values reach a mask. They are never displayed or quarantined.
    pub masked: BTreeSet<(Label, Name)>,
}

impl Contract {
    pub fn list_inputs(&self) -> impl Iterator<Item = &Dataset> {
        std::iter::once(&self.source).chain(&self.lookups)
    }

    pub fn get_incremental(&self) -> Option<&Incremental> {
        self.output.as_ref()?.incremental.as_ref()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Dataset {
    pub name: Label,
    pub columns: Vec<Field>,
    pub key: Vec<Name>,
}

impl Dataset {
    pub fn find_column_index(&self, column: &Name) -> Option<usize> {
        self.columns.iter().position(|field| field.name == *column)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Field {
    pub name: Name,
    #[serde(rename = "type")]
    pub ty: DataType,
    pub not_null: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Parameter {
    pub name: Label,
    #[serde(rename = "type")]
    pub ty: DataType,
    /// In canonical form.
    pub default: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Output {
    pub dataset: Dataset,
    pub strategy: Strategy,
    pub partition: Option<Partition>,
    pub allow_empty: bool,
    pub max_rejected: Option<Threshold>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_deleted: Option<Threshold>,
    pub quarantines: bool,
    pub incremental: Option<Incremental>,
    /// One for each of the dataset's columns.
    pub lineage: Vec<Lineage>,
}

impl Output {
    /// The columns that select the part of the target that a run replaces.
    pub fn list_partition_columns(&self) -> &[Name] {
        match &self.partition {
            Some(Partition::InBatch(columns)) => columns,
            Some(Partition::Window { column, .. }) => std::slice::from_ref(column),
            None => &[],
        }
    }
}

/// How a run finds the source's rows that changed since the last.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum Incremental {
    /// By the transaction that wrote them.
    #[serde(rename = "changes")]
    Changes,
    /// `lookback` is a whole number: of microseconds, unless the column is an integer.
    #[serde(rename = "cursor")]
    Cursor { column: Field, lookback: String },
}

/// The inputs from which a column is derived.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lineage {
    /// Columns of datasets.
    pub inputs: BTreeSet<(Label, Name)>,
    /// No step changes it.
    pub is_copy: bool,
    /// The inputs that reach it through a mask, and in no other way.
    pub masked: BTreeSet<(Label, Name)>,
}

keywords! {
    pub enum Strategy {
        Upsert = "upsert",
        DeduplicationKey = "deduplication_key",
        PartitionReplace = "partition_replace",
        Replace = "replace",
    }
}

impl Strategy {
    pub fn can_delete(self) -> bool {
        match self {
            Self::PartitionReplace | Self::Replace => true,
            Self::Upsert | Self::DeduplicationKey => false,
        }
    }
}

/// The part of the target that `partition_replace` makes equal to the result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum Partition {
    /// Rows that share these columns' values with some row of the result.
    #[serde(rename = "in_batch")]
    InBatch(Vec<Name>),
    /// Rows from one parameter up to, but not including, another.
    #[serde(rename = "window")]
    Window { column: Name, from: Label, to: Label },
}

/// An absolute number, or a percentage of a row count.
#[derive(Clone, Debug, PartialEq)]
pub enum Threshold {
    Number(BigDecimal),
    Percent(BigDecimal),
}

impl Threshold {
    pub fn resolve_for_row_count(&self, row_count: u64) -> BigDecimal {
        match self {
            Self::Number(number) => number.clone(),
            Self::Percent(percent) => percent * BigDecimal::new(row_count.into(), 2),
        }
    }
}

impl FromStr for Threshold {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = |text: &str| {
            let exact = value::canonicalize(text.trim(), DataType::Decimal { precision: 65, scale: 20 }).ok()?;
            exact.parse::<BigDecimal>().ok().map(|number| number.normalized())
        };
        match text.strip_suffix('%') {
            Some(percent) => number(percent)
                .filter(|percent| (BigDecimal::from(0)..=100.into()).contains(percent))
                .map(Self::Percent),
            None => number(text).map(Self::Number),
        }
        .ok_or_else(|| format!("`{text}` is neither a number such as `100` nor a share such as `2.5%`"))
    }
}

impl fmt::Display for Threshold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => f.write_str(&number.to_plain_string()),
            Self::Percent(percent) => write!(f, "{}%", percent.to_plain_string()),
        }
    }
}

rulebound_core::serde_as_text!(Threshold);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Release {
    pub flow: Label,
    /// In dependency order.
    pub rules: Vec<ReleasedRule>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReleasedRule {
    pub name: Label,
    pub version: Id,
    pub depends_on: Vec<Label>,
}

impl Document for RuleVersion {
    const KIND: Kind = Kind::RuleVersion;

    fn get_owner(&self) -> &Label {
        &self.flow
    }

    fn list_datasources(&self) -> Vec<Label> {
        Vec::new()
    }
}

impl Document for Release {
    const KIND: Kind = Kind::Release;

    fn get_owner(&self) -> &Label {
        &self.flow
    }

    fn list_datasources(&self) -> Vec<Label> {
        Vec::new()
    }
}
