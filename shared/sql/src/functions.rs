//! The functions that a plan may call. All are built in, and none has a side effect.

use rulebound_core::Dialect;

use crate::syntax::get_syntax;

/// None where the dialect has no such function.
pub(crate) struct FunctionNames {
    pub postgres: Option<&'static str>,
    pub mysql: Option<&'static str>,
}

/// Each entry has the variant, then its names in PostgreSQL and MySQL. An empty name means that there is none.
macro_rules! functions {
    ($($variant:ident $postgres:literal $mysql:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Function { $($variant,)* }

        impl Function {
            const ALL: &[Self] = &[$(Self::$variant,)*];

            pub(crate) fn get_names(self) -> FunctionNames {
                let names: [&'static str; 2] = match self { $(Self::$variant => [$postgres, $mysql],)* };
                let [postgres, mysql] = names.map(|name| Some(name).filter(|name| !name.is_empty()));
                FunctionNames { postgres, mysql }
            }
        }
    };
}

functions! {
    Coalesce "coalesce" "coalesce",
    NullIf "nullif" "nullif",

    Abs "abs" "abs",
    Sign "sign" "sign",
    Round "round" "round",
    Floor "floor" "floor",
    Ceiling "ceiling" "ceiling",
    Mod "mod" "mod",
    Div "div" "",
    Least "least" "least",
    Log10 "log10" "log10",
    Power "power" "power",

    CharLength "char_length" "char_length",
    OctetLength "octet_length" "octet_length",
    Concat "" "concat",
    Left "left" "left",
    Right "right" "right",
    Substr "substr" "substr",
    Lpad "lpad" "lpad",
    Rpad "rpad" "rpad",
    Repeat "repeat" "repeat",
    Ascii "" "ascii",
    Reverse "" "reverse",
    Replace "replace" "replace",
    Translate "translate" "",
    Lower "lower" "lower",
    Upper "upper" "upper",
    Trim "btrim" "trim",
    Position "strpos" "instr",
    SplitPart "split_part" "",
    SubstringIndex "" "substring_index",
    RegexpLike "regexp_like" "regexp_like",
    RegexpReplace "regexp_replace" "regexp_replace",
    RegexpSubstr "regexp_substr" "",

    Bytes "textsend" "",
    Sha256 "sha256" "sha2",
    QuickHash "hashtextextended" "crc32",
    Hex "encode" "hex",
    Unhex "decode" "unhex",
    JsonObject "jsonb_build_object" "json_object",

    DatePart "date_part" "",
    DateTrunc "date_trunc" "",
    MakeInterval "make_interval" "",
    Year "" "year",
    Month "" "month",
    Day "" "dayofmonth",
    Hour "" "hour",
    Minute "" "minute",
    Microsecond "" "microsecond",
    Weekday "" "weekday",
    DateFormat "" "date_format",
    DateDiff "" "datediff",
    AddDate "" "adddate",
    AddTime "" "addtime",
    SecondsToTime "" "sec_to_time",
    ToSeconds "" "to_seconds",

    Count "count" "count",
    Sum "sum" "sum",
    Min "min" "min",
    Max "max" "max",
}

impl Function {
    pub(crate) fn from_name(name: &str, dialect: Dialect) -> Option<Self> {
        Self::ALL.iter().copied().find(|function| get_syntax(dialect).get_function_name(*function) == Some(name))
    }

    pub fn is_aggregate(self) -> bool {
        matches!(self, Self::Count | Self::Sum | Self::Min | Self::Max)
    }
}
