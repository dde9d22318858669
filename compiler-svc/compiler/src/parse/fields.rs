//! Field types that need custom deserialization.

use std::{fmt, marker::PhantomData, ops::Deref, str::FromStr};

use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{Error, MapAccess, SeqAccess, Visitor, value::MapAccessDeserializer},
};

use crate::diagnostics::{Problem, Span};

pub(super) const SPANNED_TYPE_NAME: &str = "Spanned";
pub(super) const EXPRESSION_TYPE_NAME: &str = "ExpressionText";

/// A value and its span in the file.
#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
pub struct Spanned<T> {
    pub value: T,
    #[serde(skip)]
    pub span: Span,
}

impl<T> Deref for Spanned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

/// `None` if deserialization failed. The error is recorded, and sibling values are still deserialized.
#[derive(Clone, Debug, Serialize)]
pub struct Recovered<T>(pub Option<T>);

/// The text of an expression.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExpressionText(pub String);

/// A literal's source text. An unquoted `null` is `None`.
#[derive(Clone, Debug, Serialize)]
pub struct Literal(pub Option<String>);

impl Spanned<Literal> {
    pub fn require_non_null(&self) -> Result<&str, Problem> {
        let build_error =
            || Problem::new("this cannot be NULL").with_help("put it in quotes if it is text").with_span(self.span);
        self.0.as_deref().ok_or_else(build_error)
    }
}

/// A map that preserves the order of the file.
#[derive(Clone, Debug)]
pub struct OrderedMap<K, V>(pub Vec<(Spanned<K>, V)>);

/// A map that can also be written as one scalar.
#[derive(Clone, Debug, Serialize)]
pub struct Shorthand<T>(pub T);

impl<K, V> Default for OrderedMap<K, V> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<K: PartialEq, V> OrderedMap<K, V> {
    pub fn get(&self, key: &K) -> Option<&V> {
        self.0.iter().find(|(entry_key, _)| entry_key.value == *key).map(|(_, value)| value)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<K: Serialize, V: Serialize> Serialize for OrderedMap<K, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

struct FieldVisitor<T>(PhantomData<T>);

macro_rules! deserialize {
    ([$($bounds:tt)*] $type:ty, $expecting:literal, $method:ident($($name:expr)?), $($visits:item)*) => {
        impl<'de, $($bounds)*> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.$method($($name,)? FieldVisitor::<Self>(PhantomData))
            }
        }

        impl<'de, $($bounds)*> Visitor<'de> for FieldVisitor<$type> {
            type Value = $type;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str($expecting)
            }

            $($visits)*
        }
    };
}

deserialize! {
    [T: Deserialize<'de>] Spanned<T>, "a value", deserialize_newtype_struct(SPANNED_TYPE_NAME),
    fn visit_seq<A: SeqAccess<'de>>(self, mut parts: A) -> Result<Self::Value, A::Error> {
        let span = Span { start: parts.next_element()?.unwrap_or(0), end: parts.next_element()?.unwrap_or(0) };
        parts.next_element()?.map(|value| Spanned { value, span }).ok_or_else(|| Error::custom("a value is missing"))
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Recovered<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(Spanned::deserialize(deserializer).ok().map(|spanned| spanned.value)))
    }
}

deserialize! {
    [] Literal, "one value", deserialize_any(),
    fn visit_unit<E: Error>(self) -> Result<Literal, E> {
        Ok(Literal(None))
    }
    fn visit_str<E: Error>(self, text: &str) -> Result<Literal, E> {
        Ok(Literal(Some(text.into())))
    }
}

deserialize! {
    [K: Deserialize<'de>, V: Deserialize<'de>] OrderedMap<K, V>, "a map", deserialize_map(),
    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(OrderedMap)
    }
}

deserialize! {
    [T: Deserialize<'de> + FromStr<Err = String>] Shorthand<T>, "one value or a map", deserialize_any(),
    fn visit_str<E: Error>(self, text: &str) -> Result<Self::Value, E> {
        text.parse().map(Shorthand).map_err(E::custom)
    }
    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        T::deserialize(MapAccessDeserializer::new(map)).map(Shorthand)
    }
}
