//! The error type of every API call, and the gRPC status code and exit code of each reason.

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The gRPC status codes that reasons map to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StatusCode {
    Aborted,
    AlreadyExists,
    Cancelled,
    DeadlineExceeded,
    FailedPrecondition,
    Internal,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
    Unknown,
}

macro_rules! reasons {
    ($($variant:ident $name:literal $code:ident $exit:literal,)*) => {
        /// A stable cause of failure. docs/errors.md explains each.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason { $($variant,)* }

        impl Reason {
            pub const ALL: &[Reason] = &[$(Self::$variant,)*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            pub fn code(self) -> StatusCode {
                match self { $(Self::$variant => StatusCode::$code,)* }
            }

            pub fn exit_code(self) -> u8 {
                match self { $(Self::$variant => $exit,)* }
            }
        }
    };
}

reasons! {
    RowsFailed "ROWS_FAILED" FailedPrecondition 1,
    TooManyRejected "TOO_MANY_REJECTED" FailedPrecondition 1,
    TooManyDeleted "TOO_MANY_DELETED" FailedPrecondition 1,
    MaskChanged "MASK_CHANGED" FailedPrecondition 1,
    DuplicateKey "DUPLICATE_KEY" FailedPrecondition 1,
    EmptyResult "EMPTY_RESULT" FailedPrecondition 1,
    CheckFailed "CHECK_FAILED" FailedPrecondition 1,
    TargetConstraint "TARGET_CONSTRAINT" FailedPrecondition 1,
    TargetAlteredRows "TARGET_ALTERED_ROWS" FailedPrecondition 1,
    RegexLimit "REGEX_LIMIT" FailedPrecondition 1,
    MemoryLimit "MEMORY_LIMIT" FailedPrecondition 1,
    DatabaseError "DATABASE_ERROR" FailedPrecondition 1,
    Internal "INTERNAL" Internal 1,
    Cancelled "CANCELLED" Cancelled 1,
    InvalidFile "INVALID_FILE" InvalidArgument 2,
    InvalidRequest "INVALID_REQUEST" InvalidArgument 2,
    InvalidConfig "INVALID_CONFIG" FailedPrecondition 2,
    BindingMismatch "BINDING_MISMATCH" FailedPrecondition 2,
    NotFound "NOT_FOUND" NotFound 2,
    RequestIdReused "REQUEST_ID_REUSED" AlreadyExists 2,
    Unauthenticated "UNAUTHENTICATED" Unauthenticated 3,
    PermissionDenied "PERMISSION_DENIED" PermissionDenied 3,
    SecondPersonRequired "SECOND_PERSON_REQUIRED" PermissionDenied 3,
    SchemaNotAllowed "SCHEMA_NOT_ALLOWED" PermissionDenied 3,
    CascadeNotAllowed "CASCADE_NOT_ALLOWED" FailedPrecondition 3,
    TargetShared "TARGET_SHARED" FailedPrecondition 3,
    NotPublished "NOT_PUBLISHED" FailedPrecondition 3,
    NotTested "NOT_TESTED" FailedPrecondition 3,
    StalePublication "STALE_PUBLICATION" FailedPrecondition 3,
    UntrustedDocument "UNTRUSTED_DOCUMENT" FailedPrecondition 3,
    AttestationMismatch "ATTESTATION_MISMATCH" FailedPrecondition 3,
    UnsupportedProfile "UNSUPPORTED_PROFILE" FailedPrecondition 3,
    SqlRefused "SQL_REFUSED" FailedPrecondition 3,
    PinMismatch "PIN_MISMATCH" FailedPrecondition 3,
    WrongDatasource "WRONG_DATASOURCE" FailedPrecondition 3,
    UnsupportedDatasource "UNSUPPORTED_DATASOURCE" FailedPrecondition 3,
    MissingPrivilege "MISSING_PRIVILEGE" FailedPrecondition 3,
    MissingRelation "MISSING_RELATION" FailedPrecondition 3,
    SchemaDrift "SCHEMA_DRIFT" FailedPrecondition 3,
    CommitUnknown "COMMIT_UNKNOWN" Unknown 4,
    LockTimeout "LOCK_TIMEOUT" Aborted 75,
    Conflict "CONFLICT" Aborted 75,
    RunnerLost "RUNNER_LOST" Aborted 75,
    Overloaded "OVERLOADED" ResourceExhausted 75,
    SpillFailed "SPILL_FAILED" ResourceExhausted 75,
    DatasourceUnavailable "DATASOURCE_UNAVAILABLE" Unavailable 75,
    StoreUnavailable "STORE_UNAVAILABLE" Unavailable 75,
    ServiceUnavailable "SERVICE_UNAVAILABLE" Unavailable 75,
    TimeLimit "TIME_LIMIT" DeadlineExceeded 75,
    Interrupted "CANCELLED" Cancelled 75,
}

impl Reason {
    /// `is_retryable` distinguishes `Cancelled` (by a caller) from `Interrupted` (by shutdown), which share a name.
    pub fn from_name(name: &str, is_retryable: bool) -> Option<Self> {
        let candidates = Self::ALL.iter().copied().filter(|reason| reason.name() == name);
        candidates.min_by_key(|reason| reason.is_retryable() != is_retryable)
    }

    pub fn is_cancellation(self) -> bool {
        matches!(self, Self::Cancelled | Self::Interrupted)
    }

    /// Whether the same request may succeed later with nothing changed.
    pub fn is_retryable(self) -> bool {
        matches!(self.exit_code(), 4 | 75)
    }

    /// Whether the data violated the rule, as opposed to a failure of the system.
    pub fn is_data_failure(self) -> bool {
        matches!(
            self,
            Self::RowsFailed
                | Self::TooManyRejected
                | Self::TooManyDeleted
                | Self::MaskChanged
                | Self::DuplicateKey
                | Self::EmptyResult
                | Self::CheckFailed
        )
    }

    pub fn is_refusal(self) -> bool {
        self.exit_code() == 3
    }

    pub fn with_message(self, message: impl Into<String>) -> Error {
        Error { reason: self, message: message.into() }
    }
}

/// Messages name objects and counts, never a credential or a row's value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub reason: Reason,
    pub message: String,
}

/// Returns an [`Error`] with a formatted message.
#[macro_export]
macro_rules! bail {
    ($reason:ident, $($message:tt)+) => {
        return Err($crate::Reason::$reason.with_message(format!($($message)+)).into())
    };
}

/// Returns an [`Error`] unless the condition is true.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $reason:ident, $($message:tt)+) => {
        if !$condition {
            $crate::bail!($reason, $($message)+);
        }
    };
}
