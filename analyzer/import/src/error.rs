//! Errors and warnings, in a form that is safe to print whatever the files hold.

use laggard_telemetry::text::plain;
use std::fmt;
use std::path::{Path, PathBuf};

const MAX_WARNINGS: usize = 50;
const MAX_QUOTED_CHARS: usize = 60;

/// Why a recording cannot be used. It prints as `FILE, line N: CAUSE`, free of control characters.
#[derive(Debug)]
pub struct Error {
    path: Option<PathBuf>,
    fault: Fault,
}

impl Error {
    pub(crate) fn new(path: &Path, fault: impl Into<Fault>) -> Self {
        Error { path: Some(path.into()), fault: fault.into() }
    }

    pub(crate) fn general(cause: String) -> Self {
        Error { path: None, fault: cause.into() }
    }

    /// The file at fault, if one is.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// The line at fault, from 1, if one is.
    pub fn line(&self) -> Option<u64> {
        self.fault.line
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = match (&self.path, self.fault.line) {
            (Some(path), Some(line)) => format!("{}, line {line}: ", path.display()),
            (Some(path), None) => format!("{}: ", path.display()),
            (None, _) => String::new(),
        };
        out.write_str(&plain(&(place + &self.fault.cause)))
    }
}

impl std::error::Error for Error {}

/// What is wrong within one file.
#[derive(Debug)]
pub struct Fault {
    line: Option<u64>,
    cause: String,
}

impl Fault {
    pub fn at(line: u64, cause: impl ToString) -> Self {
        Fault { line: Some(line), cause: cause.to_string() }
    }
}

impl From<String> for Fault {
    fn from(cause: String) -> Self {
        Fault { line: None, cause }
    }
}

impl From<std::io::Error> for Fault {
    fn from(error: std::io::Error) -> Self {
        error.to_string().into()
    }
}

/// The first few warnings, and a count of the rest.
#[derive(Default)]
pub struct Warnings {
    texts: Vec<String>,
    unshown: usize,
}

impl Warnings {
    pub fn add(&mut self, warning: impl ToString) {
        if self.texts.len() < MAX_WARNINGS {
            self.texts.push(plain(&warning.to_string()));
        } else {
            self.unshown += 1;
        }
    }

    pub fn finish(mut self) -> Vec<String> {
        self.texts.extend((self.unshown > 0).then(|| format!("{} more warnings", self.unshown)));
        self.texts
    }
}

/// The start of a file's value, for a message.
pub fn quoted(value: &[u8]) -> String {
    let text = String::from_utf8_lossy(value);
    let more = if text.chars().count() > MAX_QUOTED_CHARS { "…" } else { "" };
    format!("\"{}{more}\"", text.chars().take(MAX_QUOTED_CHARS).collect::<String>())
}

/// The first few of some names, for a message.
pub fn some_of(names: impl IntoIterator<Item = impl ToString>) -> String {
    let mut names = names.into_iter();
    let shown: Vec<_> = names.by_ref().take(5).map(|name| name.to_string()).collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
