//! Typed indexes into the lists of a plan. Each is stored as a plain number.

macro_rules! index_types {
    ($($(#[$doc:meta])* $type:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
        #[serde(transparent)]
        pub struct $type(pub u32);

        impl $type {
            /// An index past `u32::MAX` saturates, and then selects nothing: the limits keep every list far shorter.
            pub fn from_usize(index: usize) -> Self {
                Self(u32::try_from(index).unwrap_or(u32::MAX))
            }

            pub fn as_usize(self) -> usize {
                self.0 as usize
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

index_types! {
    /// A stage of a pipeline, and its query.
    StageIndex,
    /// A step of a rule, including the implicit `source`, `match` and `target` steps.
    StepIndex,
    /// An input of a rule: the source, then each lookup.
    InputIndex,
    /// A node of a logical plan.
    NodeIndex,
}

impl InputIndex {
    pub const SOURCE: Self = Self(0);

    pub fn from_lookup_index(lookup_index: usize) -> Self {
        Self::from_usize(lookup_index.saturating_add(1))
    }
}
