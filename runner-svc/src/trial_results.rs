//! The results of a preview and of a flow's tests.

use rulebound_store::Run;

/// What a full run would do.
#[derive(Default)]
pub struct Preview {
    /// The counts and checks that the run would have, and its error if it would fail.
    pub run: Run,
    pub rejections: Vec<Rejection>,
    pub changes: Vec<RowChange>,
}

/// The rows that fail one step for one cause.
pub struct Rejection {
    pub step: String,
    pub column: String,
    pub cause: String,
    pub effect: String,
    pub rows: u64,
    /// Source rows as JSON, without the columns that feed a mask.
    pub samples: Vec<String>,
}

/// A target row, before and after.
#[derive(Clone)]
pub struct RowChange {
    /// `insert`, `update` or `delete`.
    pub kind: String,
    pub cells: Vec<CellChange>,
}

/// `before` or `after` is `None` if the value is NULL or the row does not exist.
#[derive(Clone, Default)]
pub struct CellChange {
    pub column: String,
    pub before: Option<String>,
    pub after: Option<String>,
    pub changed: bool,
}

#[derive(Default)]
pub struct TestResult {
    pub name: String,
    pub rule: String,
    pub passed: bool,
    /// Differences other than in rows.
    pub problems: Vec<String>,
    /// From the expected rows to the actual ones: a `delete` is missing, and an `insert` is unexpected.
    pub changes: Vec<RowChange>,
}
