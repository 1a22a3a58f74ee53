//! The crate's error type.

use std::fmt::{self, Display};

use tch::TchError;

/// What went wrong, as a message. `?` converts it to and from [`TchError`] and [`anyhow::Error`].
#[derive(Clone, PartialEq, Eq)]
pub struct Error(String);

/// The result of this crate's fallible functions.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// An error with this message.
    pub fn new(message: impl Display) -> Self {
        Self(message.to_string())
    }

    /// The error for a bad argument: ``argument `x`: expected 4 dimensions, got 3``.
    pub fn argument(name: impl Display, expected: impl Display, got: impl Display) -> Self {
        Self(format!("argument `{name}`: expected {expected}, got {got}"))
    }

    /// Names the function that failed, unless the message starts with it already.
    pub(crate) fn within(self, name: &str) -> Self {
        let named = self.0.strip_prefix(name).is_some_and(|rest| rest.starts_with(": "));
        if named { self } else { Self(format!("{name}: {}", self.0)) }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

// The message itself, so that a panic or `main`'s exit shows it with its line breaks.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

impl From<TchError> for Error {
    fn from(error: TchError) -> Self {
        match error {
            // What follows is a C++ stack trace.
            TchError::Torch(text) => Self::new(text.split("\nException raised from").next().unwrap_or(&text)),
            other => Self::new(other),
        }
    }
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        Self(format!("{error:#}"))
    }
}

impl From<Error> for TchError {
    fn from(error: Error) -> Self {
        Self::Torch(error.0)
    }
}

/// The panicking form of an `f_` function.
#[track_caller]
pub(crate) fn or_panic<T>(result: Result<T>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{error}"),
    }
}

/// Returns [`Error::argument`] unless the condition holds. The texts are format strings.
macro_rules! require {
    ($condition:expr, $name:expr, $expected:literal, $got:expr) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::argument($name, format_args!($expected), $got));
        }
    };
}
pub(crate) use require;
