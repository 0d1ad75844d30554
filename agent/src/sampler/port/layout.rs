//! Which ports there are, and where each kind keeps its counters.

use super::counter::{Spec, attribute};
use crate::reason::Reason;
use std::fs::read_dir;
use std::path::{Path, PathBuf};

/// The most devices that are looked at in a folder. A full Kubernetes node has a few hundred.
const MAX_ENTRIES: usize = 4096;

const fn standard(name: &'static str, bits: u32) -> Spec {
    Spec { folder: "counters", name, bits, scale: 1 }
}

/// A vendor's counter. The narrow ones wrap rather than stick.
const fn vendor(name: &'static str) -> Spec {
    Spec { folder: "hw_counters", name, bits: 64, scale: 1 }
}

const fn statistic(name: &'static str) -> Spec {
    Spec { folder: "statistics", name, bits: 64, scale: 1 }
}

// Each of the lists below is added up, so all that is in one must have the same unit.

/// Single faults of the link or the transport.
const RDMA_ERRORS: &[Spec] = &[
    standard("symbol_error", 16),
    standard("port_rcv_errors", 16),
    standard("port_rcv_remote_physical_errors", 16),
    standard("link_error_recovery", 8),
    standard("link_downed", 8),
    standard("local_link_integrity_errors", 4),
    standard("excessive_buffer_overrun_errors", 4),
    vendor("packet_seq_err"),
    vendor("local_ack_timeout_err"),
    vendor("rx_icrc_encapsulated"),
    vendor("retrans_pkts"),
    vendor("retrans_timeout_events"),
];

/// Ticks of the port's clock in which it had data and could not send. A tick has no stated length.
const RDMA_TRANSMIT_WAIT: &[Spec] = &[standard("port_xmit_wait", 32)];

/// Packets that were dropped, or that told a sender to slow down.
const RDMA_CONGESTION: &[Spec] = &[
    standard("port_xmit_discards", 16),
    vendor("np_cnp_sent"),
    vendor("rp_cnp_handled"),
    vendor("rx_drops"),
];

const ETHERNET_ERRORS: &[Spec] = &[statistic("rx_errors"), statistic("tx_errors")];
/// `rx_dropped` also counts frames of unknown protocols, so it says nothing of congestion.
const ETHERNET_CONGESTION: &[Spec] = &[statistic("rx_missed_errors"), statistic("tx_dropped")];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    /// InfiniBand and RoCE.
    Rdma,
    Efa,
    Ethernet,
}

#[derive(Debug, PartialEq)]
pub struct Layout {
    pub name: String,
    pub folder: PathBuf,
    kind: Kind,
}

impl Layout {
    /// Bytes sent and received.
    pub fn bytes(&self) -> [Spec; 2] {
        match self.kind {
            // Four-byte words, whatever the link's width; 32 bits wide on old adapters.
            Kind::Rdma => ["port_xmit_data", "port_rcv_data"]
                .map(|name| Spec { scale: 4, ..standard(name, 32) }),
            Kind::Efa => ["tx_bytes", "rx_bytes"].map(vendor),
            Kind::Ethernet => ["tx_bytes", "rx_bytes"].map(statistic),
        }
    }

    pub fn errors(&self) -> &'static [Spec] {
        if self.kind == Kind::Ethernet { ETHERNET_ERRORS } else { RDMA_ERRORS }
    }

    pub fn congestion(&self) -> &'static [Spec] {
        if self.kind == Kind::Ethernet { ETHERNET_CONGESTION } else { RDMA_CONGESTION }
    }

    pub fn transmit_wait(&self) -> &'static [Spec] {
        if self.kind == Kind::Ethernet { &[] } else { RDMA_TRANSMIT_WAIT }
    }

    /// Whether it is an interface that nobody has brought up, as one is when it comes back from a pod.
    pub fn is_switched_off(&self) -> bool {
        let flags = attribute(&self.folder, "flags").ok();
        let flags = flags.and_then(|text| i32::from_str_radix(text.strip_prefix("0x")?, 16).ok());
        flags.is_some_and(|flags| flags & libc::IFF_UP == 0)
    }

    /// Zero for a port that is down.
    pub fn link_rate_bps(&self) -> Result<f64, Reason> {
        let (state, up, rate, unit) = match self.kind {
            Kind::Ethernet => ("operstate", ["up", "unknown"], "speed", 1e6),
            Kind::Rdma | Kind::Efa => ("state", ["4:", "5:"], "rate", 1e9),
        };
        let read = |name| attribute(&self.folder, name);
        if read(state).is_ok_and(|state| !up.iter().any(|up| state.starts_with(up))) {
            return Ok(0.0);
        }
        // A virtual adapter's speed is -1, or an error.
        let number = read(rate).ok().and_then(|text| text.split_whitespace().next()?.parse().ok());
        let rate = number.map(|number: f64| number * unit);
        rate.filter(|rate| (1.0..1e14).contains(rate)).ok_or(Reason::Unsupported)
    }
}

fn entries(folder: PathBuf) -> Vec<(String, PathBuf)> {
    let entries = read_dir(folder).into_iter().flatten().flatten().take(MAX_ENTRIES);
    let mut named: Vec<_> =
        entries.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path())).collect();
    named.sort();
    named
}

/// The ports named in `wanted`, or every physical one if that is empty. RDMA ports come first.
pub fn find(sysfs: &Path, wanted: &[String]) -> Vec<Layout> {
    let mut found = Vec::new();
    for (device, folder) in entries(sysfs.join("class/infiniband")) {
        for (number, folder) in entries(folder.join("ports")) {
            let name = format!("{device}:{number}");
            if wanted.is_empty() || wanted.contains(&name) || wanted.contains(&device) {
                let efa = folder.join("hw_counters/tx_bytes").exists();
                found.push(Layout { name, folder, kind: if efa { Kind::Efa } else { Kind::Rdma } });
            }
        }
    }
    for (name, folder) in entries(sysfs.join("class/net")) {
        // IP over InfiniBand, type 32, is counted by its port already.
        let physical = || {
            folder.join("device").exists()
                && !attribute(&folder, "type").is_ok_and(|kind| kind == "32")
        };
        if wanted.contains(&name) || wanted.is_empty() && physical() {
            found.push(Layout { name, folder, kind: Kind::Ethernet });
        }
    }
    found
}
