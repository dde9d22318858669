//! Classifies PostgreSQL errors.

use rulebound_core::Reason;
use sqlx::postgres::PgDatabaseError;

use crate::errors::READ_ONLY_SERVER;

/// Uses the SQLSTATE and, if one code has several causes, the server routine that raised it.
pub fn classify_error(error: &PgDatabaseError) -> Option<(Reason, &'static str)> {
    let (code, routine) = (error.code(), error.routine().unwrap_or_default());
    Some(match (code, code.get(..2).unwrap_or_default()) {
        ("55P03", _) => (Reason::LockTimeout, "a lock was not granted within `lock_timeout`"),
        ("40P01" | "40001", _) => (Reason::Conflict, "the transaction conflicted with a concurrent one"),
        ("23505", _) => (Reason::TargetConstraint, "a row conflicts with another on a unique index of the target"),
        ("23503", _) => (Reason::TargetConstraint, "a row violates a foreign key from or to the target"),
        ("23514", _) if routine == "ExecFindPartition" => {
            (Reason::TargetConstraint, "the target has no partition for a row; create that partition, or a default one")
        }
        (_, "23") => (Reason::TargetConstraint, "a row violates a constraint of the target"),
        ("42501", _) => (Reason::MissingPrivilege, "permission denied, or row security would hide rows"),
        ("42P01" | "3F000", _) => (Reason::MissingRelation, "a relation does not exist"),
        ("42883", _) => (
            Reason::DatabaseError,
            "a view, default, constraint or trigger calls a function that was not found; qualify the name with its schema",
        ),
        ("55000", _) if routine == "ExecOpenScanRelation" => {
            (Reason::DatabaseError, "a materialized view is not populated; run REFRESH MATERIALIZED VIEW")
        }
        ("3D000", _) | (_, "28") => (Reason::InvalidConfig, "the database refused the URL's account or database"),
        // A standby refuses `BEGIN READ WRITE` as an invalid value of `transaction_read_only`.
        ("0A000", _) if routine == "call_bool_check_hook" => (Reason::DatasourceUnavailable, READ_ONLY_SERVER),
        ("25006", _) => {
            (Reason::DatasourceUnavailable, "the server or the transaction is read-only, and a statement writes")
        }
        ("53300" | "25P03" | "25P04", _) | (_, "08" | "57") => {
            (Reason::DatasourceUnavailable, "the database terminated the session, or is not accepting connections")
        }
        (_, "53") => (Reason::DatabaseError, "the database ran out of disk or memory"),
        (_, "P0") => {
            (Reason::DatabaseError, "a trigger or function raised an error, whose text is in the database's log")
        }
        _ => return None,
    })
}

/// Whether the server built the message only from object names, so that it cannot contain a row value.
pub fn has_value_free_message(error: &PgDatabaseError) -> bool {
    matches!(
        error.routine(),
        Some(
            "ParseFuncOrColumn"
                | "op_error"
                | "ExecOpenScanRelation"
                | "index_form_tuple_context"
                | "_bt_check_third_page"
        )
    )
}
