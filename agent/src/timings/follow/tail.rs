//! The whole lines that are added to one file.

use laggard_telemetry::lines::MAX_LINE_BYTES;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// The most that is read from a file at a time, so that one cannot starve the others.
const MAX_READ_BYTES: u64 = 4 << 20;
const CHUNK_BYTES: u64 = 64 << 10;

pub struct Tail {
    file: File,
    offset: u64,
    /// The start of a line whose end has not come.
    partial: Vec<u8>,
    /// Whether the start of the present line is lost.
    skipping: bool,
}

impl Tail {
    pub fn new(file: File, offset: u64) -> Self {
        let mut before = *b"\n";
        let skipping =
            offset > 0 && (file.read_at(&mut before, offset - 1).is_err() || before != *b"\n");
        Tail { file, offset, partial: Vec::new(), skipping }
    }

    /// Gives `take` each new line, or `None` for one that is too long. Says whether any text came.
    pub fn read(&mut self, mut take: impl FnMut(Option<&[u8]>)) -> io::Result<bool> {
        let length = self.file.metadata()?.len();
        if length < self.offset {
            (self.offset, self.partial, self.skipping) = (0, Vec::new(), false);
        }
        let (from, to) = (self.offset, length.min(self.offset + MAX_READ_BYTES));
        while self.offset < to {
            let mut chunk = vec![0; (to - self.offset).min(CHUNK_BYTES) as usize];
            self.file.read_exact_at(&mut chunk, self.offset)?;
            self.offset += chunk.len() as u64;
            for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
                if !self.skipping {
                    self.partial.extend(piece);
                }
                if self.partial.len() > MAX_LINE_BYTES {
                    (self.partial, self.skipping) = (Vec::new(), true);
                    take(None);
                }
                if piece.ends_with(b"\n") && !std::mem::take(&mut self.skipping) {
                    take(Some(&self.partial));
                    self.partial.clear();
                }
            }
        }
        Ok(to > from)
    }
}
