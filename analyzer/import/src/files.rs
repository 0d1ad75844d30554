//! Finds the files, and opens them whether or not they are gzipped.

use crate::archive::Member;
use crate::error::{Error, Warnings};
use crate::progress::Bar;
use flate2::bufread::MultiGzDecoder;
use std::cell::Cell;
use std::collections::HashSet;
use std::fs;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};
use std::sync::mpsc;

pub const MAX_ENTRIES: usize = 500_000;
/// How many levels of folders may lie below one that is named.
const MAX_DEPTH: usize = 8;
/// A file's kind must show within this many bytes.
pub const HEAD_BYTES: u64 = 256 << 10;
const BUFFER_BYTES: usize = 256 << 10;
const BLOCKS_AHEAD: usize = 8;
pub const GZIP_MARK: &[u8] = b"\x1f\x8b";
pub const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// A file to read.
#[derive(Clone)]
pub struct Input {
    pub path: PathBuf,
    /// Named by the user rather than found in a folder, so it must be of a known kind.
    pub named: bool,
    /// `None` for a pipe, which can be read only once.
    pub bytes: Option<u64>,
    /// Where its bytes are, if it came out of an archive. `path` then only names it.
    pub member: Option<Member>,
}

/// The files that the paths name or hold, each once, in order of name.
pub fn find(paths: &[PathBuf], warnings: &mut Warnings) -> Result<Vec<Input>, Error> {
    let mut inputs = Vec::new();
    let mut seen = HashSet::new();
    let mut stack: Vec<_> = paths.iter().rev().map(|path| (path.clone(), 0)).collect();
    while let Some((path, depth)) = stack.pop() {
        let named = depth == 0;
        if !seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone())) {
            continue;
        }
        if named && path == Path::new("-") {
            inputs.push(Input { path, named, bytes: None, member: None });
            continue;
        }
        let visited = fs::metadata(&path).and_then(|about| {
            if about.is_dir() {
                let below = entries(&path, depth)?;
                stack.extend(below.into_iter().rev().map(|path| (path, depth + 1)));
            } else if named || about.is_file() {
                let bytes = about.is_file().then_some(about.len());
                inputs.push(Input { path: path.clone(), named, bytes, member: None });
            }
            Ok(())
        });
        match visited {
            Err(error) if named => return Err(Error::new(&path, error)),
            Err(error) => warnings.add(Error::new(&path, format!("skipped: {error}"))),
            Ok(()) => {}
        }
        if seen.len() + stack.len() > MAX_ENTRIES {
            let cause = format!("there are over {MAX_ENTRIES} files; name one job's folder");
            return Err(Error::general(cause));
        }
    }
    Ok(inputs)
}

fn entries(folder: &Path, depth: usize) -> io::Result<Vec<PathBuf>> {
    if depth > MAX_DEPTH {
        return Err(io::Error::other(format!("it is over {MAX_DEPTH} folders deep")));
    }
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder)?.take(MAX_ENTRIES + 1) {
        let entry = entry?;
        if !entry.file_name().as_encoded_bytes().starts_with(b".") {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}

/// An open file, unpacked, whose start can be looked at before it is read.
pub struct Source {
    pub head: Vec<u8>,
    /// Whether `head` is all there is.
    is_whole: bool,
    /// What ended `head` early.
    pub damage: Option<io::Error>,
    rest: Box<dyn Read + Send>,
}

impl Source {
    pub fn open(input: &Input, bar: &Bar) -> io::Result<Self> {
        let counted = |file| Box::new(Counted { file, bar: bar.clone() });
        let mut source = Source::new(match &input.member {
            Some(member) => Box::new(member.clone()),
            None if input.path == Path::new("-") => counted(Box::new(io::stdin())),
            None => counted(Box::new(fs::File::open(&input.path)?)),
        });
        if let Some(error) = source.damage {
            return Err(error);
        }
        if source.head.starts_with(GZIP_MARK) {
            let unpacked = Unpacked(MultiGzDecoder::new(source.into_reader()));
            source = Source::new(Box::new(unpacked));
        }
        if source.head.starts_with(BYTE_ORDER_MARK) {
            source.head.drain(..BYTE_ORDER_MARK.len());
        }
        Ok(source)
    }

    fn new(mut rest: Box<dyn Read + Send>) -> Self {
        let mut head = Vec::new();
        let damage = rest.by_ref().take(HEAD_BYTES).read_to_end(&mut head).err();
        Source { is_whole: (head.len() as u64) < HEAD_BYTES, head, damage, rest }
    }

    pub fn into_reader(self) -> BufReader<impl Read> {
        BufReader::with_capacity(BUFFER_BYTES, Cursor::new(self.head).chain(self.rest))
    }

    /// The whole file. A long one is read and unpacked on a thread of its own.
    pub fn read_ahead(self) -> io::Result<ReadAhead> {
        let Source { head, mut rest, is_whole, damage } = self;
        damage.map_or(Ok(()), Err)?;
        let (sender, blocks) = mpsc::sync_channel(BLOCKS_AHEAD);
        if !is_whole {
            std::thread::Builder::new().spawn(move || {
                loop {
                    let mut block = Vec::with_capacity(BUFFER_BYTES);
                    let read = rest.by_ref().take(BUFFER_BYTES as u64).read_to_end(&mut block);
                    let is_last = !matches!(read, Ok(BUFFER_BYTES));
                    if sender.send(read.map(|_| block)).is_err() || is_last {
                        break;
                    }
                }
            })?;
        }
        Ok(ReadAhead { block: Cursor::new(head), blocks })
    }
}

pub struct ReadAhead {
    block: Cursor<Vec<u8>>,
    blocks: mpsc::Receiver<io::Result<Vec<u8>>>,
}

impl BufRead for ReadAhead {
    #[inline]
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.block.fill_buf()?.is_empty()
            && let Ok(block) = self.blocks.recv()
        {
            self.block = Cursor::new(block?);
        }
        self.block.fill_buf()
    }

    fn consume(&mut self, bytes: usize) {
        self.block.consume(bytes);
    }
}

impl Read for ReadAhead {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?;
        self.block.read(buffer)
    }
}

struct Counted {
    file: Box<dyn Read + Send>,
    bar: Bar,
}

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read(buffer).inspect(|&bytes| self.bar.advance(bytes as u64))
    }
}

/// Says that an error is gzip's, and what to do about it.
struct Unpacked<R>(R);

impl<R: Read> Read for Unpacked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| {
            let remedy = "copy the file again, or unpack what is left with zcat";
            let cause = format!("the gzip data is cut short or damaged ({error}); {remedy}");
            io::Error::new(error.kind(), cause)
        })
    }
}

/// Fails once a budget of bytes is spent, so that one huge value cannot fill the memory.
pub struct Rationed<'a, R> {
    pub reader: R,
    pub budget: &'a Cell<u64>,
    pub refusal: &'static str,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self.reader.read(buffer)?;
        let left = self.budget.get().checked_sub(bytes as u64);
        self.budget.set(left.ok_or_else(|| io::Error::other(self.refusal))?);
        Ok(bytes)
    }
}
