use super::*;
use crate::Agent;
use crate::fixture::Tree;
use serde_json::json;

const SLURM_JOB_7: &str = "0::/system.slice/slurmstepd.scope/job_7/step_0/user/task_0";
const POD: &str = "0a1b2c3d-1111-2222-3333-444455556666";

fn named(job: &JobRef) -> String {
    format!("{} {}", job.id, job.attempt)
}

fn found(cgroup: &str, environment: &str) -> Option<(String, Proof)> {
    let procfs = Tree::new();
    procfs.process(1, 1000, cgroup, environment);
    process::identify(procfs.path(), 1).unwrap().job.map(|(job, proof)| (named(&job), proof))
}

/// The job that a process's timings go to when they name `job`.
fn admit(agent: &Agent, pid: u32, uid: u32, job: Option<&str>) -> Result<String, Refusal> {
    let claim = Claim { job: job.map(Into::into), attempt: Some(9), ..Claim::default() };
    agent.jobs.admit(Sender { pid, uid }, &claim, 0.0, |_| {}).map(|process| named(&process.job))
}

#[test]
fn each_scheduler_names_its_job_and_attempt() {
    use Proof::*;
    let user_scope = "0::/user.slice/user-1000.slice/user@1000.service/slurm/job_7";
    for (cgroup, environment, job, proof) in [
        (SLURM_JOB_7, "SLURM_JOB_ID=8 SLURM_RESTART_COUNT=2", "7 2", Kernel),
        ("5:cpu:/\n4:memory:/slurm/uid_1000/job_7/step_batch/task_0", "", "7 0", Kernel),
        (
            "0::/system.slice/slurmstepd.scope/s5K1KKYAYG5D00/step_0",
            "SLURM_JOB_ID=8",
            "8 0",
            Stated,
        ),
        (
            user_scope,
            "SLURM_JOB_ID=8 TORCHELASTIC_RUN_ID=r TORCHELASTIC_RESTART_COUNT=3",
            "8 0",
            Stated,
        ),
        ("", "AWS_BATCH_JOB_ID=ab-12#3 AWS_BATCH_JOB_ATTEMPT=2", "ab-12 2", Stated),
        ("", "TORCHELASTIC_RUN_ID=r TORCHELASTIC_RESTART_COUNT=3", "r 3", Stated),
        ("", "TORCHELASTIC_RUN_ID=none MASTER_ADDR=head MASTER_PORT=5", "torch-head:5 0", Guessed),
    ] {
        assert_eq!(found(cgroup, environment), Some((job.into(), proof)), "{environment}");
    }
    assert_eq!(found("0::/job_7", "NOT_SLURM_JOB_ID=8 SLURM_JOB_ID="), None);
    assert_eq!(found("", &format!("SLURM_JOB_ID={}", "8".repeat(256))), None);
}

#[test]
fn single_host_jobs_that_meet_on_loopback_are_named_after_their_host() {
    let job = found("", "MASTER_ADDR=127.0.0.1 MASTER_PORT=5").unwrap().0;
    assert_eq!(job, format!("torch-{}:5 0", crate::args::kernel_host_name()));
}

#[test]
fn a_job_ad_is_read_inside_the_root_of_its_process_and_only_from_a_file() {
    let procfs = Tree::new();
    let ad = "ClusterId = 12\nProcId = 3\nNumShadowStarts = 2\nGlobalJobId = \"a@sub#12.3#1700\"\n";
    procfs.write("1/root/scratch/.job.ad", ad);
    procfs.write("1/root/parallel", format!("{ad}JobUniverse = 11"));
    procfs.write("outside", ad);
    std::os::unix::fs::symlink(procfs.path().join("outside"), procfs.path().join("1/root/link"))
        .unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, procfs.path().join("1/root/pipe"), 0o600.into()).unwrap();
    for (environment, job) in [
        ("_CONDOR_JOB_AD=/scratch/.job.ad", Some("a@sub#12.3 1")),
        ("_CONDOR_JOB_AD=/gone _CONDOR_SCRATCH_DIR=/scratch", Some("a@sub#12.3 1")),
        ("_CONDOR_JOB_AD=/parallel", Some("a@sub#12.0 1")),
        ("_CONDOR_JOB_AD=../../outside", None),
        ("_CONDOR_JOB_AD=/link", None),
        ("_CONDOR_JOB_AD=/pipe", None),
    ] {
        procfs.process(1, 1000, "", environment);
        let found = process::identify(procfs.path(), 1).unwrap().job;
        assert_eq!(found.map(|(job, _)| named(&job)).as_deref(), job, "{environment}");
    }
}

#[test]
fn pods_belong_to_their_outermost_workload() {
    let job = |labels: serde_json::Value, kind: &str| {
        let owners = json!([{"kind": kind, "name": "owner"}]);
        let pod =
            json!({"uid": POD, "namespace": "ml", "labels": labels, "ownerReferences": owners});
        let list = json!({"items": [{"metadata": pod}]}).to_string();
        kubernetes::parse(list.as_bytes()).unwrap()[POD].as_ref().map(named)
    };
    let jobset =
        json!({"jobset.sigs.k8s.io/jobset-name": "s", "jobset.sigs.k8s.io/restart-attempt": "4"});
    let kubeflow = json!({"training.kubeflow.org/job-name": "k", "training.kubeflow.org/operator-name": "mpi-operator"});
    assert_eq!(job(jobset, "Job").unwrap(), "ml/jobset/s 4");
    assert_eq!(job(kubeflow.clone(), "PyTorchJob").unwrap(), "ml/pytorchjob/k 0");
    assert_eq!(job(kubeflow, "Job").unwrap(), "ml/mpijob/k 0");
    assert_eq!(job(json!({}), "Job").unwrap(), "ml/job/owner 0");
    assert_eq!(job(json!({}), "ReplicaSet"), None);
}

#[test]
fn a_process_in_a_pod_waits_for_the_listing_and_then_cannot_name_another_job() {
    let underscored = POD.replace('-', "_");
    for cgroup in [
        format!("3:cpu:/kubepods/burstable/pod{POD}/abc"),
        format!("0::/../../../burstable/pod{POD}/abc"),
        format!("0::/kubepods.slice/kubepods-pod{underscored}.slice/cri-containerd-abc.scope"),
    ] {
        let procfs = Tree::new();
        procfs.process(1, 0, &cgroup, "SLURM_JOB_ID=8");
        let agent = procfs.agent(&["--kubernetes=http://127.0.0.1:1"]);
        assert_eq!(admit(&agent, 1, 0, Some("x")), Err(Refusal::PodNotListed));
        let pods = &agent.jobs.pods.as_ref().unwrap().jobs;
        lock(pods).insert(POD.into(), process::job("ml/job/a", None));
        assert_eq!(admit(&agent, 1, 0, Some("x")).unwrap(), "ml/job/a 0");
        lock(pods).insert(POD.into(), None);
        assert_eq!(admit(&agent, 1, 0, Some("x")).unwrap(), "8 0");
    }
}

#[test]
fn a_claimed_job_counts_only_for_a_process_that_has_no_other() {
    let procfs = Tree::new();
    procfs.process(1, 1000, SLURM_JOB_7, "");
    procfs.process(2, 1000, "", "MASTER_ADDR=head MASTER_PORT=5");
    procfs.process(3, 1000, "", "");
    let agent = procfs.agent(&[]);
    let jobs = [1, 2, 3, 4].map(|pid| admit(&agent, pid, 1000, Some("x")).unwrap());
    assert_eq!(jobs, ["7 0", "x 9", "x 9", "x 9"]);
    assert_eq!(admit(&agent, 3, 1000, None).unwrap(), "default 9");
    let fixed = procfs.agent(&["--job", "all", "--attempt", "1"]);
    assert_eq!(admit(&fixed, 1, 1000, Some("x")).unwrap(), "all 1");
}

#[test]
fn one_user_cannot_write_into_anothers_job_or_squat_on_it() {
    let procfs = Tree::new();
    procfs.process(1, 1000, SLURM_JOB_7, "");
    procfs.process(2, 2000, "", "SLURM_JOB_ID=7");
    procfs.process(3, 2000, "", "");
    let agent = procfs.agent(&[]);
    assert!(admit(&agent, 2, 2000, None).is_ok());
    assert!(agent.jobs.gpu_user(1, None, 0.0).is_some());
    assert_eq!(admit(&agent, 2, 2000, None), Err(Refusal::AnotherUsersJob));
    assert_eq!(admit(&agent, 3, 2000, Some("7")), Err(Refusal::AnotherUsersJob));
    assert_eq!(agent.jobs.gpu_user(2, None, 0.0), None);
    assert_eq!(agent.jobs.sweep(GRACE_S + 1.0).len(), 1, "the squatter's rank ends");
}

#[test]
fn a_probe_on_a_gpu_is_no_job() {
    let procfs = Tree::new();
    procfs.process(1, 1000, SLURM_JOB_7, "LAGGARD_IN_PROBE=1");
    assert_eq!(procfs.agent(&[]).jobs.gpu_user(1, None, 0.0), None);
}

#[test]
fn a_user_who_floods_the_agent_leaves_room_for_others() {
    let agent = Tree::new().agent(&[]);
    let admitted = (0..1000).filter(|n| admit(&agent, 1, 1000, Some(&n.to_string())).is_ok());
    assert_eq!(admitted.count(), MAX_PROCESSES_FOR_USER);
    assert!(admit(&agent, 2, 2000, Some("999")).is_ok());
}

#[test]
fn siblings_that_inherit_one_rank_are_kept_apart_and_a_successor_takes_it_over() {
    let procfs = Tree::new();
    (1..=3).for_each(|pid| procfs.process(pid, 1000, SLURM_JOB_7, "SLURM_PROCID=0 RANK=5"));
    let agent = procfs.agent(&[]);
    let id = |pid| {
        agent.jobs.admit(Sender { pid, uid: 1000 }, &Claim::default(), 0.0, |_| {}).unwrap().id
    };
    assert_eq!([id(1), id(2), id(1)], [ProcessId::Rank(5), ProcessId::Pid(2), ProcessId::Rank(5)]);
    assert_eq!(agent.jobs.gpu_user(2, None, 0.0).unwrap().1, Some(ProcessId::Pid(2)));
    procfs.end_process(1);
    assert_eq!([id(3), id(2)], [ProcessId::Rank(5), ProcessId::Pid(2)]);
}

#[test]
fn a_rank_lives_as_long_as_its_process_and_a_reused_pid_is_another_process() {
    let procfs = Tree::new();
    procfs.process(1, 1000, SLURM_JOB_7, "");
    let agent = procfs.agent(&[]);
    admit(&agent, 1, 1000, None).unwrap();
    assert_eq!(agent.jobs.sweep(3600.0), []);
    procfs.process(1, 1000, "", "SLURM_JOB_ID=8");
    assert_eq!(named(&agent.jobs.sweep(3601.0)[0].job), "7 0");
    assert_eq!(admit(&agent, 1, 1000, None).unwrap(), "8 0");
}
