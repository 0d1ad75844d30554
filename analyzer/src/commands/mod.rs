//! The command line.

mod analyze;
mod demo;
mod history;
mod join_token;
mod remote;
mod report;
mod serve;
mod status;

use anyhow::{Context, Result};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
pub use remote::Remote;
use std::io::{ErrorKind, Write};

/// Finds the machine that slows a distributed training job.
#[derive(Parser)]
#[command(name = "laggard", version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Subcommand)]
enum Command {
    /// Run the analyzer on a simulated fleet, from a straggler to its dry-run report
    Demo(demo::Args),
    /// Replay recorded files through the detector
    Analyze(analyze::Args),
    /// Run an unchanged PyTorch job and find its slow rank, with nothing set up
    Run(crate::run::Args),
    /// Test idle hosts under a known load, as in `srun -N 64 laggard probe`
    Probe(crate::probe::Args),
    /// Run the analyzer: take agents' reports, judge jobs, serve the page and the API
    Serve(serve::Args),
    /// Print the settings with which any number of hosts join, each getting a token of its own
    JoinToken(join_token::Args),
    /// Show a running analyzer's fleet, worst job first
    Status,
    /// Add up the GPU-hours that were lost, by cause, job and host
    Report(report::Args),
    /// Find past jobs, show one or a host's record, or save one as a page
    #[command(subcommand)]
    History(history::Command),
    #[command(flatten)]
    Cases(crate::cases::cli::Command),
    /// Print a script that completes commands, as in `source <(laggard completions bash)`
    Completions { shell: clap_complete::Shell },
}

impl Cli {
    /// Reads the arguments. A command that reaches no analyzer does not show the flags for that.
    pub fn read() -> Cli {
        let mut command = Cli::command();
        command.build();
        let hide = |flag: clap::Arg| {
            let is_remote = flag.get_help_heading() == Some(remote::HEADING);
            flag.hide(is_remote)
        };
        for name in ["demo", "analyze", "run", "serve", "join-token", "completions"] {
            command = command.mut_subcommand(name, |local| local.mut_args(hide));
        }
        Cli::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit())
    }

    pub fn run(self) -> Result<()> {
        match self.command {
            Command::Demo(args) => block_on(demo::run(args, self.json)),
            Command::Analyze(args) => analyze::run(args, self.json),
            Command::Run(args) => crate::run::run(args, self.json),
            Command::Probe(args) => {
                std::process::exit(block_on(crate::probe::run(args, &self.remote, self.json))?)
            }
            Command::Serve(args) => block_on(serve::run(args)),
            Command::JoinToken(args) => join_token::run(args, self.json),
            Command::Status => block_on(status::run(&self.remote, self.json)),
            Command::Report(args) => block_on(report::run(args, &self.remote, self.json)),
            Command::History(command) => block_on(command.run(&self.remote, self.json)),
            Command::Cases(command) => block_on(command.run(self.json, || self.remote.connect())),
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "laggard", &mut script);
                let script = String::from_utf8(script)?;
                if self.json {
                    print_json(&serde_json::json!({ "script": script }))
                } else {
                    print(&script)
                }
            }
        }
    }
}

/// One thread serves all connections, which costs less than handing them between several.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(8)
        // An idle thread would keep the memory that its last work has freed.
        .thread_keep_alive(std::time::Duration::from_millis(100))
        .build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_timeout(std::time::Duration::from_secs(1));
    outcome
}

/// A reader that has seen enough, such as `head`, is no error.
pub fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Prints an answer of the analyzer's: as it came, or as lines. No name in those reaches the terminal
/// as a control sequence.
fn print_answer<T: serde::de::DeserializeOwned>(
    body: &[u8],
    json: bool,
    lines: impl FnOnce(T) -> Vec<String>,
) -> Result<()> {
    let unreadable = "the analyzer's answer cannot be read";
    if json {
        return print_json(&serde_json::from_slice::<serde_json::Value>(body).context(unreadable)?);
    }
    let lines = lines(serde_json::from_slice(body).context(unreadable)?);
    print(&String::from_iter(lines.iter().map(|line| crate::text::plain(line) + "\n")))
}

fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(&(serde_json::to_string_pretty(value)? + "\n"))
}
