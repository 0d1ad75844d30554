//! The metrics of dcgm-exporter and node_exporter that are read, and what each stands for.

use crate::recording::GpuRow;
use laggard_telemetry::sample::{GpuHealth, GpuSample, PortSample};

macro_rules! fields {
    ($($field:ident: $($name:literal)+;)*) => {
        #[derive(Clone, Copy, PartialEq, PartialOrd)]
        pub enum Field { $($field,)* }

        const NAMES: &[(&str, Field)] = &[$($(($name, Field::$field),)+)*];
        const COUNT: usize = [$(Field::$field),*].len();
    };
}

// Each name is followed by its other spellings, which DCGM changed in 4.0 and 4.6.
fields! {
    Clock: "DCGM_FI_DEV_SM_CLOCK";
    Power: "DCGM_FI_DEV_POWER_USAGE" "DCGM_FI_DEV_BOARD_POWER_WATTS";
    InstantPower: "DCGM_FI_DEV_POWER_USAGE_INSTANT" "DCGM_FI_DEV_BOARD_POWER_RAW_WATTS";
    Temperature: "DCGM_FI_DEV_GPU_TEMP" "DCGM_FI_DEV_GPU_TEMP_CELSIUS";
    Utilization: "DCGM_FI_DEV_GPU_UTIL" "DCGM_FI_DEV_GPU_UTIL_RATIO";
    SmActive: "DCGM_FI_PROF_SM_ACTIVE" "DCGM_FI_PROF_SM_UTIL_RATIO";
    TensorActive: "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE" "DCGM_FI_PROF_TENSOR_UTIL_RATIO";
    Reasons: "DCGM_FI_DEV_CLOCK_THROTTLE_REASONS" "DCGM_FI_DEV_CLOCKS_EVENT_REASONS";
    PcieGeneration: "DCGM_FI_DEV_PCIE_LINK_GEN";
    PcieWidth: "DCGM_FI_DEV_PCIE_LINK_WIDTH";
    PcieReplays: "DCGM_FI_DEV_PCIE_REPLAY_COUNTER" "DCGM_FI_DEV_PCIE_REPLAY_TOTAL";
    EccErrors: "DCGM_FI_DEV_ECC_SBE_VOL_TOTAL";
    NvlinkErrors: "DCGM_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL" "DCGM_FI_DEV_NVLINK_REPLAY_ERROR_TOTAL";
    PortRate: "node_infiniband_rate_bytes_per_second";
    PortState: "node_infiniband_state_id";
    Sent: "node_infiniband_port_data_transmitted_bytes_total";
    Received: "node_infiniband_port_data_received_bytes_total";
    SymbolErrors: "node_infiniband_symbol_error_total";
    ReceiveErrors: "node_infiniband_port_errors_received_total";
    Recoveries: "node_infiniband_link_error_recovery_total";
    LinkDowns: "node_infiniband_link_downed_total";
    SequenceErrors: "node_infiniband_packet_sequence_errors_total";
    AckTimeouts: "node_infiniband_local_ack_timeout_errors_total";
    Discards: "node_infiniband_port_discards_transmitted_total";
    NotificationsSent: "node_infiniband_np_cnp_packets_sent_total";
    NotificationsHandled: "node_infiniband_rp_cnp_packets_handled_total";
}

/// DCGM writes these, and the three after each, for "no value". Older exporters passed them on.
const BLANKS: [f64; 2] = [2_147_483_632.0, 140_737_488_355_328.0];
/// The blank of 64 bits, and anything else that no counter reaches.
const HUGE: f64 = 9.2e18;
/// `state_id` of an InfiniBand port that carries traffic.
const ACTIVE: f64 = 4.0;

/// The name of every metric that is read.
pub fn metric_names() -> impl Iterator<Item = &'static str> {
    NAMES.iter().map(|(name, _)| *name)
}

/// Whether a metric is node_exporter's rather than dcgm-exporter's.
pub fn is_of_port(name: &str) -> bool {
    Field::named(name).is_some_and(Field::is_of_port)
}

impl Field {
    pub fn named(name: &str) -> Option<Field> {
        NAMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, field)| *field)
    }

    pub fn is_of_port(self) -> bool {
        self >= Field::PortRate
    }

    pub fn can_be(self, value: f64) -> bool {
        let is_blank = BLANKS.iter().any(|&blank| (blank..blank + 4.0).contains(&value));
        (0.0..HUGE).contains(&value) && (self.is_of_port() || !is_blank)
    }
}

/// One device's fields at one time.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Values([Option<f64>; COUNT]);

impl Values {
    pub fn get(&self, field: Field) -> Option<f64> {
        self.0[field as usize]
    }

    pub fn set(&mut self, field: Field, value: f64) {
        self.0[field as usize] = Some(value);
    }

    /// Whether it has every field that `other` has.
    pub fn covers(&self, other: &Values) -> bool {
        self.0.iter().zip(&other.0).all(|(own, other)| own.is_some() || other.is_none())
    }

    /// Whether it says nothing that `earlier` does not.
    pub fn repeats(&self, earlier: &Values) -> bool {
        self.0.iter().zip(&earlier.0).all(|(own, earlier)| own.is_none() || own == earlier)
    }

    /// Fills in a port's missing counts, so that their sum does not dip and then seem to leap.
    pub fn keep_counts(&mut self, earlier: &Values) {
        let counts = self.0.iter_mut().zip(earlier.0).skip(Field::SymbolErrors as usize);
        counts.for_each(|(own, earlier)| *own = own.or(earlier));
    }

    fn count(&self, fields: &[Field]) -> Option<u64> {
        fields.iter().filter_map(|&it| Some(self.get(it)? as u64)).reduce(u64::saturating_add)
    }

    pub fn gpu(&self, time_s: f64) -> GpuRow {
        let level = |field| self.get(field).map(|value| value as f32);
        let sample = GpuSample {
            time_s,
            power_w: level(Field::Power).or(level(Field::InstantPower)),
            sm_clock_mhz: level(Field::Clock),
            // It is a percentage under either name.
            utilization: level(Field::Utilization).map(|percent| percent / 100.0),
            sm_active: level(Field::SmActive),
            tensor_active: level(Field::TensorActive),
            throttle_reasons: self.count(&[Field::Reasons]),
        };
        let pcie = [Field::PcieGeneration, Field::PcieWidth].map(|it| Some(self.get(it)? as u8));
        GpuRow { sample, temperature_c: level(Field::Temperature), pcie }
    }

    /// The GPU's counts of errors, if it has any.
    pub fn gpu_errors(&self, time_s: f64) -> Option<GpuHealth> {
        let blank = GpuHealth { time_s, ..GpuHealth::default() };
        let errors = GpuHealth {
            pcie_replays: self.count(&[Field::PcieReplays]),
            nvlink_errors: self.count(&[Field::NvlinkErrors]),
            ecc_errors: self.count(&[Field::EccErrors]),
            ..blank
        };
        (errors != blank).then_some(errors)
    }

    /// Errors and congestion are added up as the agent adds them.
    pub fn port(&self, time_s: f64) -> PortSample {
        use Field::*;
        let is_down = self.get(PortState).is_some_and(|state| state != ACTIVE);
        let errors =
            [SymbolErrors, ReceiveErrors, Recoveries, LinkDowns, SequenceErrors, AckTimeouts];
        PortSample {
            time_s,
            tx_bytes: self.count(&[Sent]),
            rx_bytes: self.count(&[Received]),
            link_rate_bps: if is_down { Some(0.0) } else { self.get(PortRate).map(|it| 8.0 * it) },
            errors: self.count(&errors),
            congestion_events: self.count(&[Discards, NotificationsSent, NotificationsHandled]),
        }
    }
}
