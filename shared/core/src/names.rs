//! Names that are safe to quote in SQL and to print.

use std::{fmt, ops::Deref, str::FromStr};

use serde::{Deserialize, Serialize};

/// Serialises a type through `Display` and `FromStr`, so that deserialization validates it.
#[macro_export]
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> ::std::result::Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> ::std::result::Result<Self, D::Error> {
                <String as serde::Deserialize>::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

/// Declares an enum whose variants are serialized and displayed as fixed keywords.
#[macro_export]
macro_rules! keywords {
    ($(#[$meta:meta])* $visibility:vis enum $type:ident { $($(#[$doc:meta])* $variant:ident = $keyword:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
        $visibility enum $type { $($(#[$doc])* #[serde(rename = $keyword)] $variant,)* }

        impl $type {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $keyword,)* }
            }

            pub fn from_keyword(keyword: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|variant| variant.as_str() == keyword)
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.as_str())
            }
        }
    };
}

/// A schema, table or column name. It contains no quote or escape character of either dialect, so it is safe to quote.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Name(String);

impl Name {
    /// For names that Rulebound generates. Keeps only ASCII letters, digits and `_`.
    pub fn from_internal(text: impl AsRef<str>) -> Self {
        Self(text.as_ref().chars().filter(|c| c.is_ascii_alphanumeric() || *c == '_').collect())
    }
}

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() || text.len() > 255 {
            return Err("a name must be 1 to 255 bytes long".into());
        }
        match text.chars().find(|c| c.is_control() || matches!(c, '"' | '`' | '\\')) {
            Some(invalid_char) => Err(format!("a name cannot contain the character {invalid_char:?}")),
            None => Ok(Self(text.into())),
        }
    }
}

/// The name of a flow, dataset, rule, deployment, datasource or parameter.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Label(String);

impl FromStr for Label {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_allowed = |c: char| c.is_alphanumeric() || matches!(c, '_' | '-' | '.');
        if (1..=128).contains(&text.len()) && text.chars().all(is_allowed) {
            return Ok(Self(text.into()));
        }
        let prefix: String = text.chars().take(40).collect();
        Err(format!("{prefix:?} is not a valid name: use up to 128 letters, digits, `_`, `-` and `.`"))
    }
}

/// Parses a request field. An invalid name is `INVALID_REQUEST`.
pub fn parse_label(text: &str) -> crate::Result<Label> {
    text.parse().map_err(|message: String| crate::Reason::InvalidRequest.with_message(message))
}

pub fn parse_optional_label(text: &str) -> crate::Result<Option<Label>> {
    (!text.is_empty()).then(|| parse_label(text)).transpose()
}

macro_rules! text_newtype {
    ($($type:ty),*) => {$(
        impl Deref for $type {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        serde_as_text!($type);
    )*};
}

text_newtype!(Name, Label);

/// A table or view, always with its schema.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Relation {
    pub schema: Name,
    pub name: Name,
}

impl FromStr for Relation {
    type Err = String;

    /// Parses `schema.table`. A part that contains a dot must be in double quotes.
    fn from_str(text: &str) -> Result<Self, String> {
        let mut is_in_quotes = false;
        let parts: Vec<&str> = text
            .split(|c| {
                is_in_quotes ^= c == '"';
                c == '.' && !is_in_quotes
            })
            .map(|part| part.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(part))
            .collect();
        match parts.as_slice() {
            [schema, name] => Ok(Self { schema: schema.parse()?, name: name.parse()? }),
            _ => Err("a relation is written `schema.table` (on MySQL, `database.table`)".into()),
        }
    }
}

impl fmt::Display for Relation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.schema, self.name)
    }
}

/// Joins names for a message: `` `a`, `b` ``.
pub fn format_names<T: fmt::Display>(names: impl IntoIterator<Item = T>) -> String {
    names.into_iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

pub fn is_terminal_control(c: char) -> bool {
    c.is_control() && c != '\n' || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Replaces control and bidirectional formatting characters, except `\n`, with U+FFFD.
pub fn sanitize_for_terminal(text: &str) -> String {
    text.replace(is_terminal_control, "\u{fffd}")
}

/// The candidate most similar to `input`, if one is similar enough to suggest.
pub fn find_closest_name<'a>(input: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let input: String = input.to_lowercase().chars().take(64).collect();
    let scored = candidates.into_iter().map(|name| (strsim::jaro_winkler(&input, &name.to_lowercase()), name));
    scored.filter(|(score, _)| *score > 0.82).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}
