//! `laggard probe`: runs known loads on idle hosts, and names those that fall behind.
//!
//! Every host is a member, which has PyTorch run the loads. The first also leads: it tells all what
//! to run, judges, and prints. If it fails, the next takes over with what the members have measured.

mod gpus;
mod history;
mod lead;
mod member;
mod python;
mod roster;
mod table;
mod wire;

use crate::commands::{Remote, print};
use crate::run::say;
use anyhow::{Context, Result, bail};
use history::History;
use laggard_probe::{HostResult, Outcome};
use member::Member;
use roster::{LEADERS, Roster};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::time::Instant;

/// The exit codes, besides 0 if all passed, 1 for an error and 2 for a mistake in the arguments.
const SOME_NAMED: i32 = 3;
const SOME_UNKNOWN: i32 = 4;
const JOIN_TIMEOUT_S: u16 = 20;
/// When the quick form's last step must have ended. The rest of its two minutes are for the results.
const QUICK: Duration = Duration::from_secs(110);
const LONG: Duration = Duration::from_secs(1800);

// A case adds flags to the operator's command, which may have them too.
#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    /// Load the devices for 20 minutes, so that thermal faults show
    #[arg(long)]
    long: bool,
    /// Print only the named hosts, as `sbatch --exclude` takes them
    #[arg(long, conflicts_with = "json")]
    exclude_list: bool,
    /// All the hosts, in the same order on each, where neither srun nor torchrun starts the probe
    #[arg(long, value_name = "NAME[=ADDRESS],...", value_delimiter = ',')]
    hosts: Vec<String>,
    /// This host's name as its agent has it [default: Slurm's name for it, or the kernel's]
    #[arg(long, value_name = "NAME", env = "LAGGARD_HOST")]
    host: Option<String>,
    /// The cluster that this host belongs to
    #[arg(long, value_name = "NAME", env = "LAGGARD_CLUSTER", default_value = "default")]
    cluster: String,
    /// A Python that has PyTorch [default: that of the wheel's environment, or python3]
    #[arg(long, value_name = "PATH", env = "LAGGARD_PYTHON")]
    python: Option<PathBuf>,
    /// Probe the processor, although the host has GPUs
    #[arg(long)]
    cpu: bool,
    /// Where the leading host listens for the others
    #[arg(long, default_value_t = 9472)]
    port: u16,
    /// How long to wait for the other hosts to start
    #[arg(long, value_name = "SECONDS", default_value_t = JOIN_TIMEOUT_S)]
    join_timeout: u16,
    /// Where results are kept without --analyzer [default: ~/.local/state/laggard/probes]
    #[arg(long, value_name = "DIR")]
    history: Option<PathBuf>,
    /// The run's name. A case gives one, and counts only that run's results
    #[arg(long, value_name = "NAME")]
    run: Option<String>,
}

impl Args {
    fn join_timeout(&self) -> Duration {
        Duration::from_secs(self.join_timeout.into())
    }

    /// A longer wait for the hosts does not come out of the time for the tests.
    fn time_allowed(&self) -> Duration {
        let extra = Duration::from_secs(self.join_timeout.saturating_sub(JOIN_TIMEOUT_S).into());
        extra + if self.long { LONG } else { QUICK }
    }
}

/// Gives the exit code. That of a host that does not lead is 0, so that no launcher ends the others.
pub async fn run(args: Args, remote: &Remote, json: bool) -> Result<i32> {
    let began = Instant::now();
    let Some(mut roster) = Roster::find(&args, |name| std::env::var(name).ok())? else {
        return Ok(0);
    };
    let history = History::new(&args, remote, &roster.host)?;
    let mut member = Member::start(&args, &history, &roster.host);
    for leader in 0..LEADERS {
        if leader == roster.number {
            return lead_and_print(&args, roster, member, began, json).await;
        }
        let Some(address) = roster.address(leader).await else { break };
        match member.follow((&address, args.port), &mut roster).await {
            Ok(result) => {
                match result {
                    Some(result) => member.keep(result).await,
                    None => say(&format!("{} came too late; see --join-timeout", roster.host)),
                }
                return Ok(0);
            }
            Err(why) => {
                say(&format!("{} has lost the leading host, {address}: {why:#}", roster.host))
            }
        }
    }
    bail!(
        "no host leads the run. Do the first hosts' names resolve, and is their port {} open?",
        args.port
    )
}

async fn lead_and_print(
    args: &Args,
    roster: Roster,
    mut member: Member<'_>,
    began: Instant,
    json: bool,
) -> Result<i32> {
    let listener = listen(args.port, roster.names.len()).await;
    let listener = listener.with_context(|| {
        format!("cannot listen on port {}; is another probe running?", args.port)
    })?;
    let (own, mut own_roster) = (("127.0.0.1", listener.local_addr()?.port()), roster.clone());
    let (results, _) = tokio::join!(
        lead::run(listener, &roster, args, began),
        member.follow(own, &mut own_roster)
    );
    let results = results?;
    print(&match (json, args.exclude_list) {
        (true, _) => table::json(&results),
        (_, true) => table::exclude_list(&results) + "\n",
        _ => table::text(&results),
    })?;
    member.keep(results[roster.number].clone()).await;
    Ok(exit_code(&results))
}

async fn listen(port: u16, hosts: usize) -> std::io::Result<TcpListener> {
    if hosts == 1 {
        return TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await;
    }
    crate::server::raise_file_limit();
    let everywhere = [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
    TcpListener::bind(&everywhere[..]).await
}

fn exit_code(results: &[HostResult]) -> i32 {
    if results.iter().any(|it| it.is_named) {
        SOME_NAMED
    } else if results.iter().any(|it| it.result != Outcome::Pass) {
        SOME_UNKNOWN
    } else {
        0
    }
}
