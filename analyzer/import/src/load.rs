//! Gives each file to its reader, and decides which faults end the work.

use crate::archive::Archive;
use crate::error::{Error, Fault, Warnings, some_of};
use crate::exporters::Scrapes;
use crate::files::{self, Input, Source};
use crate::names::{FileNames, Naming, Origin};
use crate::progress::{Bar, Progress};
use crate::read::{self, Dumps, File, KNOWN_KINDS, Kind, Traces, Unusable, Whole};
use crate::recording::{Builder, Recording};
use crate::supplement::Supplement;
use rayon::iter::{IntoParallelRefIterator, ParallelIterator};
use std::path::PathBuf;

/// Files are opened this many at a time for each core.
const FILES_PER_CORE: usize = 8;

/// Reads files, and the files in folders and archives. `-` is standard input.
pub fn load(paths: &[PathBuf], progress: Progress) -> Result<Recording, Error> {
    load_with_metrics(paths, progress, |_| Ok(false))
}

/// The same, with metrics from elsewhere. `fetch` gives the next stretch of time, or says that
/// there is none left.
pub fn load_with_metrics(
    paths: &[PathBuf],
    progress: Progress,
    mut fetch: impl FnMut(&mut Scrapes) -> Result<bool, String>,
) -> Result<Recording, Error> {
    let mut loader = Loader::default();
    let inputs = files::find(paths, &mut loader.warnings)?;
    let bar = Bar::new(progress, "Reading", inputs.iter().filter_map(|input| input.bytes).sum());
    loader.take_all(&inputs, &bar)?;
    while fetch(&mut loader.scrapes).map_err(Error::general)? {
        loader.scrapes.store(&mut loader.builder).map_err(Error::general)?;
    }
    let mut supplement = Supplement::default();
    loader.store(&mut supplement).map_err(Error::general)?;
    loader.read_nameless(&bar, &mut supplement)?;
    loader.finish(paths, supplement)
}

/// What came of opening a file. That needs nothing from other files, so all cores do it at once.
enum Opened {
    /// Its rows go straight into the recording, one file after another.
    Rows(Kind, Source),
    Whole(Whole),
    Archive(Vec<Input>),
    /// It is of a known kind, or nearly, and gives nothing for this reason.
    Useless(String),
    Foreign,
}

fn open(input: &Input, bar: &Bar) -> Result<Opened, Fault> {
    let useless =
        |cause: String| if input.named { Err(cause.into()) } else { Ok(Opened::Useless(cause)) };
    let mut source = match Source::open(input, bar) {
        Ok(source) => source,
        Err(error) => return useless(error.to_string()),
    };
    if let Some(archive) = Archive::of(&source.head) {
        if input.member.is_some() {
            return useless("it is an archive within an archive; unpack the outer one".into());
        }
        let unpacked = match source.damage.take() {
            Some(error) => Err(error),
            None => archive.unpack(input, source),
        };
        return match unpacked {
            Ok(members) if members.is_empty() => Ok(Opened::Foreign),
            Ok(members) => Ok(Opened::Archive(members)),
            Err(error) => useless(format!("cannot unpack it: {error}")),
        };
    }
    let kind = Kind::of(&source.head);
    let is_stray = matches!(kind, Err(Unusable::Foreign)) && !input.named;
    if let Some(error) = source.damage.take().filter(|_| !is_stray) {
        return Err(error.into());
    }
    match kind {
        Ok(Kind::Whole(format)) => {
            Ok(format.read(source, &input.path)?.map_or_else(Opened::Useless, Opened::Whole))
        }
        Ok(kind) => Ok(Opened::Rows(kind, source)),
        Err(Unusable::Empty) => Ok(Opened::Useless("the file is empty".into())),
        Err(Unusable::Lacks(cause)) => useless(cause),
        Err(Unusable::Foreign) => Ok(Opened::Foreign),
    }
}

#[derive(Default)]
struct Loader {
    builder: Builder,
    traces: Traces,
    dumps: Dumps,
    scrapes: Scrapes,
    /// Files that name no host go last, to be matched with the hosts that the others name. Only a
    /// pipe is kept open.
    nameless: Vec<(Input, Naming, Option<Source>)>,
    warnings: Warnings,
    useless: Vec<(PathBuf, String)>,
    foreign: Vec<PathBuf>,
}

impl Loader {
    fn take_all(&mut self, inputs: &[Input], bar: &Bar) -> Result<(), Error> {
        for inputs in inputs.chunks(FILES_PER_CORE * rayon::current_num_threads()) {
            let opened: Vec<_> = inputs.par_iter().map(|input| open(input, bar)).collect();
            for (input, opened) in inputs.iter().zip(opened) {
                self.take(input, opened.map_err(|fault| Error::new(&input.path, fault))?, bar)?;
            }
        }
        Ok(())
    }

    fn take(&mut self, input: &Input, opened: Opened, bar: &Bar) -> Result<(), Error> {
        let path = &input.path;
        let refuse = |cause: String| Error::new(path, cause);
        match opened {
            Opened::Rows(kind, source) => match kind.naming() {
                Some(naming) => {
                    let pipe = input.bytes.is_none().then_some(source);
                    self.nameless.push((input.clone(), naming, pipe));
                }
                None => self.read(input, &kind, source, Origin::default())?,
            },
            Opened::Whole(Whole::Trace(trace)) => self.traces.add(trace, path).map_err(refuse)?,
            Opened::Whole(Whole::Dump(dump)) => self.dumps.add(dump, path).map_err(refuse)?,
            Opened::Archive(members) => self.take_all(&members, bar)?,
            Opened::Useless(cause) => self.useless.push((path.clone(), cause)),
            Opened::Foreign if input.named => {
                return Err(refuse(format!("the file is of no known kind. {KNOWN_KINDS}")));
            }
            Opened::Foreign => self.foreign.push(path.clone()),
        }
        Ok(())
    }

    fn read(
        &mut self,
        input: &Input,
        kind: &Kind,
        source: Source,
        origin: Origin,
    ) -> Result<(), Error> {
        let Loader { builder, scrapes, warnings, .. } = self;
        let mut file = File { path: &input.path, origin, builder, scrapes, warnings };
        let rows = read::rows(kind, source, &mut file);
        if rows.map_err(|fault| Error::new(&input.path, fault))? == 0 {
            self.useless.push((input.path.clone(), kind.why_empty().into()));
        }
        Ok(())
    }

    /// Stores the kinds that can be put in order only once all of their files have been read.
    fn store(&mut self, supplement: &mut Supplement) -> Result<(), String> {
        let Loader { builder, traces, dumps, scrapes, warnings, .. } = self;
        std::mem::take(traces).store(builder, supplement, warnings)?;
        std::mem::take(dumps).store(builder, supplement, warnings)?;
        scrapes.store(builder)?;
        scrapes.tell(supplement, warnings);
        Ok(())
    }

    fn read_nameless(&mut self, bar: &Bar, supplement: &mut Supplement) -> Result<(), Error> {
        let nameless = std::mem::take(&mut self.nameless);
        let files = nameless.iter().map(|(input, naming, _)| (&*input.path, *naming));
        let known = self.builder.host_names();
        let names = FileNames::new(files, known.clone());
        for (input, naming, pipe) in nameless {
            let source = pipe.map_or_else(|| Source::open(&input, bar), Ok);
            let source = source.map_err(|error| Error::new(&input.path, error))?;
            let origin = names.origin(&input.path, naming);
            if !known.contains(&origin.host) {
                supplement.guessed_hosts.insert(origin.host.clone());
            }
            if let Ok(kind) = Kind::of(&source.head) {
                self.read(&input, &kind, source, origin)?;
            }
        }
        names.warn(&mut self.warnings);
        Ok(())
    }

    fn finish(mut self, paths: &[PathBuf], supplement: Supplement) -> Result<Recording, Error> {
        let foreign = some_of(self.foreign.iter().map(|path| path.display()));
        let given = some_of(paths.iter().map(|path| path.display()));
        if self.builder.is_empty() && supplement.dumps.is_none() {
            let found =
                if foreign.is_empty() { String::new() } else { format!(", only {foreign}") };
            if let Some(cause) = self.scrapes.namesakes() {
                return Err(Error::general(format!("{given}: {cause}")));
            }
            return Err(match self.useless.into_iter().next() {
                Some((path, cause)) => Error::new(&path, cause),
                None => Error::general(format!("{given}: no recording{found}. {KNOWN_KINDS}")),
            });
        }
        for (path, cause) in self.useless {
            self.warnings.add(Error::new(&path, format!("skipped: {cause}")));
        }
        if !foreign.is_empty() {
            self.warnings.add(format!("skipped, being of no known kind: {foreign}"));
        }
        self.builder
            .finish(supplement, self.warnings)
            .map_err(|cause| Error::general(format!("{given}: {cause}")))
    }
}
