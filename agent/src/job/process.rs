//! What procfs says of a process's job and rank.

use laggard_telemetry::sample::JobRef;
use laggard_telemetry::wire::MAX_NAME_BYTES;
use rustix::fs::{Mode, OFlags, ResolveFlags};
use std::fs::{File, read_to_string};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

const MAX_ENVIRONMENT_BYTES: u64 = 4 << 20;
const MAX_JOB_AD_BYTES: u64 = 1 << 20;
/// A task is a few launchers and shells below its `slurmstepd`.
const MAX_ANCESTORS: usize = 32;
const MAX_TITLE_BYTES: u64 = 256;
/// Under srun, torchrun's workers all inherit its `SLURM_PROCID`, so `RANK` comes first.
const RANK_VARIABLES: [&str; 5] =
    ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "_CONDOR_PROCNO"];

/// How far a job's name can be believed, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Proof {
    /// Made up from a launcher's address.
    Guessed,
    /// From something that the process's owner controls.
    Stated,
    /// From the process's cgroup.
    Kernel,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Identity {
    /// Tells it from an earlier process with the same PID.
    pub started: u64,
    pub uid: u32,
    pub job: Option<(JobRef, Proof)>,
    /// The UID of its Kubernetes pod.
    pub pod: Option<String>,
    pub rank: Option<u32>,
    /// Whether the agent was refused its environment.
    pub hidden: bool,
    /// Whether it belongs to `laggard probe`, whose loads are no job.
    pub is_probe: bool,
}

/// When a live process started, in clock ticks.
pub fn started(procfs: &Path, pid: u32) -> Option<u64> {
    let stat = std::fs::read(procfs.join(format!("{pid}/stat"))).ok()?;
    // The command's name, in brackets, may hold anything.
    let stat = String::from_utf8_lossy(&stat);
    let mut fields = stat.rsplit_once(')')?.1.split_ascii_whitespace();
    fields.next().filter(|state| !matches!(*state, "Z" | "X"))?;
    fields.nth(18)?.parse().ok()
}

/// `None` for a process that has gone.
pub fn identify(procfs: &Path, pid: u32) -> Option<Identity> {
    let folder = procfs.join(pid.to_string());
    let started = started(procfs, pid)?;
    let uid = status(&folder, "Uid:")?;
    let cgroups = read_to_string(folder.join("cgroup")).unwrap_or_default();
    let text = File::open(folder.join("environ")).and_then(|f| read(f, MAX_ENVIRONMENT_BYTES));
    let hidden = text.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied);
    let environment = Environment(text.unwrap_or_default());
    let job = slurm(procfs, pid, &cgroups, &environment)
        .or_else(|| Some((htcondor(&folder, &environment)?, Proof::Stated)))
        .or_else(|| Some((aws_batch(&environment)?, Proof::Stated)))
        .or_else(|| torchrun(&environment));
    let rank = RANK_VARIABLES.iter().find_map(|name| environment.number(name));
    let is_probe = environment.get("LAGGARD_IN_PROBE").is_some();
    Some(Identity { started, uid, job, pod: pod(&cgroups), rank, hidden, is_probe })
}

/// The first number on a line of a process's `status`.
fn status(process: &Path, label: &str) -> Option<u32> {
    let status = std::fs::read(process.join("status")).ok()?;
    String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| line.strip_prefix(label)?.split_ascii_whitespace().next()?.parse().ok())
}

fn read(file: File, limit: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.take(limit).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// It holds secrets, so it is dropped as soon as the few known variables are read.
struct Environment(String);

impl Environment {
    fn get(&self, name: &str) -> Option<&str> {
        let value = self.0.split('\0').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        value.filter(|value| !value.is_empty())
    }

    fn number(&self, name: &str) -> Option<u32> {
        self.get(name)?.parse().ok()
    }
}

pub fn job(id: &str, attempt: Option<u32>) -> Option<JobRef> {
    let job = || JobRef { id: id.into(), attempt: attempt.unwrap_or(0) };
    (1..=MAX_NAME_BYTES).contains(&id.len()).then(job)
}

/// The parts of each cgroup path that holds `marker`, but for paths that users name themselves.
///
/// In a cgroup namespace, paths lead from the agent's own cgroup and lack the part that they share.
fn cgroup_parts<'a>(cgroups: &'a str, marker: &'a str) -> impl Iterator<Item = &'a str> {
    let marked = move |line: &&str| line.contains(marker) || line.contains(":/../");
    let lines = cgroups.lines().filter(marked).filter(|line| !line.contains("/user@"));
    lines.flat_map(|line| line.split('/'))
}

fn slurm(
    procfs: &Path,
    pid: u32,
    cgroups: &str,
    environment: &Environment,
) -> Option<(JobRef, Proof)> {
    let proven = cgroup_parts(cgroups, "slurm")
        .find_map(|part| part.strip_prefix("job_")?.parse::<u32>().ok())
        .or_else(|| job_of_stepd(procfs, pid, sluid(cgroups)?));
    let (id, proof) = match proven {
        Some(id) => (id.to_string(), Proof::Kernel),
        None => (environment.get("SLURM_JOB_ID")?.into(), Proof::Stated),
    };
    Some((job(&id, environment.number("SLURM_RESTART_COUNT"))?, proof))
}

/// From 26.05, Slurm names a job's cgroup by its SLUID: `s` and 13 digits of Crockford's base 32.
fn sluid(cgroups: &str) -> Option<&str> {
    cgroup_parts(cgroups, "slurm").find(|part| {
        let is_digit = |byte: u8| byte.is_ascii_digit() || byte.is_ascii_uppercase();
        part.strip_prefix('s').is_some_and(|rest| rest.len() == 13 && rest.bytes().all(is_digit))
    })
}

/// A SLUID does not hold the job's id. The step's daemon has it in its title, `slurmstepd: [7.0]`,
/// and is an ancestor in the same job's cgroup that no user can pose as, since it is root's.
fn job_of_stepd(procfs: &Path, pid: u32, own_sluid: &str) -> Option<u32> {
    let folder = |pid: u32| procfs.join(pid.to_string());
    let parent = |process: &PathBuf| status(process, "PPid:").map(folder);
    let in_job = |process: &PathBuf| {
        read_to_string(process.join("cgroup")).is_ok_and(|text| sluid(&text) == Some(own_sluid))
    };
    let ancestors = std::iter::successors(parent(&folder(pid)), parent).take(MAX_ANCESTORS);
    ancestors.take_while(in_job).filter(|it| status(it, "Uid:") == Some(0)).find_map(|process| {
        let title = File::open(process.join("cmdline")).and_then(|f| read(f, MAX_TITLE_BYTES));
        title.ok()?.strip_prefix("slurmstepd: [")?.split_once('.')?.0.parse().ok()
    })
}

fn pod(cgroups: &str) -> Option<String> {
    cgroup_parts(cgroups, "kubepods").find_map(|part| {
        let uid = part.trim_end_matches(".slice").rsplit_once("pod")?.1.replace('_', "-");
        let sound = uid.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        (sound && (32..=36).contains(&uid.len())).then_some(uid)
    })
}

fn htcondor(process: &Path, environment: &Environment) -> Option<JobRef> {
    let in_scratch = environment.get("_CONDOR_SCRATCH_DIR").map(|dir| format!("{dir}/.job.ad"));
    let paths = [environment.get("_CONDOR_JOB_AD"), in_scratch.as_deref()];
    let ad = paths.into_iter().flatten().find_map(|path| job_ad(process, path).ok())?;
    let attribute = |name: &str| {
        let mut pairs = ad.lines().filter_map(|line| line.split_once('='));
        let (_, value) = pairs.find(|(key, _)| key.trim().eq_ignore_ascii_case(name))?;
        Some(value.trim().trim_matches('"'))
    };
    let number = |name| attribute(name)?.parse::<u32>().ok();
    let schedd = attribute("GlobalJobId")?.rsplitn(3, '#').nth(2)?;
    // All the procs of a parallel-universe cluster are one job.
    let proc = if number("JobUniverse") == Some(11) { 0 } else { number("ProcId")? };
    // NumJobStarts lags, but the schedd counts a shadow before the job starts.
    let attempt = number("NumShadowStarts").map(|starts| starts.saturating_sub(1));
    job(&format!("{schedd}#{}.{proc}", number("ClusterId")?), attempt)
}

/// The job's owner chooses the path, so it stays inside the process's root and must be a file.
fn job_ad(process: &Path, path: &str) -> io::Result<String> {
    let handle = OFlags::PATH | OFlags::CLOEXEC;
    let root = rustix::fs::open(process.join("root"), handle, Mode::empty())?;
    let inside = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    let open = |flags| rustix::fs::openat2(&root, path, flags, Mode::empty(), inside);
    if !File::from(open(handle)?).metadata()?.is_file() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let file = open(OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC)?;
    read(file.into(), MAX_JOB_AD_BYTES)
}

fn aws_batch(environment: &Environment) -> Option<JobRef> {
    let id = environment.get("AWS_BATCH_JOB_ID")?.split('#').next()?;
    job(id, environment.number("AWS_BATCH_JOB_ATTEMPT"))
}

fn torchrun(environment: &Environment) -> Option<(JobRef, Proof)> {
    let attempt = environment.number("TORCHELASTIC_RESTART_COUNT");
    if let Some(id) = environment.get("TORCHELASTIC_RUN_ID").filter(|id| *id != "none") {
        return Some((job(id, attempt)?, Proof::Stated));
    }
    // Every single-host job meets at the same loopback address.
    let address = match environment.get("MASTER_ADDR")? {
        "localhost" | "127.0.0.1" | "::1" | "0.0.0.0" => crate::args::kernel_host_name(),
        address => address.into(),
    };
    let id = format!("torch-{address}:{}", environment.number("MASTER_PORT")?);
    Some((job(&id, attempt)?, Proof::Guessed))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::Tree;

    const STEP: &str = "0::/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_0";

    /// The job of a task that says it is in job 8, below a shell and then this process.
    fn job_below(uid: u32, cgroup: &str, title: &str) -> (String, Proof) {
        let (procfs, task) = (Tree::new(), format!("{STEP}/user/task_0"));
        let processes =
            [(2, uid, cgroup, title), (3, 1000, &task, "sh"), (4, 1000, &task, "python")];
        for (pid, uid, cgroup, title) in processes {
            procfs.process(pid, uid, cgroup, "SLURM_JOB_ID=8 SLURM_RESTART_COUNT=1");
            procfs.write(format!("{pid}/status"), format!("PPid:\t{}\nUid:\t{uid}\t0\n", pid - 1));
            procfs.write(format!("{pid}/cmdline"), format!("{title}\0"));
        }
        let (job, proof) = identify(procfs.path(), 4).unwrap().job.unwrap();
        (format!("{} {}", job.id, job.attempt), proof)
    }

    #[test]
    fn a_cgroup_named_by_sluid_proves_the_job_of_its_step_daemon() {
        for title in ["slurmstepd: [7.0]", "slurmstepd: [7.batch stepmgr]"] {
            assert_eq!(
                job_below(0, &format!("{STEP}/slurm"), title),
                ("7 1".into(), Proof::Kernel)
            );
        }
    }

    #[test]
    fn a_title_counts_only_from_root_in_the_same_job() {
        let (own, other) = (format!("{STEP}/slurm"), STEP.replace("V500", "V600"));
        for (uid, cgroup) in [(1000, own), (0, other)] {
            assert_eq!(job_below(uid, &cgroup, "slurmstepd: [7.0]"), ("8 1".into(), Proof::Stated));
        }
    }
}
