//! The SQL dialects, and their rules for identifiers.

use crate::{
    keywords,
    names::{Name, Relation},
};

keywords! {
    pub enum Dialect {
        Postgres = "postgres",
        Mysql = "mysql",
    }
}

impl Dialect {
    /// Whether text can contain U+0000.
    pub fn can_store_nul(self) -> bool {
        match self {
            Self::Postgres => false,
            Self::Mysql => true,
        }
    }

    pub fn quote_identifier(self, name: &Name) -> String {
        match self {
            Self::Postgres => format!("\"{name}\""),
            Self::Mysql => format!("`{name}`"),
        }
    }

    pub fn quote_relation(self, relation: &Relation) -> String {
        format!("{}.{}", self.quote_identifier(&relation.schema), self.quote_identifier(&relation.name))
    }

    /// The placeholder for the parameter at the 1-based `index`.
    pub fn format_placeholder(self, index: usize) -> String {
        match self {
            Self::Postgres => format!("${index}"),
            Self::Mysql => "?".into(),
        }
    }

    /// Rejects a name that the dialect does not accept, or that PostgreSQL would silently truncate.
    pub fn check_name(self, name: &Name) -> Result<(), String> {
        match self {
            Self::Postgres if name.len() > 63 => Err(format!("`{name}` is longer than PostgreSQL's 63 bytes")),
            Self::Mysql if name.chars().count() > 64 => Err(format!("`{name}` is longer than MySQL's 64 characters")),
            Self::Mysql if name.ends_with(' ') || name.chars().any(|c| c > '\u{ffff}') => {
                Err(format!("`{name}` ends in a space or contains a character that MySQL rejects in names"))
            }
            Self::Postgres | Self::Mysql => Ok(()),
        }
    }
}
