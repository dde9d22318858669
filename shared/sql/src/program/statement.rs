//! One statement of a program. Only this crate can create or extend one.

use rulebound_core::{Dialect, types::DataType};
use rulebound_plan::{InputIndex, Param, Sql, StageIndex};

use super::build_cast;
use crate::syntax::get_syntax;

#[derive(Clone, Debug, PartialEq)]
pub struct Statement {
    purpose: Purpose,
    sql: Sql,
}

/// Labels a statement in traces, `explain` and error messages. Control flow does not depend on it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Purpose {
    Measure,
    FillStage(StageIndex),
    CreateStage(StageIndex),
    Export(StageIndex),
    Scan(InputIndex),
    CreateTable,
    LoadTable,
    ReadSourceState,
    ExportChanged,
    ExportUnchanged,
    ChecksumSource,
    ChecksumGroups,
    FindHighWatermark,
    HashLookup(StageIndex),
    CountOutcomes(StageIndex),
    CountDuplicates(StageIndex),
    CountOutsideWindow(StageIndex),
    SampleRows,
    Quarantine(StageIndex),
    FindUnevaluated(StageIndex),
    ResolveQuarantine,
    ProbeQuarantine,
    ProbeTarget,
    ScanTarget,
    FindRemoved,
    FindChanges,
    CountScope,
    CountStaleMasks,
    Delete,
    Update,
    Insert,
    CountMismatches,
    ReadSentinels,
}

/// The privilege that a statement needs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Privilege {
    SelectInputs,
    /// Creating temporary tables, and reading the inputs.
    CreateStages,
    SelectQuarantine,
    WriteQuarantine,
    SelectTarget,
    DeleteTarget,
    UpdateTarget,
    InsertTarget,
}

impl Statement {
    pub(super) fn new(purpose: Purpose, sql: Sql) -> Self {
        Self { purpose, sql }
    }

    /// For `text` without parameters.
    pub(super) fn from_text(purpose: Purpose, text: String) -> Self {
        Self::new(purpose, Sql { text, params: Vec::new() })
    }

    /// `prefix` and `suffix` have no parameters.
    pub(super) fn enclose(self, prefix: &str, suffix: &str) -> Self {
        Self::new(self.purpose, Sql { text: format!("{prefix}{}{suffix}", self.sql.text), params: self.sql.params })
    }

    pub(super) fn with_limit(&self, row_count: u32) -> Self {
        self.clone().enclose("", &format!(" LIMIT {row_count}"))
    }

    pub fn get_sql(&self) -> &Sql {
        &self.sql
    }

    /// A variant that the database plans and authorizes, that creates the same temporary table, and that reads and
    /// writes no row.
    pub fn to_dry_run(&self) -> Self {
        if self.is_persistent_write() {
            self.clone().enclose("EXPLAIN ", "")
        } else if matches!(self.purpose, Purpose::CreateStage(_) | Purpose::CreateTable) {
            self.clone()
        } else {
            self.with_limit(0)
        }
    }

    /// Whether it changes a table that outlives the run.
    pub fn is_persistent_write(&self) -> bool {
        match self.get_privilege() {
            Privilege::WriteQuarantine
            | Privilege::DeleteTarget
            | Privilege::UpdateTarget
            | Privilege::InsertTarget => true,
            Privilege::SelectInputs
            | Privilege::CreateStages
            | Privilege::SelectQuarantine
            | Privilege::SelectTarget => false,
        }
    }

    pub fn get_privilege(&self) -> Privilege {
        use Purpose::*;
        match self.purpose {
            Measure | Export(_) | Scan(_) | ReadSourceState | ExportChanged | ExportUnchanged | ChecksumSource
            | ChecksumGroups => Privilege::SelectInputs,
            FillStage(_)
            | CreateStage(_)
            | CreateTable
            | LoadTable
            | HashLookup(_)
            | FindHighWatermark
            | CountOutcomes(_)
            | CountDuplicates(_)
            | CountOutsideWindow(_) => Privilege::CreateStages,
            FindUnevaluated(_) | ProbeQuarantine => Privilege::SelectQuarantine,
            Quarantine(_) | ResolveQuarantine => Privilege::WriteQuarantine,
            ProbeTarget | ScanTarget | FindRemoved | FindChanges | CountScope | CountStaleMasks | CountMismatches
            | ReadSentinels | SampleRows => Privilege::SelectTarget,
            Delete => Privilege::DeleteTarget,
            Update => Privilege::UpdateTarget,
            Insert => Privilege::InsertTarget,
        }
    }

    /// The name of its span in traces. Dashboards depend on these spellings.
    pub fn get_span_name(&self) -> String {
        let name = match self.purpose {
            Purpose::FillStage(stage) => return format!("Stage({stage})"),
            Purpose::CreateStage(stage) => return format!("Receive({stage})"),
            Purpose::Export(stage) => return format!("Export({stage})"),
            Purpose::HashLookup(stage) => return format!("Digest({stage})"),
            Purpose::CountOutcomes(stage) => return format!("CountOutcomes({stage})"),
            Purpose::CountDuplicates(stage) => return format!("CountDuplicates({stage})"),
            Purpose::CountOutsideWindow(stage) => return format!("CountOutsideWindow({stage})"),
            Purpose::Quarantine(stage) => return format!("Quarantine({stage})"),
            Purpose::FindUnevaluated(stage) => return format!("FindUnevaluated({stage})"),
            Purpose::Scan(input) => return format!("Scan({input})"),
            Purpose::CreateTable => "CreateTable",
            Purpose::LoadTable => "LoadTable",
            Purpose::ProbeQuarantine => "ProbeQuarantine",
            Purpose::ScanTarget => "ScanTarget",
            Purpose::Measure => "Measure",
            Purpose::ReadSourceState => "Survey",
            Purpose::ExportChanged => "ExportChanged",
            Purpose::ExportUnchanged => "ExportUnchanged",
            Purpose::ChecksumSource => "SumSource",
            Purpose::ChecksumGroups => "SumGroups",
            Purpose::FindHighWatermark => "FindMark",
            Purpose::SampleRows => "SampleRows",
            Purpose::ResolveQuarantine => "ResolveQuarantine",
            Purpose::ProbeTarget => "ProbeTarget",
            Purpose::FindRemoved => "FindRemoved",
            Purpose::FindChanges => "FindChanges",
            Purpose::CountScope => "CountScope",
            Purpose::CountStaleMasks => "CountStaleMasks",
            Purpose::Delete => "Delete",
            Purpose::Update => "Update",
            Purpose::Insert => "Insert",
            Purpose::CountMismatches => "CountMismatches",
            Purpose::ReadSentinels => "ReadSentinels",
        };
        name.into()
    }

    pub fn describe_purpose(&self) -> String {
        match self.purpose {
            Purpose::Measure => "measure the checks".into(),
            Purpose::FillStage(stage) => format!("fill stage {stage}"),
            Purpose::CreateStage(stage) => format!("create stage {stage}"),
            Purpose::Export(stage) => format!("read the rows of stage {stage}, in a separate session"),
            Purpose::Scan(input) => format!("read input {input}"),
            Purpose::CreateTable => "create a table for rows from the runner".into(),
            Purpose::LoadTable => "load rows from the runner".into(),
            Purpose::ProbeQuarantine => "check whether any quarantined row still fails".into(),
            Purpose::ScanTarget => "read the target".into(),
            Purpose::ReadSourceState => "read the oldest running transaction, and the source's storage identity".into(),
            Purpose::ExportChanged => "read the rows that changed".into(),
            Purpose::ExportUnchanged => {
                "read the other rows of their groups, if the checksum shows that there are any".into()
            }
            Purpose::ChecksumSource => "compute the checksum of the source's keys".into(),
            Purpose::ChecksumGroups => "compute each group's checksum, if the source's is still not as expected".into(),
            Purpose::FindHighWatermark => "find the new high watermark".into(),
            Purpose::HashLookup(stage) => format!("hash the lookup in stage {stage}"),
            Purpose::CountOutcomes(stage) => format!("count the outcomes in stage {stage}"),
            Purpose::CountDuplicates(stage) => format!("count the duplicate keys in stage {stage}"),
            Purpose::CountOutsideWindow(stage) => {
                format!("count the rows of stage {stage} outside the window, if any row was rejected")
            }
            Purpose::SampleRows => "sample rows for a preview or a test".into(),
            Purpose::Quarantine(stage) => format!("quarantine the failed rows of stage {stage}"),
            Purpose::FindUnevaluated(stage) => {
                format!("find the quarantined rows that a parameter filtered out of stage {stage}")
            }
            Purpose::ResolveQuarantine => "mark the quarantined rows that no longer fail".into(),
            Purpose::ProbeTarget => "check whether the target is empty".into(),
            Purpose::FindRemoved => "find the rows to delete".into(),
            Purpose::FindChanges => "find the rows that are new or changed".into(),
            Purpose::CountScope => "count the rows in scope, if any is to be deleted".into(),
            Purpose::CountStaleMasks => "count the rows that would keep values from before a change of masks".into(),
            Purpose::Delete => "delete".into(),
            Purpose::Update => "update".into(),
            Purpose::Insert => "insert".into(),
            Purpose::CountMismatches => "read back what was written".into(),
            Purpose::ReadSentinels => "read the rows that identify the target".into(),
        }
    }
}

/// Collects the parameters of one statement. They must be bound in the order of their placeholders.
pub(super) struct StatementBuilder {
    pub dialect: Dialect,
    params: Vec<Param>,
}

impl StatementBuilder {
    pub fn new(dialect: Dialect) -> Self {
        Self { dialect, params: Vec::new() }
    }

    /// Returns an expression of type text.
    pub fn bind_text(&mut self, param: Param) -> String {
        self.params.push(param);
        get_syntax(self.dialect).build_text_parameter(&self.dialect.format_placeholder(self.params.len()))
    }

    /// Casts through text, because MySQL may first parse a bound time as a date.
    pub fn bind_typed(&mut self, param: Param, ty: DataType) -> String {
        let text = build_cast(self.dialect, &self.bind_text(param), DataType::Text);
        build_cast(self.dialect, &text, ty)
    }

    pub fn finish(self, purpose: Purpose, text: String) -> Statement {
        Statement::new(purpose, Sql { text, params: self.params })
    }
}
