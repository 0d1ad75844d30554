//! CSV: the timings, NIC and GPU tables, nvidia-smi's logs, and exported metrics.

mod cells;
mod counters;
mod layout;
mod metrics;
mod records;
mod smi;
mod times;
mod timings;

pub use layout::Layout;
pub use smi::SMI_COMMAND;
pub use times::local_time_s;

use super::File;
use super::torn::TornLines;
use crate::error::Fault;
use cells::{Column, Row};
use layout::{Table, column_name};
use records::{Record, Records};
use std::io::BufRead;
use std::ops::Range;

/// Spellings of one thing are remembered this many at a time.
const MAX_REMEMBERED: usize = 1 << 20;

pub fn read(layout: &Layout, reader: impl BufRead, file: &mut File) -> Result<u64, Fault> {
    match layout.table {
        Table::Timings => each_row(layout, reader, file, timings::reader(layout)),
        Table::Nic => each_row(layout, reader, file, counters::nic_reader(layout)),
        Table::Gpu => each_row(layout, reader, file, counters::gpu_reader(layout)),
        Table::Smi => each_row(layout, reader, file, smi::reader(layout)),
        Table::Metrics => {
            let before = file.scrapes.values();
            each_row(layout, reader, file, metrics::reader(layout))?;
            Ok((file.scrapes.values() - before) as u64)
        }
    }
}

fn each_row(
    layout: &Layout,
    reader: impl BufRead,
    file: &mut File,
    mut take: impl FnMut(&Row, &mut File) -> Result<(), String>,
) -> Result<u64, Fault> {
    let mut records = Records::new(reader, layout.separator);
    let (least, most) = (layout.least_width(), layout.names.len());
    let (mut rows, mut last_cell_bytes) = (0, 0);
    let mut torn = TornLines::default();
    // Odd rows with no sound one after them are no tear, but something else below the table.
    let mut footer = None;
    while let Some(record) = records.next_record()? {
        if record.line <= layout.header_line {
            continue;
        }
        // A line that was cut within its last number still parses, but is shorter than its like.
        let cell_bytes = record.cell(most - 1).len();
        let cut_short = !record.terminated && cell_bytes < last_cell_bytes;
        let too_wide = record.width() > most && record.cells().skip(most).any(|c| !c.is_empty());
        let is_misshapen = record.width() < least || too_wide || cut_short;
        let taken = if is_misshapen {
            Err(format!("the row has {} cells, and the header {most}", record.width()))
        } else {
            take(&Row { record, decimal_comma: layout.separator != b',' }, file)
        };
        match taken {
            Ok(()) => (rows, last_cell_bytes, footer) = (rows + 1, cell_bytes, None),
            Err(_) if is_filler(record, layout) => {}
            Err(_) if !record.terminated => file.skip_half_written(record.line),
            Err(_) if layout.table == Table::Smi && smi::is_message(record) => {
                let message = crate::error::quoted(record.cell(0));
                file.warn(record.line, format!("skipped nvidia-smi's message {message}"));
            }
            // Nobody edits nvidia-smi's log, so a cell that makes no sense there is torn too.
            Err(cause) if is_misshapen || layout.table == Table::Smi => {
                torn.skip(record.line, &cause, rows)?;
                footer =
                    footer.or((layout.table != Table::Smi).then(|| Fault::at(record.line, cause)));
            }
            Err(cause) => return Err(Fault::at(record.line, cause)),
        }
    }
    torn.finish(rows, file)?;
    footer.map_or(Ok(rows), Err)
}

/// An empty row, a comment, units under the header, or the header again, as joined files have it.
fn is_filler(record: Record, layout: &Layout) -> bool {
    let is_unit = |cell: &[u8]| cell.len() <= 8 && !cell.iter().any(u8::is_ascii_digit);
    record.cells().all(|cell| cell.is_empty() || cell == b"\x1a")
        || record.cell(0).starts_with(b"#")
        || record.cell(0).starts_with(b"```")
        || record.line == layout.header_line + 1
            && record.width() == layout.names.len()
            && record.cells().all(is_unit)
        || record.cells().map(column_name).eq(layout.names.iter().cloned())
}

/// Remembers what the cells that say whose a row is stand for, so that most rows skip that work.
struct Owners<T> {
    /// Runs of neighbouring columns.
    runs: Vec<Range<usize>>,
    key: Vec<u8>,
    known: foldhash::HashMap<Box<[u8]>, T>,
}

impl<T: Copy> Owners<T> {
    fn new(columns: impl IntoIterator<Item = Column>) -> Self {
        let present = columns.into_iter().filter(|column| column.is_present());
        let mut places: Vec<_> = present.map(|column| column.index).collect();
        places.sort_unstable();
        let runs =
            places.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len()).collect();
        Owners { runs, key: Vec::new(), known: Default::default() }
    }

    #[inline]
    fn get(&mut self, row: &Row, find: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
        self.key.clear();
        // No text in UTF-8 holds the bytes that end the key's parts.
        let mut add = |part: &[u8], end: u8| {
            self.key.extend_from_slice(part);
            self.key.push(end);
        };
        for run in &self.runs {
            match row.record.run(run) {
                Some(cells) => add(cells, 0xff),
                None => run.clone().for_each(|index| add(row.record.cell(index), 0xfe)),
            }
        }
        if let Some(&owner) = self.known.get(&*self.key) {
            return Ok(owner);
        }
        let owner = find()?;
        if self.known.len() >= MAX_REMEMBERED {
            self.known.clear();
        }
        if self.key.len() <= 1024 {
            self.known.insert(self.key[..].into(), owner);
        }
        Ok(owner)
    }
}
