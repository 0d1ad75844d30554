//! Reads a cell as a name, a number or a count.

use super::records::Record;
use crate::error::quoted;
use crate::recording::Job;
use std::borrow::Cow;

/// How data frames, databases and nvidia-smi write a missing number.
const MISSING: [&str; 9] = ["nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "\\n"];

/// A column that a table may have.
#[derive(Clone, Copy)]
pub struct Column {
    pub name: &'static str,
    /// Past the end of every record where the table lacks the column.
    pub index: usize,
}

impl Column {
    pub const ABSENT: usize = usize::MAX;

    pub fn is_present(self) -> bool {
        self.index != Self::ABSENT
    }
}

/// A record, with its file's way of writing numbers.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub record: Record<'a>,
    /// A comma in a number is a decimal comma where it is not also the separator.
    pub decimal_comma: bool,
}

pub type Cell<T> = Result<Option<T>, String>;

impl<'a> Row<'a> {
    #[inline]
    pub fn bytes(&self, column: Column) -> &'a [u8] {
        self.record.cell(column.index)
    }

    pub fn text(&self, column: Column) -> Cell<Cow<'a, str>> {
        let cell = self.bytes(column);
        Ok((!cell.is_empty()).then(|| String::from_utf8_lossy(cell)))
    }

    /// A text that is a mere detail, which "N/A" leaves out.
    pub fn detail(&self, column: Column) -> Option<Cow<'a, str>> {
        let cell = self.bytes(column);
        (!is_missing(cell)).then(|| String::from_utf8_lossy(cell))
    }

    #[inline]
    pub fn number(&self, column: Column) -> Cell<f64> {
        let cell = self.bytes(column);
        match plain_number(cell) {
            Some(number) => Ok(Some(number)),
            None => self.spelled_number(column, cell),
        }
    }

    /// A number that may have its unit after it, as in `77.7 W`.
    pub fn measure(&self, column: Column) -> Cell<f64> {
        let cell = self.bytes(column);
        let end = cell.iter().rposition(u8::is_ascii_digit).map_or(cell.len(), |last| last + 1);
        let is_unit = |unit: &&str| cell[end..].trim_ascii().eq_ignore_ascii_case(unit.as_bytes());
        let has_unit = ["W", "MHz", "%", "C", "°C"].iter().any(is_unit);
        self.spelled_number(column, if has_unit { &cell[..end] } else { cell })
    }

    /// Watts or megahertz. Neither is ever under 10, so `1,980` and `1.980` both mean 1980.
    pub fn large_measure(&self, column: Column) -> Cell<f32> {
        let in_thousands = match *self.bytes(column) {
            [first, b'.' | b',', a, b, c] | [first, b'.' | b',', a, b, c, b' ', ..] => {
                digits(&[first, a, b, c])
            }
            _ => None,
        };
        let number =
            in_thousands.map_or_else(|| self.measure(column), |whole| Ok(Some(whole as f64)))?;
        Ok(number.map(|number| number as f32))
    }

    fn spelled_number(&self, column: Column, cell: &[u8]) -> Cell<f64> {
        if is_missing(cell) {
            return Ok(None);
        }
        let text = String::from_utf8_lossy(cell);
        let pointed = if self.decimal_comma { text.replace(',', ".").into() } else { text.clone() };
        let number = plain_number(pointed.as_bytes()).or_else(|| ungrouped(&text));
        number.map(Some).ok_or_else(|| self.wrong(column, "a number, such as 1234.5"))
    }

    /// A number from 0 to `most`.
    #[inline]
    pub fn up_to(&self, column: Column, most: f64) -> Cell<f64> {
        match self.number(column)? {
            Some(number) if number < 0.0 => Err(self.wrong(column, "zero or more")),
            Some(number) if number > most => Err(self.wrong(column, &format!("from 0 to {most}"))),
            number => Ok(number),
        }
    }

    #[inline]
    pub fn count<T: TryFrom<u64>>(&self, column: Column) -> Cell<T> {
        let cell = self.bytes(column);
        let whole = match digits(cell) {
            Some(whole) => Some(whole),
            None if is_missing(cell) => return Ok(None),
            None => self.spelled_count(column, &String::from_utf8_lossy(cell)),
        };
        let count = whole.and_then(|whole| T::try_from(whole).ok());
        count.map(Some).ok_or_else(|| self.wrong(column, "a whole number, zero or more"))
    }

    fn spelled_count(&self, column: Column, text: &str) -> Option<u64> {
        if let Some(hex) = text.strip_prefix("0x").or(text.strip_prefix("0X")) {
            return u64::from_str_radix(hex, 16).ok();
        }
        // In `65,536` and `65.536` the mark can only be between thousands, but `1.000` is 1 or 1000.
        let in_thousands = |mark| text.split_once(mark).filter(|(_, last)| last.len() == 3);
        let number = match in_thousands(if self.decimal_comma { '.' } else { ',' }) {
            Some((first, last)) if last != "000" || !self.decimal_comma => {
                plain_number(format!("{first}{last}").as_bytes())
            }
            _ => self.number(column).ok()?,
        };
        let whole = |number: &f64| number.fract() == 0.0 && (0.0..1.9e19).contains(number);
        text.parse().ok().or(number.filter(whole).map(|number| number as u64))
    }

    /// Reads a cell that must not be empty, with one of the methods above.
    #[inline]
    pub fn required<T>(
        &self,
        column: Column,
        read: fn(&Self, Column) -> Cell<T>,
    ) -> Result<T, String> {
        read(self, column)?.ok_or_else(|| match self.bytes(column) {
            [] => format!("`{}` is empty", column.name),
            _ => self.wrong(column, "a number"),
        })
    }

    pub fn job(&self, [id, attempt]: [Column; 2]) -> Result<Job, String> {
        Ok(Job { id: self.text(id)?.map(Into::into), attempt: self.count(attempt)? })
    }

    #[cold]
    pub fn wrong(&self, column: Column, must_be: &str) -> String {
        format!("`{}` is {}; it must be {must_be}", column.name, quoted(self.bytes(column)))
    }
}

fn is_missing(cell: &[u8]) -> bool {
    matches!(cell, [] | [b'[', .., b']'])
        || MISSING.iter().any(|word| word.as_bytes().eq_ignore_ascii_case(cell))
}

#[inline]
fn digits(cell: &[u8]) -> Option<u64> {
    let (number, count) = add_digits(0, cell.get(..19).unwrap_or(cell));
    (count > 0 && count == cell.len()).then_some(number)
}

#[inline]
fn plain_number(cell: &[u8]) -> Option<f64> {
    short_decimal(cell).or_else(|| any_number(cell))
}

/// Reads `123.456` where both its digits and its power of ten are exact, so that their quotient is
/// the nearest number, as the general parser would give it.
#[inline]
fn short_decimal(cell: &[u8]) -> Option<f64> {
    const TENS: [f64; 10] = [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9];
    let (whole, point) = add_digits(0, cell.get(..19).unwrap_or(cell));
    let fraction = cell[point..].strip_prefix(b".").filter(|_| cell.len() <= 19)?;
    let (whole, decimals) = add_digits(whole, fraction);
    let exact = point > 0 && decimals == fraction.len() && whole < 1 << 53;
    TENS.get(decimals).filter(|_| exact).map(|ten| whole as f64 / ten)
}

/// Appends the digits at the start of `text` to a number, and counts them. It must fit.
#[inline]
fn add_digits(mut number: u64, text: &[u8]) -> (u64, usize) {
    for (count, byte) in text.iter().enumerate() {
        match byte.wrapping_sub(b'0') {
            digit @ 0..10 => number = number * 10 + u64::from(digit),
            _ => return (number, count),
        }
    }
    (number, text.len())
}

fn any_number(cell: &[u8]) -> Option<f64> {
    str::from_utf8(cell).ok()?.parse().ok().filter(|number: &f64| number.is_finite())
}

/// A number with marks between its thousands, where they cannot be a decimal mark.
fn ungrouped(text: &str) -> Option<f64> {
    [',', '.', ' ', '\'', '\u{a0}', '\u{202f}', '_'].into_iter().find_map(|mark| {
        let is_point = |letter| letter != mark && matches!(letter, '.' | ',');
        let (whole, fraction) = text.split_once(is_point).unwrap_or((text, ""));
        let groups: Vec<_> = whole.split(mark).collect();
        let in_threes = groups.len() > 1
            && (1..=3).contains(&groups[0].len())
            && groups[1..].iter().all(|group| group.len() == 3);
        let certain = groups.len() > 2 || !fraction.is_empty() || !matches!(mark, '.' | ',');
        let plain = format!("{}.{fraction}", groups.concat());
        plain_number(plain.as_bytes()).filter(|_| in_threes && certain)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    #[test]
    fn the_quick_way_to_read_a_number_agrees_with_the_general_one() {
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..50_000 {
            let length = random.random_range(0..22);
            let cell: Vec<_> =
                (0..length).map(|_| b"0123456789."[random.random_range(0..11)]).collect();
            assert_eq!(plain_number(&cell), any_number(&cell), "{}", quoted(&cell));
        }
    }
}
