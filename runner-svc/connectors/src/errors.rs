//! Translates driver errors. Once a session reads rows, a server's message may contain a row value, and is redacted.

use rulebound_connection::describe_tls_error;
use rulebound_core::{Error, Reason};
use sqlx::{error::DatabaseError, mysql::MySqlDatabaseError, postgres::PgDatabaseError};

use crate::{mysql, postgres};

pub(crate) const READ_ONLY_SERVER: &str = "the server is a standby or is read-only, and this operation writes";

pub(crate) fn translate_error(error: &sqlx::Error, redacts_message: bool) -> Error {
    let build_unavailable_error = |message: String| Reason::DatasourceUnavailable.with_message(message);
    if let Some(message) = describe_tls_error(error) {
        return build_unavailable_error(message);
    }
    match error {
        sqlx::Error::Database(error) => translate_server_error(&**error, redacts_message),
        sqlx::Error::PoolTimedOut => build_unavailable_error("the database does not accept connections".into()),
        sqlx::Error::Io(cause) => build_unavailable_error(format!("the connection to the database failed: {cause}")),
        sqlx::Error::Protocol(_) | sqlx::Error::PoolClosed => {
            build_unavailable_error("the connection to the database was closed unexpectedly".into())
        }
        _ => Reason::DatabaseError.with_message("the database's response could not be decoded"),
    }
}

fn translate_server_error(error: &dyn DatabaseError, redacts_message: bool) -> Error {
    let sqlstate = error.code().unwrap_or_default();
    let postgres_error = error.try_downcast_ref::<PgDatabaseError>();
    let (code, classification) = match error.try_downcast_ref::<MySqlDatabaseError>() {
        Some(error) => (error.number().to_string(), mysql::errors::classify_error(error.number())),
        None => (sqlstate.to_string(), postgres_error.and_then(postgres::errors::classify_error)),
    };
    let (reason, description) =
        classification.unwrap_or_else(|| (Reason::DatabaseError, describe_sqlstate_class(&sqlstate)));
    if !redacts_message || postgres_error.is_some_and(postgres::errors::has_value_free_message) {
        return reason.with_message(format!("{description} (error {code}: {})", error.message()));
    }
    let column = postgres_error.and_then(PgDatabaseError::column);
    let objects = [("table", error.table()), ("column", column), ("constraint", error.constraint())];
    let objects = objects.into_iter().filter_map(|(kind, name)| Some(format!(", {kind} `{}`", name?)));
    reason.with_message(format!("{description} (error {code}{})", objects.collect::<String>()))
}

/// The first two characters of a SQLSTATE mean the same on both engines.
fn describe_sqlstate_class(sqlstate: &str) -> &'static str {
    match sqlstate.get(..2).unwrap_or_default() {
        "0A" => "the database does not support a feature that the statement, a view or a trigger uses",
        "21" => "a subquery in a view, default or trigger returned more than one row",
        "22" => "a view, default, constraint or trigger could not convert or compute a value",
        "25" => "a view or trigger did something that the transaction does not allow",
        "2F" | "38" | "39" => "a function called by a view, default, constraint or trigger failed",
        "42" => "a view, default or trigger refers to a missing object, or has invalid SQL",
        "54" => "a row, an index entry or the statement exceeds a size limit of the database",
        "55" => "a relation is not in a state that allows the statement",
        "58" | "XX" => "the database reported an I/O or internal error; see its log",
        _ => "the database refused a statement; its log has the message",
    }
}

/// Adds the required privilege to a `MISSING_PRIVILEGE` error, and leaves other errors unchanged.
pub fn add_privilege_context(privilege: String) -> impl FnOnce(Error) -> Error {
    move |error| match error.reason {
        Reason::MissingPrivilege => {
            error.reason.with_message(format!("the datasource's account needs {privilege}: {error}"))
        }
        _ => error,
    }
}
