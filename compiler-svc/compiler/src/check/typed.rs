//! A rule after checking: every name is resolved and every expression typed, but no table is bound.

use rulebound_core::{names::Name, types::DataType};
use rulebound_plan::{
    documents::{Check, Contract},
    logical::{Direction, GroupKey, Measurement, OnFailure, Origins, TypedExpression},
};

pub struct CheckedRule {
    pub contract: Contract,
    pub on_misfit: OnFailure,
    pub body: RuleBody,
    /// Present exactly if the rule is incremental.
    pub group_key: Option<GroupKey>,
}

/// An index into [`Contract::lookups`].
pub type LookupIndex = usize;

pub enum RuleBody {
    Write(Vec<Step>),
    Check(Vec<(Check, Measurement<LookupIndex>)>),
}

pub struct Step {
    pub name: String,
    pub has_explicit_name: bool,
    pub kind: &'static str,
    pub on_failure: OnFailure,
    pub action: Action,
}

pub enum Action {
    Filter(TypedExpression),
    Assert(TypedExpression),
    /// In order. Each expression sees the earlier ones.
    Assign(Vec<(Name, TypedExpression)>),
    /// `order` is total: it ends with every other column.
    Deduplicate {
        by: Vec<(Name, DataType)>,
        order: Vec<(TypedExpression, Direction)>,
    },
    Lookup(Lookup),
    Aggregate {
        by: Vec<(Name, TypedExpression)>,
        measures: Vec<(Name, TypedExpression)>,
        origins: Vec<Origins>,
    },
}

pub struct Lookup {
    pub input: LookupIndex,
    pub steps: Vec<Step>,
    /// Each is a key of the rule's rows, then the matching key of the lookup's.
    pub key_pairs: Vec<(TypedExpression, TypedExpression)>,
    /// Each new column, with the lookup's column that it copies.
    pub take: Vec<(Name, TypedExpression)>,
    pub optional: bool,
}
