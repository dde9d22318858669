//! Methods of the run message, for clients.

use rulebound_core::{Error, Reason, time};

use crate::proto::{Commit, Run, RunError, RunState};

impl From<&Error> for RunError {
    fn from(Error { reason, message }: &Error) -> Self {
        Self { reason: reason.name().into(), message: message.clone(), retryable: reason.is_retryable() }
    }
}

impl Run {
    /// Whether the run has ended and its commit state is known.
    pub fn is_final(&self) -> bool {
        self.state() != RunState::Running && self.commit() != Commit::Unknown
    }

    /// Ends a run that is not known to have committed, and zeroes its write counts.
    pub fn fail(&mut self, error: &Error) {
        let reason = &error.reason;
        let commit = if *reason == Reason::CommitUnknown { Commit::Unknown } else { Commit::NotCommitted };
        self.end(if reason.is_cancellation() { RunState::Cancelled } else { RunState::Failed }, commit);
        self.error = Some(error.into());
        if let Some(counts) = &mut self.counts {
            (
                counts.rows_inserted,
                counts.rows_updated,
                counts.rows_deleted,
                counts.rows_quarantined,
                counts.rows_unchanged,
            ) = (0, 0, 0, 0, 0);
        }
    }

    fn end(&mut self, state: RunState, commit: Commit) {
        self.set_state(state);
        self.set_commit(commit);
        (self.phase, self.ended_at) = ("ended".into(), time::format_rfc3339(time::get_current_microseconds()));
    }

    pub fn get_error(&self) -> Option<Error> {
        let error = self.error.as_ref()?;
        Some(Reason::from_name(&error.reason, error.retryable).unwrap_or(Reason::Internal).with_message(&error.message))
    }

    /// `committed`, `not_committed` or `unknown`.
    pub fn format_commit(&self) -> String {
        self.commit().as_str_name().trim_start_matches("COMMIT_").to_lowercase()
    }

    pub fn format_state(&self) -> String {
        self.state().as_str_name().trim_start_matches("RUN_STATE_").to_lowercase()
    }
}
