//! Takes the recordings out of a tar or zip archive.
//!
//! They go into one temporary file that has no name, so a member's path is never used as a path,
//! and nothing is left behind however the program ends.

use crate::files::{BYTE_ORDER_MARK, GZIP_MARK, HEAD_BYTES, Input, MAX_ENTRIES, Rationed, Source};
use crate::read::{Kind, Unusable};
use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path};
use std::sync::Arc;

const MAX_UNPACKED_BYTES: u64 = 64 << 30;
/// Real traces and tables shrink up to 40 times, and a file made to fill a disk about 1,000 times.
const MAX_RATIO: u64 = 250;
/// What an archive may unpack to, however small it is.
const LEAST_ALLOWED_BYTES: u64 = 64 << 20;
const TOO_LARGE: &str = "the archive unpacks to over 250 times its size, or over 64 GiB; if it is \
    sound, unpack it and give the folder";
/// The most that a tar header may take, with its long name and attributes.
const MAX_HEADER_BYTES: u64 = 1 << 20;
const TAR_MARK: (usize, &[u8]) = (257, b"ustar");

#[derive(Clone, Copy)]
pub enum Archive {
    Tar,
    Zip,
}

/// One unpacked file. Reading it moves `offset` on.
#[derive(Clone)]
pub struct Member {
    spool: Arc<File>,
    offset: u64,
    end: u64,
}

impl Read for Member {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let most = (self.end - self.offset).min(buffer.len() as u64) as usize;
        let bytes = self.spool.read_at(&mut buffer[..most], self.offset)?;
        self.offset += bytes as u64;
        Ok(bytes)
    }
}

impl Archive {
    pub fn of(head: &[u8]) -> Option<Archive> {
        let is_tar = head.get(TAR_MARK.0..).is_some_and(|rest| rest.starts_with(TAR_MARK.1));
        is_tar.then_some(Archive::Tar).or(head.starts_with(b"PK\x03\x04").then_some(Archive::Zip))
    }

    /// The members that may be recordings, in order of name.
    pub fn unpack(self, input: &Input, source: Source) -> io::Result<Vec<Input>> {
        let allowed = input.bytes.map_or(u64::MAX, |bytes| bytes.saturating_mul(MAX_RATIO));
        let budget = Cell::new(allowed.clamp(LEAST_ALLOWED_BYTES, MAX_UNPACKED_BYTES));
        let file = Arc::new(tempfile::tempfile()?);
        let mut spool = Spool { archive: &input.path, file, members: Vec::new(), seen: 0 };
        match self {
            Archive::Tar => spool.tar(source.into_reader(), &budget)?,
            Archive::Zip if input.bytes.is_none() => {
                return Err(io::Error::other("a zip archive cannot come through a pipe; name it"));
            }
            Archive::Zip => spool.zip(&budget)?,
        }
        spool.members.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(spool.members)
    }
}

struct Spool<'a> {
    archive: &'a Path,
    file: Arc<File>,
    members: Vec<Input>,
    seen: usize,
}

impl Spool<'_> {
    fn tar(&mut self, reader: impl Read, budget: &Cell<u64>) -> io::Result<()> {
        let reader = Rationed { reader, budget, refusal: TOO_LARGE };
        let allowance = Cell::new(MAX_HEADER_BYTES);
        let refusal = "a header in the archive is over 1 MiB long";
        let mut archive = tar::Archive::new(Rationed { reader, budget: &allowance, refusal });
        for entry in archive.entries()? {
            let mut entry = entry?;
            allowance.set(entry.size().saturating_add(MAX_HEADER_BYTES));
            let (name, kind) = (entry.path()?.into_owned(), entry.header().entry_type());
            if entry.size() > budget.get() {
                return Err(io::Error::other(TOO_LARGE));
            }
            self.take(&name, kind.is_file(), &mut entry)?;
            // What is skipped must not leave its allowance to the next header.
            io::copy(&mut entry, &mut io::sink())?;
            allowance.set(MAX_HEADER_BYTES);
        }
        Ok(())
    }

    fn zip(&mut self, budget: &Cell<u64>) -> io::Result<()> {
        let mut archive = zip::ZipArchive::new(io::BufReader::new(File::open(self.archive)?))?;
        for index in 0..archive.len() {
            let entry = archive.by_index(index)?;
            if entry.size() > budget.get() {
                return Err(io::Error::other(TOO_LARGE));
            }
            let name = String::from_utf8_lossy(entry.name_raw()).replace('\\', "/");
            let is_file = entry.is_file();
            let entry = Rationed { reader: entry, budget, refusal: TOO_LARGE };
            self.take(name.as_ref(), is_file, entry)?;
        }
        Ok(())
    }

    fn take(&mut self, name: &Path, is_file: bool, mut entry: impl Read) -> io::Result<()> {
        self.seen += 1;
        if self.seen > MAX_ENTRIES {
            return Err(io::Error::other(format!("the archive has over {MAX_ENTRIES} members")));
        }
        let parts = || name.components().filter(|part| matches!(part, Component::Normal(_)));
        // Dumps lie in `.cache` by default, so only a hidden file is left out, and not a folder.
        if !is_file || name.file_name().is_none_or(|it| it.as_encoded_bytes().starts_with(b".")) {
            return Ok(());
        }
        let mut head = Vec::new();
        entry.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
        // A checkpoint is a zip archive too, and none of its gigabytes is worth copying.
        let kind = Kind::of(head.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&head));
        if matches!(kind, Err(Unusable::Foreign)) && !head.starts_with(GZIP_MARK) {
            return Ok(());
        }
        let mut file = &*self.file;
        let offset = file.stream_position()?;
        file.write_all(&head)?;
        let bytes = head.len() as u64 + io::copy(&mut entry, &mut file)?;
        let member = Some(Member { spool: self.file.clone(), offset, end: offset + bytes });
        let path = self.archive.components().chain(parts()).collect();
        self.members.push(Input { path, named: false, bytes: Some(bytes), member });
        Ok(())
    }
}
