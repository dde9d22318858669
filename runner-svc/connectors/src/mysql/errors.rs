//! Classifies MySQL errors by number.

use rulebound_core::Reason;

use crate::errors::READ_ONLY_SERVER;

pub const VALUE_EXCEEDS_PACKET: &str = "a value exceeds the MySQL server's `max_allowed_packet`; increase that setting";

pub fn classify_error(number: u16) -> Option<(Reason, &'static str)> {
    Some(match number {
        1205 => (Reason::LockTimeout, "a lock was not granted within `lock_timeout`"),
        1213 | 1412 | 3058 => (Reason::Conflict, "the transaction conflicted with a concurrent one"),
        1062 | 1586 => (
            Reason::TargetConstraint,
            "a row conflicts with another on a unique index of the target, or under its collation",
        ),
        1216 | 1217 | 1451 | 1452 => (Reason::TargetConstraint, "a row violates a foreign key from or to the target"),
        1526 => (Reason::TargetConstraint, "the target has no partition for a row; add that partition"),
        1048 | 1364 | 3819 => (Reason::TargetConstraint, "a row violates a constraint of the target"),
        1044 | 1095 | 1142 | 1143 | 1227 | 1345 | 1370 => (Reason::MissingPrivilege, "permission denied"),
        1049 | 1146 => (Reason::MissingRelation, "a relation does not exist"),
        1356 => {
            (Reason::SchemaDrift, "a view references an object that no longer exists, or that its definer may not read")
        }
        1045 | 1130 | 1251 | 1698 | 3159 => (Reason::InvalidConfig, "the database refused the URL's account"),
        3118 | 3955 => (Reason::InvalidConfig, "the URL's account is locked"),
        1820 | 1862 => (Reason::InvalidConfig, "the password of the URL's account has expired"),
        1153 | 1301 => (Reason::DatabaseError, VALUE_EXCEEDS_PACKET),
        1118 => (Reason::DatabaseError, "a row exceeds InnoDB's limit on row size; declare fewer or shorter columns"),
        1305 => (Reason::DatabaseError, "a view or trigger calls a function that does not exist"),
        1449 => (Reason::SchemaDrift, "the definer of a view or trigger does not exist"),
        1290 | 1836 => (Reason::DatasourceUnavailable, READ_ONLY_SERVER),
        1094 => (Reason::NotFound, "the session no longer exists"),
        1040 | 1053 | 1203 | 1226 | 1317 | 1927 | 3169 | 4031 => {
            (Reason::DatasourceUnavailable, "the database terminated the session, or is not accepting connections")
        }
        3698 | 3699 => (
            Reason::RegexLimit,
            "a pattern exceeded MySQL's `regexp_time_limit` or `regexp_stack_limit` on a long value: filter such values out first, anchor the pattern with `^`, or increase the limit",
        ),
        1038 => (Reason::DatabaseError, "a row is too long to sort: increase `work_memory_mb`"),
        1114 => (Reason::DatabaseError, "the database ran out of disk or memory"),
        1644 => (Reason::DatabaseError, "a trigger or function raised an error"),
        _ => return None,
    })
}
