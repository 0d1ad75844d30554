//! Splits CSV into records of bounded size, and knows the line of each.

use crate::error::Fault;
use csv_core::ReadRecordResult;
use std::io::BufRead;
use std::ops::Range;

const MAX_RECORD_BYTES: usize = 1 << 20;
const MAX_CELLS: usize = 16_384;

pub struct Records<R> {
    reader: R,
    separator: u8,
    parser: csv_core::Reader,
    /// The bytes of the reader that the last record still borrows.
    lent: usize,
    bytes: Vec<u8>,
    ends: Vec<usize>,
    /// Line ends that the parser did not see.
    skipped_lines: u64,
    after_return: bool,
}

/// One record's cells.
#[derive(Clone, Copy)]
pub struct Record<'a> {
    bytes: &'a [u8],
    ends: &'a [usize],
    /// How many bytes lie between two cells.
    gap: usize,
    /// Where it starts, from 1.
    pub line: u64,
    /// False where the file ends with no line end.
    pub terminated: bool,
}

impl<'a> Record<'a> {
    pub fn width(&self) -> usize {
        self.ends.len()
    }

    /// A cell without the spaces around it. Empty past the last.
    #[inline]
    pub fn cell(&self, index: usize) -> &'a [u8] {
        let Some(&end) = self.ends.get(index) else { return &[] };
        let start = if index == 0 { 0 } else { self.ends[index - 1] + self.gap };
        match self.bytes[start..end].trim_ascii() {
            // The parser takes a quote after a space for text.
            [b'"', inner @ .., b'"'] => inner,
            cell => cell,
        }
    }

    /// Bytes that are equal in two records only if a run of cells is. `None` after quotes.
    #[inline]
    pub fn run(&self, cells: &Range<usize>) -> Option<&'a [u8]> {
        let end = *self.ends.get(cells.end - 1).filter(|_| self.gap == 1)?;
        Some(&self.bytes[cells.start.checked_sub(1).map_or(0, |cell| self.ends[cell] + 1)..end])
    }

    pub fn cells(self) -> impl Iterator<Item = &'a [u8]> {
        (0..self.width()).map(move |index| self.cell(index))
    }
}

impl<R: BufRead> Records<R> {
    pub fn new(reader: R, separator: u8) -> Self {
        Records {
            reader,
            separator,
            lent: 0,
            parser: csv_core::ReaderBuilder::new().delimiter(separator).build(),
            bytes: vec![0; MAX_RECORD_BYTES],
            ends: vec![0; MAX_CELLS],
            skipped_lines: 0,
            after_return: false,
        }
    }

    #[inline]
    pub fn next_record(&mut self) -> Result<Option<Record<'_>>, Fault> {
        self.reader.consume(std::mem::take(&mut self.lent));
        let line = self.parser.line() + self.skipped_lines;
        let fault = |error| Fault::at(line, error);
        // Nearly every row is a whole line with no quote, and splitting it in place is far quicker.
        let input = self.reader.fill_buf().map_err(fault)?;
        let end =
            memchr::memchr3(b'\n', b'\r', b'"', input).filter(|end| (1..MAX_CELLS).contains(end));
        let (end, line_end) = match end.map(|end| (end, &input[end..])) {
            Some((end, [b'\n', ..])) => (end, 1),
            Some((end, [b'\r', b'\n', ..])) => (end, 2),
            _ => return self.parse_record(),
        };
        let bytes = &self.reader.fill_buf().map_err(fault)?[..end];
        let cells = find_all(bytes, self.separator, &mut self.ends);
        self.ends[cells] = end;
        (self.lent, self.after_return) = (end + line_end, false);
        self.skipped_lines += 1;
        Ok(Some(Record { bytes, ends: &self.ends[..=cells], gap: 1, line, terminated: true }))
    }

    fn parse_record(&mut self) -> Result<Option<Record<'_>>, Fault> {
        let (mut filled, mut cells) = (0, 0);
        let mut start = None;
        loop {
            let line = start.unwrap_or(self.parser.line() + self.skipped_lines);
            let input = self.reader.fill_buf().map_err(|error| Fault::at(line, error))?;
            if let (None, Some(&byte @ (b'\r' | b'\n'))) = (start, input.first()) {
                self.skipped_lines += u64::from(byte == b'\r' || !self.after_return);
                self.after_return = byte == b'\r';
                self.reader.consume(1);
                continue;
            }
            start = Some(line);
            let (result, read, written, ended) =
                self.parser.read_record(input, &mut self.bytes[filled..], &mut self.ends[cells..]);
            let last = input[..read].last().copied();
            self.reader.consume(read);
            (filled, cells) = (filled + written, cells + ended);
            match result {
                ReadRecordResult::InputEmpty => {}
                ReadRecordResult::End => return Ok(None),
                ReadRecordResult::Record => {
                    self.after_return = last == Some(b'\r');
                    self.skipped_lines += u64::from(self.after_return);
                    let (bytes, ends) = (&self.bytes[..filled], &self.ends[..cells]);
                    if last.is_none() && bytes.contains(&b'\n') && cells > 0 {
                        return Err(Fault::at(line, "a quote in this row is never closed"));
                    }
                    return Ok(Some(Record {
                        bytes,
                        ends,
                        gap: 0,
                        line,
                        terminated: last.is_some(),
                    }));
                }
                ReadRecordResult::OutputFull | ReadRecordResult::OutputEndsFull => {
                    let limit = format!("1 MiB or {MAX_CELLS} cells");
                    let cause =
                        format!("the row is over {limit}, or a quote in it is never closed");
                    return Err(Fault::at(line, cause));
                }
            }
        }
    }
}

/// Writes where a byte occurs, looking at eight at a time, and gives how often it does.
#[inline]
fn find_all(bytes: &[u8], wanted: u8, places: &mut [usize]) -> usize {
    const LOW_BITS: u64 = 0x7f7f_7f7f_7f7f_7f7f;
    let (words, rest) = bytes.as_chunks::<8>();
    let mut count = 0;
    for (index, word) in words.iter().enumerate() {
        let differences = u64::from_le_bytes(*word) ^ u64::from_le_bytes([wanted; 8]);
        // The top bit of each byte that is zero.
        let mut matches = !(((differences & LOW_BITS) + LOW_BITS) | differences | LOW_BITS);
        while matches != 0 {
            places[count] = index * 8 + matches.trailing_zeros() as usize / 8;
            count += 1;
            matches &= matches - 1;
        }
    }
    for (at, &byte) in (words.len() * 8..).zip(rest) {
        places[count] = at;
        count += usize::from(byte == wanted);
    }
    count
}
