//! A run: the executor's progress, the store's `runs.report` and the ledger's `report`.
//!
//! Its JSON is a storage format, and not proto3 JSON: `state` and `commit` are integers, and a missing field has its
//! default. An enum value that a newer release wrote reads as `Unspecified`, so that a rolling upgrade can list runs.

use rulebound_core::{Error, Reason, keywords, time};
use rulebound_plan::documents::Backend;
use serde::{Deserialize, Serialize};

/// One execution of a plan.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Run {
    #[serde(rename = "id")]
    pub id: String,
    #[serde(rename = "deployment")]
    pub deployment: String,
    #[serde(rename = "rule")]
    pub rule: String,
    #[serde(rename = "request_id")]
    pub request_id: String,
    /// Empty for a dispatch that failed because the rule has no published plan.
    #[serde(rename = "plan_hash")]
    pub plan_hash: String,
    #[serde(rename = "publication")]
    pub publication: u32,
    #[serde(rename = "caller")]
    pub caller: String,
    #[serde(rename = "state")]
    pub state: RunState,
    #[serde(rename = "phase")]
    pub phase: RunPhase,
    #[serde(rename = "commit")]
    pub commit: CommitState,
    #[serde(rename = "counts")]
    pub counts: Option<Counts>,
    #[serde(rename = "steps")]
    pub steps: Vec<StepCounts>,
    #[serde(rename = "checks")]
    pub checks: Vec<CheckResult>,
    #[serde(rename = "error")]
    pub error: Option<RunError>,
    /// RFC 3339, in UTC.
    #[serde(rename = "started_at")]
    pub started_at: String,
    /// RFC 3339, in UTC. Empty while the run is in progress.
    #[serde(rename = "ended_at")]
    pub ended_at: String,
    /// Whether it read only the changed groups of its source. Its counts then cover only those rows.
    #[serde(rename = "incremental")]
    pub incremental: bool,
    /// Why an incremental rule read its whole source. Empty if it did not.
    #[serde(rename = "full_because")]
    pub full_because: String,
    #[serde(rename = "backend", default = "get_format_1_backend")]
    pub backend: RunBackend,
    /// Rows read so far from all inputs.
    #[serde(rename = "rows_read")]
    pub rows_read: u64,
    /// Rows sent so far to the target.
    #[serde(rename = "rows_written")]
    pub rows_written: u64,
    /// The database's estimate of the rows to read. 0 if unknown.
    #[serde(rename = "rows_estimated")]
    pub rows_estimated: u64,
}

/// Releases that stored no backend had only this one.
fn get_format_1_backend() -> RunBackend {
    RunBackend::Pushdown
}

impl Run {
    /// Whether the run has ended and its commit state is known. A final run never changes.
    pub fn is_final(&self) -> bool {
        self.state != RunState::Running && self.commit != CommitState::Unknown
    }

    /// Whether a repeat of its request id must execute the plan again.
    pub fn allows_retry(&self) -> bool {
        self.is_final() && self.state != RunState::Succeeded
    }

    pub fn end(&mut self, state: RunState, commit: CommitState) {
        (self.state, self.commit, self.phase) = (state, commit, RunPhase::Ended);
        self.ended_at = time::format_rfc3339(time::get_current_microseconds());
    }

    /// Ends a run that is not known to have committed, and zeroes its write counts.
    pub fn fail(&mut self, error: &Error) {
        let state = if error.reason.is_cancellation() { RunState::Cancelled } else { RunState::Failed };
        let is_in_doubt = error.reason == Reason::CommitUnknown;
        self.end(state, if is_in_doubt { CommitState::Unknown } else { CommitState::NotCommitted });
        self.error = Some(error.into());
        self.counts = self.counts.map(|counts| Counts {
            rows_inserted: 0,
            rows_updated: 0,
            rows_deleted: 0,
            rows_quarantined: 0,
            rows_unchanged: 0,
            ..counts
        });
    }

    pub fn get_error(&self) -> Option<Error> {
        let RunError { reason, message, retryable } = self.error.as_ref()?;
        Some(Reason::from_name(reason, *retryable).unwrap_or(Reason::Internal).with_message(message))
    }
}

/// Declares an enum that is stored as an integer, with `Unspecified` as 0.
macro_rules! integer_enum {
    ($(#[$meta:meta])* $type:ident { $($(#[$doc:meta])* $variant:ident = $number:literal $name:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(from = "i32", into = "i32")]
        pub enum $type {
            #[default]
            Unspecified,
            $($(#[$doc])* $variant,)*
        }

        impl $type {
            pub fn as_str(self) -> &'static str {
                match self { Self::Unspecified => "unspecified", $(Self::$variant => $name,)* }
            }
        }

        impl From<i32> for $type {
            fn from(number: i32) -> Self {
                match number { $($number => Self::$variant,)* _ => Self::Unspecified }
            }
        }

        impl From<$type> for i32 {
            fn from(value: $type) -> Self {
                match value { $type::Unspecified => 0, $($type::$variant => $number,)* }
            }
        }
    };
}

integer_enum! {
    RunState {
        Running = 1 "running",
        Succeeded = 2 "succeeded",
        Failed = 3 "failed",
        Cancelled = 4 "cancelled",
    }
}

integer_enum! {
    /// `Unspecified` until the run ends.
    CommitState {
        Committed = 1 "committed",
        NotCommitted = 2 "not_committed",
        /// The commit is in doubt until the datasource's ledger can be read.
        Unknown = 3 "unknown",
    }
}

keywords! {
    #[derive(Default)]
    pub enum RunPhase {
        Starting = "starting",
        Locking = "locking",
        Reading = "reading",
        Quarantining = "quarantining",
        Writing = "writing",
        Committing = "committing",
        Ended = "ended",
        #[default]
        #[serde(other)]
        Unspecified = "",
    }
}

keywords! {
    /// `Unspecified` for a dispatch that failed before a run started.
    #[derive(Default)]
    pub enum RunBackend {
        Arrow = "arrow",
        Pushdown = "pushdown",
        #[default]
        #[serde(other)]
        Unspecified = "",
    }
}

impl From<Backend> for RunBackend {
    fn from(backend: Backend) -> Self {
        match backend {
            Backend::Arrow => Self::Arrow,
            Backend::Pushdown => Self::Pushdown,
        }
    }
}

keywords! {
    #[derive(Default)]
    pub enum Verdict {
        Passed = "passed",
        Warned = "warned",
        Failed = "failed",
        #[default]
        #[serde(other)]
        Unspecified = "",
    }
}

/// In a committed run, `rows_in = rows_filtered + rows_rejected + rows_deduplicated + rows_merged + rows_out` and
/// `rows_out = rows_inserted + rows_updated + rows_unchanged`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    #[serde(rename = "rows_in")]
    pub rows_in: u64,
    #[serde(rename = "rows_filtered")]
    pub rows_filtered: u64,
    #[serde(rename = "rows_rejected")]
    pub rows_rejected: u64,
    #[serde(rename = "rows_deduplicated")]
    pub rows_deduplicated: u64,
    #[serde(rename = "rows_merged")]
    pub rows_merged: u64,
    #[serde(rename = "rows_out")]
    pub rows_out: u64,
    #[serde(rename = "rows_inserted")]
    pub rows_inserted: u64,
    #[serde(rename = "rows_updated")]
    pub rows_updated: u64,
    #[serde(rename = "rows_unchanged")]
    pub rows_unchanged: u64,
    /// A subset of `rows_rejected`.
    #[serde(rename = "rows_quarantined")]
    pub rows_quarantined: u64,
    #[serde(rename = "rows_warned")]
    pub rows_warned: u64,
    #[serde(rename = "rows_deleted")]
    pub rows_deleted: u64,
}

/// The row counts of one step.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct StepCounts {
    #[serde(rename = "name")]
    pub name: String,
    #[serde(rename = "kind")]
    pub kind: String,
    #[serde(rename = "rows_in")]
    pub rows_in: u64,
    #[serde(rename = "rows_out")]
    pub rows_out: u64,
    #[serde(rename = "rows_failed")]
    pub rows_failed: u64,
    #[serde(rename = "rows_warned")]
    pub rows_warned: u64,
}

/// The result of one check of a quality rule.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CheckResult {
    #[serde(rename = "name")]
    pub name: String,
    #[serde(rename = "kind")]
    pub kind: String,
    #[serde(rename = "verdict")]
    pub verdict: Verdict,
    /// A decimal number. Empty if the measure was NULL.
    #[serde(rename = "value")]
    pub value: String,
}

/// Why a run did not succeed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RunError {
    /// The name of a [`Reason`]. It is text because a newer release may have stored one that this release lacks.
    #[serde(rename = "reason")]
    pub reason: String,
    #[serde(rename = "message")]
    pub message: String,
    #[serde(rename = "retryable")]
    pub retryable: bool,
}

impl From<&Error> for RunError {
    fn from(Error { reason, message }: &Error) -> Self {
        Self { reason: reason.name().into(), message: message.clone(), retryable: reason.is_retryable() }
    }
}

#[cfg(test)]
mod tests {
    use rulebound_plan::documents::to_canonical_json;

    use super::*;

    type TestResult = Result<(), Box<dyn std::error::Error>>;

    const STORED_RUN: &str = concat!(
        r#"{"backend":"arrow","#,
        r#""caller":"ann","checks":[{"kind":"count","name":"c","value":"1.5","verdict":"warned"}],"commit":2,"#,
        r#""counts":{"rows_deduplicated":4,"rows_deleted":12,"rows_filtered":2,"rows_in":1,"rows_inserted":7,"#,
        r#""rows_merged":5,"rows_out":6,"rows_quarantined":10,"rows_rejected":3,"rows_unchanged":9,"rows_updated":8,"#,
        r#""rows_warned":11},"deployment":"d","ended_at":"e","#,
        r#""error":{"message":"m","reason":"CONFLICT","retryable":true},"full_because":"f","id":"i","#,
        r#""incremental":true,"phase":"ended","plan_hash":"p","publication":3,"request_id":"q","#,
        r#""rows_estimated":15,"rows_read":13,"rows_written":14,"rule":"r","started_at":"s","state":3,"#,
        r#""steps":[{"kind":"cast","name":"n","rows_failed":3,"rows_in":1,"rows_out":2,"rows_warned":4}]}"#,
    );

    #[test]
    fn stored_json_is_pinned() -> TestResult {
        let run = Run {
            id: "i".into(),
            deployment: "d".into(),
            rule: "r".into(),
            request_id: "q".into(),
            plan_hash: "p".into(),
            publication: 3,
            caller: "ann".into(),
            state: RunState::Failed,
            phase: RunPhase::Ended,
            commit: CommitState::NotCommitted,
            counts: Some(Counts {
                rows_in: 1,
                rows_filtered: 2,
                rows_rejected: 3,
                rows_deduplicated: 4,
                rows_merged: 5,
                rows_out: 6,
                rows_inserted: 7,
                rows_updated: 8,
                rows_unchanged: 9,
                rows_quarantined: 10,
                rows_warned: 11,
                rows_deleted: 12,
            }),
            steps: vec![StepCounts {
                name: "n".into(),
                kind: "cast".into(),
                rows_in: 1,
                rows_out: 2,
                rows_failed: 3,
                rows_warned: 4,
            }],
            checks: vec![CheckResult {
                name: "c".into(),
                kind: "count".into(),
                verdict: Verdict::Warned,
                value: "1.5".into(),
            }],
            error: Some((&Reason::Conflict.with_message("m")).into()),
            started_at: "s".into(),
            ended_at: "e".into(),
            incremental: true,
            full_because: "f".into(),
            backend: RunBackend::Arrow,
            rows_read: 13,
            rows_written: 14,
            rows_estimated: 15,
        };
        assert_eq!(to_canonical_json(&run)?, STORED_RUN);
        assert_eq!(serde_json::from_str::<Run>(STORED_RUN)?, run);
        Ok(())
    }

    #[test]
    fn missing_fields_have_defaults_and_defaults_are_stored() -> TestResult {
        let expected = concat!(
            r#"{"backend":"pushdown","#,
            r#""caller":"","checks":[],"commit":0,"counts":null,"deployment":"","ended_at":"","error":null,"#,
            r#""full_because":"","id":"","incremental":false,"phase":"","plan_hash":"","publication":0,"#,
            r#""request_id":"","rows_estimated":0,"rows_read":0,"rows_written":0,"#,
            r#""rule":"","started_at":"","state":0,"steps":[]}"#,
        );
        assert_eq!(to_canonical_json(&serde_json::from_str::<Run>("{}")?)?, expected);
        let run: Run = serde_json::from_str(r#"{"counts":{},"steps":[{}],"checks":[{}],"error":{}}"#)?;
        assert_eq!((run.counts, run.error), (Some(Counts::default()), Some(RunError::default())));
        assert_eq!((run.steps, run.checks), (vec![StepCounts::default()], vec![CheckResult::default()]));
        Ok(())
    }

    #[test]
    fn enum_values_are_pinned() -> TestResult {
        let states = [RunState::Running, RunState::Succeeded, RunState::Failed, RunState::Cancelled];
        let commits = [CommitState::Committed, CommitState::NotCommitted, CommitState::Unknown];
        assert_eq!(to_canonical_json(&(states, commits))?, "[[1,2,3,4],[1,2,3]]");
        let phases = r#"["starting","locking","reading","quarantining","writing","committing","ended",""]"#;
        assert_eq!(to_canonical_json(&RunPhase::ALL)?, phases);
        assert_eq!(to_canonical_json(&Verdict::ALL)?, r#"["passed","warned","failed",""]"#);
        Ok(())
    }

    #[test]
    fn values_from_a_newer_release_are_readable() -> TestResult {
        let run: Run =
            serde_json::from_str(r#"{"state":9,"commit":9,"phase":"spilling","backend":"gpu","region":"x"}"#)?;
        assert_eq!(run, Run::default());
        Ok(())
    }
}
