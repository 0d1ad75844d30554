//! Lines that two writers, or a crash, have torn in the middle of a log.

use super::File;
use crate::error::Fault;

/// With more than one line in this many torn, the file is not what it seems, or is too damaged to
/// trust. A margin: two loggers on one file tear about one line in a hundred.
const LINES_PER_TORN: u64 = 20;
/// So many torn lines, beyond that share, end the reading at once.
const PATIENCE: u64 = 1000;

#[derive(Default)]
pub struct TornLines {
    count: u64,
    /// The number of the first, and what is wrong with it.
    first: Option<(u64, String)>,
}

impl TornLines {
    /// Skips a line, after `sound` others.
    pub fn skip(&mut self, line: u64, cause: impl ToString, sound: u64) -> Result<(), Fault> {
        self.count += 1;
        let (line, cause) = self.first.get_or_insert_with(|| (line, cause.to_string()));
        let is_hopeless = self.count > PATIENCE + sound / LINES_PER_TORN;
        if is_hopeless { Err(Fault::at(*line, cause)) } else { Ok(()) }
    }

    pub fn finish(self, sound: u64, file: &mut File) -> Result<(), Fault> {
        let Some((line, cause)) = self.first else { return Ok(()) };
        if self.count > sound / LINES_PER_TORN {
            return Err(Fault::at(line, cause));
        }
        file.warn(
            line,
            format!("skipped {} torn line(s); in this, the first, {cause}", self.count),
        );
        Ok(())
    }
}
