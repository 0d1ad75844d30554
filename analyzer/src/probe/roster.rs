//! Which hosts are in a run, as the flags, torchrun or srun say.

use super::Args;
use anyhow::{Context, Result, ensure};
use laggard_integrations::{hostlist, slurm_node_address};
use std::collections::{BTreeMap, BTreeSet};

pub const MAX_HOSTS: usize = 16_384;
/// How many of the first hosts may lead, one after another.
pub const LEADERS: usize = 3;

#[derive(Clone, Debug, PartialEq)]
pub struct Roster {
    pub host: String,
    /// This host's place among `names`.
    pub number: usize,
    /// torchrun gives no names, and hosts then bring their own.
    pub names: Vec<Option<String>>,
    /// Of the hosts that may lead, by number, as far as they are known.
    pub addresses: BTreeMap<usize, String>,
    /// The same on all hosts of one run. It keeps runs apart, and is no secret.
    pub key: String,
    is_from_slurm: bool,
}

impl Roster {
    /// `None` for a launcher's further processes on this host, since one does all the devices.
    pub fn find(args: &Args, variable: impl Fn(&str) -> Option<String>) -> Result<Option<Roster>> {
        let number = |name: &str| variable(name).and_then(|text| text.parse::<usize>().ok());
        if ["LOCAL_RANK", "SLURM_LOCALID"].into_iter().find_map(number).is_some_and(|it| it > 0) {
            return Ok(None);
        }
        let kernel_name = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let host = args.host.clone().or(variable("SLURMD_NODENAME")).unwrap_or_else(kernel_name);
        let torchrun = number("GROUP_RANK").zip(number("GROUP_WORLD_SIZE"));
        let mut roster = match (&args.hosts[..], torchrun, variable("SLURM_STEP_NODELIST")) {
            ([_, ..], ..) => Roster::of_list(&host, &args.hosts)?,
            (_, Some((number, count)), _) => {
                ensure!(number < count && count <= MAX_HOSTS, "a run has 1 to {MAX_HOSTS} hosts");
                let first = variable("MASTER_ADDR").context("MASTER_ADDR is not set")?;
                let key = variable("TORCHELASTIC_RUN_ID").unwrap_or_default();
                Roster {
                    host,
                    number,
                    names: vec![None; count],
                    addresses: [(0, first)].into(),
                    key,
                    is_from_slurm: false,
                }
            }
            (_, _, Some(list)) => {
                let names =
                    hostlist::expand(&list).context("SLURM_STEP_NODELIST cannot be read")?;
                let node = variable("SLURMD_NODENAME").unwrap_or_default();
                Roster {
                    host,
                    key: variable("SLURM_JOB_ID").unwrap_or_default(),
                    is_from_slurm: true,
                    ..Roster::of_list(&node, &names)?
                }
            }
            _ => Roster::of_list(&host, std::slice::from_ref(&host))?,
        };
        roster.key = args.run.clone().unwrap_or(roster.key);
        Ok(Some(roster))
    }

    /// Where a host that may lead is. A Slurm node's name need not resolve, and the controller is
    /// asked only then, since thousands of hosts would ask at once.
    pub async fn address(&self, leader: usize) -> Option<String> {
        let name = self.addresses.get(&leader)?;
        if self.is_from_slurm && tokio::net::lookup_host((&**name, 0)).await.is_err() {
            return Some(slurm_node_address(name).await.unwrap_or(name.clone()));
        }
        Some(name.clone())
    }

    fn of_list(host: &str, items: &[String]) -> Result<Roster> {
        let pairs = Vec::from_iter(items.iter().map(|it| it.split_once('=').unwrap_or((it, it))));
        let names = BTreeSet::from_iter(pairs.iter().map(|pair| pair.0));
        ensure!(pairs.len() <= MAX_HOSTS, "a run has 1 to {MAX_HOSTS} hosts");
        ensure!(names.len() == pairs.len() && !names.contains(""), "each host must be listed once");
        let place = |name: &str| pairs.iter().position(|pair| pair.0 == name);
        let number = place(host).or_else(|| place(host.split_once('.')?.0));
        let number =
            number.with_context(|| format!("{host:?} is not among the hosts; pass --host"))?;
        Ok(Roster {
            host: pairs[number].0.into(),
            number,
            names: pairs.iter().map(|pair| Some(pair.0.into())).collect(),
            addresses: pairs.iter().take(LEADERS).map(|pair| pair.1.into()).enumerate().collect(),
            key: String::new(),
            is_from_slurm: false,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::Parser;

    fn find(flags: &str, variables: &str) -> Result<Option<(String, usize, usize, String)>> {
        #[derive(Parser)]
        struct Command {
            #[command(flatten)]
            args: Args,
            #[arg(long)]
            json: bool,
        }
        let args = Command::parse_from(["probe"].into_iter().chain(flags.split_whitespace())).args;
        let set =
            BTreeMap::from_iter(variables.split_whitespace().filter_map(|it| it.split_once('=')));
        let roster = Roster::find(&args, |name| set.get(name).map(ToString::to_string))?;
        Ok(roster.map(|it| (it.host, it.number, it.names.len(), it.addresses[&0].clone())))
    }

    #[test]
    fn the_flags_come_before_torchrun_and_that_before_srun() {
        let srun = "SLURM_STEP_NODELIST=gpu[08-11] SLURMD_NODENAME=gpu10 SLURM_LOCALID=0";
        let torchrun =
            format!("{srun} GROUP_RANK=1 GROUP_WORLD_SIZE=3 MASTER_ADDR=head LOCAL_RANK=0");
        for (flags, variables, (host, number, count, first)) in [
            ("--host=a", "", ("a", 0, 1, "a")),
            ("", srun, ("gpu10", 2, 4, "gpu08")),
            ("", &torchrun, ("gpu10", 1, 3, "head")),
            ("--host=b.example --hosts=a=10.0.0.1,b", &torchrun, ("b", 1, 2, "10.0.0.1")),
        ] {
            assert_eq!(
                find(flags, variables).unwrap(),
                Some((host.into(), number, count, first.into()))
            );
        }
    }

    #[test]
    fn only_a_hosts_first_process_takes_part() {
        assert_eq!(find("", "SLURM_LOCALID=3").unwrap(), None);
        assert_eq!(find("", "SLURM_LOCALID=0 LOCAL_RANK=1").unwrap(), None);
    }

    #[test]
    fn a_list_that_cannot_be_is_refused() {
        for (flags, variables) in [
            ("--host=c --hosts=a,b", ""),
            ("--host=a --hosts=a,a", ""),
            ("", "GROUP_RANK=2 GROUP_WORLD_SIZE=2 MASTER_ADDR=head"),
            ("", "GROUP_RANK=0 GROUP_WORLD_SIZE=99999999999 MASTER_ADDR=head"),
            ("", "SLURM_STEP_NODELIST=a[1"),
        ] {
            assert!(find(flags, variables).is_err(), "{flags} {variables}");
        }
    }
}
