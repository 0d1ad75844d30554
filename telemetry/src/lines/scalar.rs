//! One JSON value, read as leniently as a table's cell: `3`, `3.0` and `"3"` are the same.

use super::LineError;
use crate::sample::group_id;
use crate::wire::MAX_NAME_BYTES;
use serde::Deserialize;
use serde_json::value::RawValue;
use std::borrow::Cow;

/// Absent, `null` and `""` are all missing.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(transparent)]
pub struct Scalar<'a>(#[serde(borrow)] Option<&'a RawValue>);

type Parsed<T> = Result<Option<T>, LineError>;

impl<'a> Scalar<'a> {
    fn unquoted(self) -> Option<&'a str> {
        Some(self.0?.get().trim_matches('"')).filter(|text| !text.is_empty())
    }

    pub fn text(self, key: &'static str) -> Parsed<Cow<'a, str>> {
        let (Some(raw), Some(bare)) = (self.0, self.unquoted()) else { return Ok(None) };
        match raw.get().as_bytes()[0] {
            b'{' | b'[' => Err(LineError::Invalid(key, "a string or a number")),
            b'"' if bare.contains('\\') => Ok(Some(Cow::Owned(serde_json::from_str(raw.get())?))),
            _ => Ok(Some(Cow::Borrowed(bare))),
        }
    }

    /// A host's or a job's name.
    pub fn name(self, key: &'static str) -> Parsed<String> {
        match self.text(key)? {
            Some(name) if name.len() > MAX_NAME_BYTES => {
                Err(LineError::Invalid(key, "at most 255 bytes long"))
            }
            name => Ok(name.map(Cow::into_owned)),
        }
    }

    /// NCCL's id of a communicator, so that every plugin gives the same number for it.
    pub fn communicator(self, key: &'static str) -> Result<u64, LineError> {
        let text = self.text(key)?.ok_or(LineError::Missing(key))?;
        let id = match text.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16),
            None => text.parse(),
        };
        Ok(id.unwrap_or_else(|_| group_id(&text)))
    }

    pub fn number(self, key: &'static str) -> Parsed<f64> {
        let finite = |text: &str| text.parse().ok().filter(|number: &f64| number.is_finite());
        let read = |text| finite(text).ok_or(LineError::Invalid(key, "a finite number"));
        self.unquoted().map(read).transpose()
    }

    pub fn duration(self, key: &'static str) -> Parsed<f64> {
        match self.number(key)? {
            Some(number) if number < 0.0 => Err(LineError::Invalid(key, "zero or more")),
            number => Ok(number),
        }
    }

    pub fn count<T: TryFrom<u64>>(self, key: &'static str) -> Parsed<T> {
        let read = |text: &str| {
            let whole = text.strip_suffix(".0").unwrap_or(text).parse::<u64>().ok();
            let count = whole.and_then(|whole| T::try_from(whole).ok());
            count.ok_or(LineError::Invalid(key, "a whole number, zero or more and not huge"))
        };
        self.unquoted().map(read).transpose()
    }

    /// A rank, for which libraries write -1 when there is none.
    pub fn peer(self, key: &'static str) -> Parsed<u32> {
        if self.unquoted() == Some("-1") { Ok(None) } else { self.count(key) }
    }
}

/// Reads a key that must be there, with one of [`Scalar`]'s methods.
pub fn required<'a, T>(
    value: Scalar<'a>,
    key: &'static str,
    read: fn(Scalar<'a>, &'static str) -> Parsed<T>,
) -> Result<T, LineError> {
    read(value, key)?.ok_or(LineError::Missing(key))
}
