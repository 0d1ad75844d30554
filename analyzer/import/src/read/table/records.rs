//! Splits CSV into records of bounded size, and knows the line of each.

use crate::error::Fault;
use csv_core::ReadRecordResult;
use std::io::BufRead;

const MAX_RECORD_BYTES: usize = 1 << 20;
const MAX_CELLS: usize = 16_384;

pub struct Records<R> {
    reader: R,
    parser: csv_core::Reader,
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
        let start = if index == 0 { 0 } else { self.ends[index - 1] };
        match self.bytes[start..end].trim_ascii() {
            // The parser takes a quote after a space for text.
            [b'"', inner @ .., b'"'] => inner,
            cell => cell,
        }
    }

    pub fn cells(self) -> impl Iterator<Item = &'a [u8]> {
        (0..self.width()).map(move |index| self.cell(index))
    }
}

impl<R: BufRead> Records<R> {
    pub fn new(reader: R, separator: u8) -> Self {
        Records {
            reader,
            parser: csv_core::ReaderBuilder::new().delimiter(separator).build(),
            bytes: vec![0; MAX_RECORD_BYTES],
            ends: vec![0; MAX_CELLS],
            skipped_lines: 0,
            after_return: false,
        }
    }

    pub fn next_record(&mut self) -> Result<Option<Record<'_>>, Fault> {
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
                    return Ok(Some(Record { bytes, ends, line, terminated: last.is_some() }));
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
