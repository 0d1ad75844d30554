use super::*;
use crate::fixture::Tree;

const IB: &str = "class/infiniband/mlx5_0/ports/1";

fn host() -> Tree {
    let tree = Tree::new();
    for (file, text) in [
        ("state", "4: ACTIVE"),
        ("rate", "100 Gb/sec (2X HDR)"),
        ("counters/port_xmit_data", "5000000000"),
        ("counters/port_rcv_data", "20"),
        ("counters/symbol_error", "100"),
        ("counters/link_downed", "3"),
        ("hw_counters/rp_cnp_handled", "7"),
    ] {
        tree.write(format!("{IB}/{file}"), text);
    }
    tree
}

fn first_port(tree: &Tree) -> Port {
    Port::new(layout::find(tree.path(), &[]).remove(0))
}

fn absent(port: &Port) -> Vec<(&str, Reason)> {
    port.readings.iter().filter_map(|r| Some((r.kind, r.value.err()?))).collect()
}

#[test]
fn infiniband_counts_words_of_four_bytes_whatever_its_width() {
    let sample = first_port(&host()).sample(true);
    assert_eq!((sample.tx_bytes, sample.rx_bytes), (Some(20_000_000_000), Some(80)));
    assert_eq!(sample.link_rate_bps, Some(1e11));
}

#[test]
fn efa_and_ethernet_count_bytes_and_virtual_interfaces_are_left_out() {
    let tree = Tree::new();
    tree.write("class/infiniband/rdmap16s27/ports/1/hw_counters/tx_bytes", "11");
    for name in ["eth0", "ib0", "veth1"] {
        tree.write(format!("class/net/{name}/statistics/tx_bytes"), "12");
        tree.write(format!("class/net/{name}/speed"), "-1");
    }
    tree.write("class/net/eth0/device", "");
    tree.write("class/net/ib0/device", "");
    tree.write("class/net/ib0/type", "32\n");
    let seen = |wanted: &[String]| -> Vec<_> {
        let ports = layout::find(tree.path(), wanted).into_iter().map(Port::new);
        ports.map(|mut port| (port.sample(true).tx_bytes, port.layout.name)).collect()
    };
    assert_eq!(seen(&[]), [(Some(11), "rdmap16s27:1".into()), (Some(12), "eth0".into())]);
    assert_eq!(seen(&["veth1".into()]), [(Some(12), "veth1".into())]);
}

#[test]
fn one_bad_file_loses_only_its_own_value() {
    let tree = host();
    tree.write(format!("{IB}/counters/port_xmit_data"), "N/A (no PMA)");
    tree.write(format!("{IB}/counters/link_downed"), "18446744073709551615");
    let mut port = first_port(&tree);
    let sample = port.sample(true);
    assert_eq!((sample.tx_bytes, sample.rx_bytes, sample.errors), (None, Some(80), Some(0)));
    assert_eq!(absent(&port), [("tx", Reason::Unsupported), ("link_downed", Reason::Implausible)]);
}

#[test]
fn errors_make_no_jump_when_a_counter_is_reset_or_drops_out_and_a_stuck_one_is_not_zero() {
    let tree = host();
    let mut port = first_port(&tree);
    let totals = ["100", "105", "0", "2", "", "900", "901", "65535"].map(|text| {
        tree.write(format!("{IB}/counters/symbol_error"), text);
        port.sample(true).errors
    });
    assert_eq!(totals, [Some(0), Some(5), Some(5), Some(7), Some(7), Some(7), Some(8), None]);
    assert_eq!(absent(&port), [("symbol_error", Reason::Saturated)]);
}

#[test]
fn a_port_is_down_only_if_it_was_once_in_use() {
    let tree = host();
    tree.write(format!("{IB}/counters/port_xmit_data"), "0");
    let mut port = first_port(&tree);
    let rates = ["1: DOWN", "4: ACTIVE", "1: DOWN"].map(|state| {
        tree.write(format!("{IB}/state"), state);
        port.sample(true).link_rate_bps
    });
    assert_eq!(rates, [None, Some(1e11), Some(0.0)]);
}

#[test]
fn ticks_of_waiting_are_reported_apart_from_packets_and_keep_their_metric() {
    let tree = host();
    tree.write(format!("{IB}/counters/port_xmit_wait"), "0");
    let (mut port, mut summariser) = (first_port(&tree), Summariser::default());
    for (time_s, ticks, packets) in [(0.0, "1000", "7"), (2.0, "9001000", "27")] {
        tree.write(format!("{IB}/counters/port_xmit_wait"), ticks);
        tree.write(format!("{IB}/hw_counters/rp_cnp_handled"), packets);
        let sample = PortSample { time_s, ..port.sample(true) };
        port.feed(&mut summariser, &sample);
    }
    let reported = &summariser.cut(2.0).ports[0];
    assert_eq!(
        (reported.congestion_per_s, reported.transmit_wait_per_s),
        (Some(10.0), Some(4.5e6))
    );
    let is_ticks = |it: &&Reading| it.signal() == "port_congestion_total:port_xmit_wait";
    assert_eq!(port.readings.iter().find(is_ticks).map(|it| it.value), Some(Ok(9_001_000.0)));
}

#[test]
fn a_stuck_count_of_ticks_is_unknown_and_leaves_the_packets_known() {
    let tree = host();
    tree.write(format!("{IB}/counters/port_xmit_wait"), u32::MAX.to_string());
    let mut port = first_port(&tree);
    assert_eq!((port.sample(true).congestion_events, port.transmit_wait_ticks), (Some(0), None));
}

#[test]
fn a_counter_that_refuses_is_asked_ever_more_rarely_until_it_answers() {
    let tree = Tree::new();
    let spec = counter::Spec { folder: "counters", name: "port_xmit_data", bits: 64, scale: 1 };
    let (mut counter, path) = (Counter::new(tree.path(), spec), "counters/port_xmit_data");
    // This opens, and like a restricted adapter's counter it fails each read with EINVAL.
    std::fs::create_dir(tree.path().join("counters")).unwrap();
    let refuse =
        || std::os::unix::fs::symlink("/proc/self/ns/pid", tree.path().join(path)).unwrap();
    let remove = || std::fs::remove_file(tree.path().join(path)).unwrap();
    let mut now_s = 0.0;
    for rest_s in [10.0, 100.0, 1000.0, 10_000.0, 21_600.0, 21_600.0] {
        refuse();
        assert!(counter.read_often(now_s).is_err());
        remove();
        tree.write(path, "7");
        assert!(counter.read_often(now_s + rest_s - 1.0).is_err(), "it was read within {rest_s} s");
        remove();
        now_s += rest_s;
    }
    tree.write(path, "7");
    assert_eq!(counter.read_often(now_s), Ok(7));
}

#[test]
fn an_interface_is_followed_into_a_pod_and_is_not_faulty_when_it_comes_back_switched_off() {
    let (sysfs, procfs) = (Tree::new(), Tree::new());
    let agent = procfs.agent(&["--sysfs", sysfs.path().to_str().unwrap()]);
    let add = |tree: &Tree, folder: &str, state: &str, flags: &str| {
        let files = [("device", ""), ("statistics/tx_bytes", "12"), ("speed", "200000")];
        for (file, text) in files.into_iter().chain([("operstate", state), ("flags", flags)]) {
            tree.write(format!("{folder}/{file}"), text);
        }
    };
    let mut ports = Vec::new();
    let mut rates = || {
        refresh(&agent, &mut ports);
        let rate = |(port, _): &mut (Port, Panel)| {
            (port.layout.name.clone(), port.sample(true).link_rate_bps)
        };
        Vec::from_iter(ports.iter_mut().map(rate))
    };
    procfs.process(7, 1000, "0::/kubepods/pod11111111-2222-3333-4444-555555555555/abc", "");
    agent.jobs.identity(7).unwrap();
    add(&procfs, "7/root/sys/class/net/eth1", "up", "0x1003");
    procfs.write("7/root/sys/class/net/eth0/statistics/tx_bytes", "a veth");
    assert_eq!(rates(), [("eth1".into(), Some(2e11))]);

    procfs.end_process(7);
    add(&sysfs, "class/net/eth1", "down", "0x1002");
    assert_eq!(rates(), [("eth1".into(), None)]);
}
