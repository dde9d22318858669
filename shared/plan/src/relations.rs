//! One value for each relation of a plan, by its role.

use rulebound_core::{Reason, Result};

use crate::{InputIndex, documents::Contract};

#[derive(Clone, Debug, PartialEq)]
pub struct PlanRelations<T> {
    pub source: T,
    pub lookups: Vec<T>,
    /// None in a quality rule.
    pub target: Option<T>,
    pub quarantine: Option<T>,
}

impl<T> PlanRelations<T> {
    /// `values` must be in the stored order, that of [`Contract::list_required_bindings`].
    pub fn from_stored_order(contract: &Contract, values: impl IntoIterator<Item = T>) -> Result<Self> {
        let values: Vec<T> = values.into_iter().collect();
        let (actual, expected) = (values.len(), contract.list_required_bindings().len());
        let mut values = values.into_iter();
        let source = values.next().filter(|_| actual == expected).ok_or_else(|| {
            Reason::AttestationMismatch
                .with_message(format!("the plan has {actual} relations, and its rule version requires {expected}"))
        })?;
        let lookups = values.by_ref().take(contract.lookups.len()).collect();
        Ok(Self { source, lookups, target: values.next(), quarantine: values.next() })
    }

    pub fn get_input(&self, index: InputIndex) -> Option<&T> {
        self.list_inputs().nth(index.as_usize())
    }

    pub fn list_inputs(&self) -> impl Iterator<Item = &T> {
        std::iter::once(&self.source).chain(&self.lookups)
    }

    /// In the stored order.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.list_inputs().chain(&self.target).chain(&self.quarantine)
    }
}
