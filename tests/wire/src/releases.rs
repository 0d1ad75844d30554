//! What each release's agents send must keep its meaning.

use crate::{JOB_HOSTS, fixture, job, judge, pack, read};
use laggard_telemetry::report::*;
use laggard_telemetry::sample::{
    Call, GpuSample, JobRef, Op, PortSample, Process, ProcessId, Timing,
};
use laggard_telemetry::{Summariser, wire};
use prost::Message;

/// Every field of 0.1.0, each with a value of its own, so that a swap of tags shows.
#[allow(clippy::needless_update, reason = "later releases add fields")]
pub fn every_field() -> Batch {
    let wave = |start_s| Wave {
        start_s,
        intervals_ms: vec![101, 102],
        levels: vec![0, 255],
        full_scale: 0.75,
        instantaneous: true,
        ..Wave::default()
    };
    let track = Track {
        group: 11,
        op: Op::AllReduce.into(),
        group_size: Some(12),
        seqs_per_step: 13,
        stride: 14,
        from_seq: 15,
        age_s: 0.25,
        spans: vec![16, 17],
        own_us: vec![18, 19],
        collective_us: vec![20, 21],
        exchange_us: vec![22, 23],
        calls: vec![24, 25],
        ..Track::default()
    };
    let position = |op: Op, seq| Position { group: 26, op: op.into(), seq, ..Position::default() };
    let ops = "other all_reduce reduce_scatter all_gather all_to_all broadcast reduce gather scatter barrier send recv";
    let rank = Rank {
        number: 27,
        is_pid: true,
        gpu: Some(3),
        tracks: vec![track],
        neighbours: vec![Neighbour {
            group: 28,
            peer: 29,
            group_rank: Some(30),
            ..Neighbour::default()
        }],
        all_to_all_groups: vec![31],
        quiet_s: 32.0,
        stuck_in: Some(position(Op::AllGather, 33)),
        reached: ops.split(' ').map(|name| position(Op::parse(name), 34)).collect(),
        durations: vec![Durations {
            group: 35,
            op: Op::Send.into(),
            peer: Some(36),
            seqs: vec![37],
            durations_us: vec![38],
            ..Durations::default()
        }],
        pattern: 39,
        ..Rank::default()
    };
    let gpu = Gpu {
        index: 3,
        uuid: "GPU-1".into(),
        model: "H100".into(),
        utilization: Some(0.91),
        sm_active: Some(0.82),
        tensor_active: Some(0.53),
        power_w: Some(604.0),
        computing: Some(0.75),
        loaded_clock_mhz: Some(1976.0),
        thermal_throttle: Some(0.07),
        power_brake: Some(0.08),
        temperature_c: Some(69.0),
        pcie_generation: Some(5),
        pcie_width: Some(16),
        pcie_replays_per_s: Some(40.0),
        nvlink_errors_per_s: Some(41.0),
        ecc_errors_per_s: Some(42.0),
        xids: vec![43, 79],
        longest_idle_s: Some(0.44),
        ..Gpu::default()
    };
    let port = Port {
        name: "mlx5_0:1".into(),
        tx_bytes_per_s: Some(45e8),
        rx_bytes_per_s: Some(46e8),
        link_rate_bps: Some(4e11),
        errors_per_s: Some(47.0),
        congestion_per_s: Some(48.0),
        ..Port::default()
    };
    let job = Job {
        id: "4711".into(),
        attempt: 2,
        ranks: vec![rank, Rank { number: 49, lossy: true, ..Rank::default() }],
        gpus: vec![3],
        gpu_wave: Some(wave(50.5)),
        ..Job::default()
    };
    let report = Report {
        start_s: 50.0,
        end_s: 55.0,
        jobs: vec![job],
        gpus: vec![gpu],
        ports: vec![port],
        cpu_steal: Some(0.01),
        cpu_pressure: Some(0.02),
        port_wave: Some(wave(51.5)),
        ..Report::default()
    };
    let host = Host {
        name: "node-2".into(),
        cluster: "east".into(),
        instance_id: "52".into(),
        project: "training".into(),
        zone: "us-central1-a".into(),
        physical_host: "53".into(),
        topology: [("switch".into(), "leaf-3".into())].into(),
        metrics_address: "node-2:9471".into(),
        ..Host::default()
    };
    Batch { host, sent_s: 56.0, reports: vec![report], ..Batch::default() }
}

#[test]
fn every_field_of_the_first_release_keeps_its_meaning() {
    assert_eq!(read("0.1.0", "every-field"), every_field());
}

#[test]
fn the_reports_of_every_release_name_their_straggler() {
    let releases = std::fs::read_dir(fixture("0.1.0", "").ancestors().nth(2).unwrap()).unwrap();
    let releases: Vec<_> =
        releases.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    assert!(releases.contains(&env!("CARGO_PKG_VERSION").into()), "run record_this_release");
    for release in releases {
        let bodies: Vec<_> = job(&release).iter().map(|it| wire::encode(it).unwrap()).collect();
        let [job] = &judge(&bodies).jobs[..] else { panic!("{release} has not one job") };
        let named: Vec<_> = job.suspects.iter().map(|it| (&*it.host, &*it.ranks)).collect();
        assert_eq!(named, [("node-2", &[2][..])], "{release}");
        assert!((job.step_time_s.unwrap() - 1.0).abs() < 0.01, "{release}");
    }
}

#[test]
fn a_field_of_a_later_release_is_skipped() {
    let mut bytes = every_field().encode_to_vec();
    prost::encoding::string::encode(99, &"x".repeat(200_000), &mut bytes);
    assert_eq!(wire::decode(&pack(&bytes)).unwrap(), every_field());
}

/// A minute of one host in a job with steps of one second.
pub fn simulated_host(rank: u32) -> Batch {
    let job = JobRef { id: "4711".into(), attempt: 0 };
    let process = Process { job: job.clone(), id: ProcessId::Rank(rank) };
    let (mut summariser, mut reports) = (Summariser::default(), Vec::new());
    summariser.set_host_job(Some(job));
    summariser.cut(0.0);
    for seq in 0..60 {
        let jitter_s = 0.003 * (seq as f64 * 2.4 + f64::from(rank)).sin();
        let work_s = jitter_s + if rank == 2 { 0.9 } else { 0.7 };
        let timing = Timing::Finished { start_s: seq as f64 + work_s, duration_s: 1.0 - work_s };
        let (op, bytes, peer, group_rank) = (Op::AllReduce, Some(1 << 30), None, None);
        let group_size = Some(JOB_HOSTS as u32);
        summariser.call(
            &process,
            &Call { group: 1, op, seq, bytes, peer, group_rank, group_size, timing },
        );
        for tenth in 0..10 {
            let time_s = seq as f64 + 0.1 * f64::from(tenth) + 0.05;
            let active = Some(if time_s.fract() < work_s { 0.8 } else { 0.1 });
            let gpu = GpuSample { time_s, utilization: Some(1.0), ..GpuSample::default() };
            summariser.gpu(0, &GpuSample { sm_active: active, tensor_active: active, ..gpu });
            let port = PortSample { time_s, link_rate_bps: Some(4e11), ..PortSample::default() };
            summariser.port("mlx5_0:1", &PortSample { tx_bytes: Some(seq << 31), ..port });
        }
        if seq % 5 == 4 {
            reports.push(summariser.cut(seq as f64 + 1.0));
        }
    }
    Batch { host: Host { name: format!("node-{rank}"), ..Host::default() }, sent_s: 60.0, reports }
}

#[test]
#[ignore = "writes the fixtures of a new release, once"]
fn record_this_release() {
    let path = |name: &str| fixture(env!("CARGO_PKG_VERSION"), name);
    std::fs::create_dir(path("").parent().unwrap()).expect("a release is recorded only once");
    let hosts = (0..JOB_HOSTS as u32).map(|rank| (format!("node-{rank}"), simulated_host(rank)));
    for (name, batch) in hosts.chain([("every-field".into(), every_field())]) {
        std::fs::write(path(&name), wire::encode(&batch).unwrap()).unwrap();
    }
}
