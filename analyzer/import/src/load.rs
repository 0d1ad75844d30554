//! Gives each file to its reader, and decides which faults end the work.

use crate::error::{Error, Fault, Warnings, some_of};
use crate::files::{self, Input, Source};
use crate::names::FileNames;
use crate::progress::{Bar, Progress};
use crate::read::{self, File, KNOWN_KINDS, Kind, Traces, Unusable};
use crate::recording::{Builder, Recording};
use std::path::{Path, PathBuf};

/// Reads files, and the files in folders. `-` is standard input.
pub fn load(paths: &[PathBuf], progress: Progress) -> Result<Recording, Error> {
    let mut loader = Loader::default();
    let inputs = files::find(paths, &mut loader.warnings)?;
    let bar = Bar::new(progress, "Reading", inputs.iter().filter_map(|input| input.bytes).sum());

    // Files that name no host go last, to be matched with the hosts that the others name.
    let mut nameless = Vec::new();
    for input in &inputs {
        let Some((kind, source)) = loader.open(input, &bar)? else { continue };
        match kind.naming() {
            Some(naming) => nameless.push((input, naming, input.bytes.is_none().then_some(source))),
            None => loader.read(input, kind, source, None)?,
        }
    }
    let traces = std::mem::take(&mut loader.traces);
    let marked_step_s = traces.step_s();
    traces.store(&mut loader.builder, &mut loader.warnings).map_err(Error::general)?;
    let files = nameless.iter().map(|(input, naming, _)| (&*input.path, *naming));
    let names = FileNames::new(files, loader.builder.host_names());
    for (input, naming, pipe) in nameless {
        let source = pipe.map_or_else(|| Source::open(input, &bar), Ok);
        let source = source.map_err(|error| Error::new(&input.path, error))?;
        if let Ok(kind) = Kind::of(&source.head) {
            loader.read(input, kind, source, Some(names.origin(&input.path, naming)))?;
        }
    }
    names.warn(&mut loader.warnings);
    let mut recording = loader.finish(paths)?;
    recording.marked_step_s = marked_step_s;
    Ok(recording)
}

#[derive(Default)]
struct Loader<'a> {
    builder: Builder,
    traces: Traces,
    warnings: Warnings,
    /// Files of a known kind that gave nothing, with the reason.
    useless: Vec<(&'a Path, String)>,
    foreign: Vec<&'a Path>,
}

impl<'a> Loader<'a> {
    fn open(&mut self, input: &'a Input, bar: &Bar) -> Result<Option<(Kind, Source)>, Error> {
        let path = &*input.path;
        let mut source = match Source::open(input, bar) {
            Ok(source) => source,
            Err(error) if input.named => return Err(Error::new(path, error)),
            Err(error) => {
                self.useless.push((path, error.to_string()));
                return Ok(None);
            }
        };
        let kind = Kind::of(&source.head);
        let is_stray = matches!(kind, Err(Unusable::Foreign)) && !input.named;
        if let Some(error) = source.damage.take().filter(|_| !is_stray) {
            return Err(Error::new(path, error));
        }
        match kind {
            Ok(kind) => return Ok(Some((kind, source))),
            Err(Unusable::Empty) => self.useless.push((path, "the file is empty".into())),
            Err(Unusable::Lacks(cause)) if input.named => return Err(Error::new(path, cause)),
            Err(Unusable::Lacks(cause)) => self.useless.push((path, cause)),
            Err(Unusable::Foreign) if input.named => {
                return Err(Error::new(
                    path,
                    format!("the file is of no known kind. {KNOWN_KINDS}"),
                ));
            }
            Err(Unusable::Foreign) => self.foreign.push(path),
        }
        Ok(None)
    }

    fn read(
        &mut self,
        input: &'a Input,
        kind: Kind,
        source: Source,
        origin: Option<crate::names::Origin>,
    ) -> Result<(), Error> {
        let path = &*input.path;
        let (builder, warnings) = (&mut self.builder, &mut self.warnings);
        let mut file = File { path, origin: origin.unwrap_or_default(), builder, warnings };
        let rows = read::read(&kind, source, &mut file, &mut self.traces)
            .map_err(|fault: Fault| Error::new(path, fault))?;
        if rows == 0 {
            self.useless.push((path, kind.why_empty().into()));
        }
        Ok(())
    }

    fn finish(mut self, paths: &[PathBuf]) -> Result<Recording, Error> {
        let foreign = some_of(self.foreign.iter().map(|path| path.display()));
        let given = some_of(paths.iter().map(|path| path.display()));
        if self.builder.is_empty() {
            let found =
                if foreign.is_empty() { String::new() } else { format!(", only {foreign}") };
            return Err(match self.useless.into_iter().next() {
                Some((path, cause)) => Error::new(path, cause),
                None => Error::general(format!("{given}: no recording{found}. {KNOWN_KINDS}")),
            });
        }
        for (path, cause) in self.useless {
            self.warnings.add(Error::new(path, format!("skipped: {cause}")));
        }
        if !foreign.is_empty() {
            self.warnings.add(format!("skipped, being of no known kind: {foreign}"));
        }
        self.builder
            .finish(self.warnings)
            .map_err(|cause| Error::general(format!("{given}: {cause}")))
    }
}
