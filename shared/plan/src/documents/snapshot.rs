//! Snapshots: the catalog entry of one relation, as the runner read it.

use std::collections::BTreeSet;

use rulebound_core::{
    Dialect, keywords,
    names::{Label, Name, Relation},
    types::DataType,
};
use serde::{Deserialize, Serialize};

use super::{Document, Id, Kind};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Snapshot {
    pub datasource: DatasourceProfile,
    pub relation: Relation,
    pub schema: TableSchema,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DatasourceProfile {
    pub name: Label,
    /// Stored in the datasource's state schema, to distinguish another database under the same name.
    pub uid: String,
    pub dialect: Dialect,
    pub capabilities: BTreeSet<Capability>,
}

keywords! {
    /// A server property that plans may rely on. A server may gain capabilities without invalidating a plan.
    pub enum Capability {
        Utc = "time_zone:utc",
        CodePointOrder = "collation:code_point",
        HalfAwayFromZero = "rounding:half_away_from_zero",
        PostgresRegex = "regex:postgres",
        IcuRegex = "regex:icu",
        BuiltinCaseMapping = "case_mapping:pg_c_utf8",
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TableSchema {
    /// For a view, the hash of its definition and of those of the views under it.
    pub view: Option<Id>,
    pub columns: Vec<Column>,
    /// The column sets of unique constraints that are not partial, deferred or on prefixes.
    pub keys: Vec<BTreeSet<Name>>,
    /// Why writes to it could not be counted or rolled back, if so.
    #[serde(rename = "unwritable")]
    pub unwritable_reason: Option<String>,
    /// Empty unless the primary key is one of `keys`.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub primary_key: BTreeSet<Name>,
    /// On PostgreSQL, the columns in the entries of each B-tree index that has a variable-length column.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub btree_indexes: BTreeSet<Vec<Name>>,
    /// Columns that are not in `columns`, because their names are not valid as a [`Name`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub invalid_column_names: Vec<String>,
}

impl TableSchema {
    pub fn find_column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| &*column.name == name)
    }

    pub fn has_key(&self, columns: &[Name]) -> bool {
        self.keys.contains(&columns.iter().cloned().collect())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Column {
    pub name: Name,
    /// The type as the engine prints it.
    pub native: String,
    pub storage: Storage,
    pub nullable: bool,
    pub collation: Option<Collation>,
    /// The database computes it, so it cannot be updated.
    pub generated: bool,
    /// PostgreSQL's `GENERATED ALWAYS AS IDENTITY`: it is `generated`, but an insert can override its value.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_always_identity: bool,
    /// An insert may leave it out.
    pub optional: bool,
}

impl Column {
    /// A MySQL number that clients see with leading zeros, such as a postal code. It can also be read as text.
    pub fn is_zerofill(&self) -> bool {
        matches!(self.storage, Storage::Integer { unsigned: true, .. } | Storage::Decimal { unsigned: true, .. })
            && self.native.ends_with(" zerofill")
    }

    /// Whether a rule can supply its values. Key columns are inserted and never updated.
    pub fn is_writable(&self, is_key: bool) -> bool {
        !self.generated || self.is_always_identity && is_key
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Collation {
    pub name: Name,
    pub charset: Name,
    /// Whether only identical strings are equal under it.
    pub exact: bool,
}

/// The values that a column can store, independent of the engine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum Storage {
    #[serde(rename = "boolean")]
    Boolean,
    #[serde(rename = "integer")]
    Integer { bytes: u8, unsigned: bool },
    #[serde(rename = "decimal")]
    Decimal { precision: u32, scale: u32, unsigned: bool },
    #[serde(rename = "unbounded_decimal")]
    UnboundedDecimal,
    #[serde(rename = "float")]
    Float,
    #[serde(rename = "double")]
    Double,
    #[serde(rename = "text")]
    Text { max_chars: Option<u32>, max_bytes: Option<u32>, padded: bool },
    #[serde(rename = "enum")]
    Enum { labels: Vec<String>, named: Option<Relation> },
    #[serde(rename = "date")]
    Date,
    #[serde(rename = "time")]
    Time { digits: u8 },
    #[serde(rename = "timestamp")]
    Timestamp { digits: u8 },
    #[serde(rename = "timestamptz")]
    Timestamptz { digits: u8 },
    #[serde(rename = "uuid")]
    Uuid,
    #[serde(rename = "json")]
    Json { verbatim: bool },
    #[serde(rename = "binary")]
    Binary { max_bytes: Option<u32>, padded: bool },
    #[serde(rename = "unsupported")]
    Unsupported,
}

impl Storage {
    /// That of a temporary table's column of type `ty`.
    pub fn from_type(dialect: Dialect, ty: DataType) -> Self {
        let integer = |bytes| Self::Integer { bytes, unsigned: false };
        match (ty, dialect) {
            (DataType::Boolean, _) => Self::Boolean,
            (DataType::Smallint, _) => integer(2),
            (DataType::Integer, _) => integer(4),
            (DataType::Bigint, _) => integer(8),
            (DataType::Decimal { precision, scale }, _) => Self::Decimal { precision, scale, unsigned: false },
            (DataType::Double, _) => Self::Double,
            (DataType::Uuid, Dialect::Postgres) => Self::Uuid,
            (DataType::Uuid, Dialect::Mysql) | (DataType::Text | DataType::Varchar(_), _) => {
                Self::Text { max_chars: None, max_bytes: None, padded: false }
            }
            (DataType::Date, _) => Self::Date,
            (DataType::Time, _) => Self::Time { digits: 6 },
            (DataType::Timestamptz, Dialect::Postgres) => Self::Timestamptz { digits: 6 },
            (DataType::Timestamptz, Dialect::Mysql) | (DataType::Timestamp, _) => Self::Timestamp { digits: 6 },
            (DataType::Json, _) => Self::Json { verbatim: false },
            (DataType::Binary, _) => Self::Binary { max_bytes: None, padded: false },
        }
    }

    pub fn has_variable_length(&self) -> bool {
        matches!(self, Self::Text { .. } | Self::Binary { .. })
    }

    /// The type that holds a column's values.
    pub fn get_natural_type(&self) -> Option<DataType> {
        Some(match *self {
            Self::Boolean => DataType::Boolean,
            Self::Integer { bytes, unsigned } => match bytes + u8::from(unsigned) {
                ..=2 => DataType::Smallint,
                3..=4 => DataType::Integer,
                5..=8 => DataType::Bigint,
                _ => DataType::Decimal { precision: 20, scale: 0 },
            },
            Self::Decimal { precision, scale, .. } => DataType::decimal(precision.checked_sub(scale)?, scale)?,
            Self::UnboundedDecimal => DataType::Decimal { precision: 38, scale: 10 },
            Self::Float | Self::Double => DataType::Double,
            Self::Text { .. } | Self::Enum { .. } => DataType::Text,
            Self::Date => DataType::Date,
            Self::Time { .. } => DataType::Time,
            Self::Timestamp { .. } => DataType::Timestamp,
            Self::Timestamptz { .. } => DataType::Timestamptz,
            Self::Uuid => DataType::Uuid,
            Self::Json { .. } => DataType::Json,
            Self::Binary { .. } => DataType::Binary,
            Self::Unsupported => return None,
        })
    }
}

impl Document for Snapshot {
    const KIND: Kind = Kind::Snapshot;

    fn get_owner(&self) -> &Label {
        &self.datasource.name
    }

    fn list_datasources(&self) -> Vec<Label> {
        vec![self.datasource.name.clone()]
    }
}
