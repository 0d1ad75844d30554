//! Every metric of the agent. Each also has the label `host`.

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Metric {
    /// A counter's ends in `_total`.
    pub name: &'static str,
    pub labels: &'static [&'static str],
    pub help: &'static str,
}

pub const PREFIX: &str = "laggard_agent";

macro_rules! metrics {
    ($($id:ident $name:literal [$($label:ident)*] $help:literal)*) => {
        $(pub static $id: Metric =
            Metric { name: $name, labels: &[$(stringify!($label)),*], help: $help };)*
        #[cfg(test)]
        pub static ALL: &[&Metric] = &[$(&$id),*];
    };
}

metrics! {
    INFO "info" [cluster version] "Always 1."
    SOURCE_UP "source_up" [source device] "Whether a source or device is being read."
    MISSING "missing" [source device signal reason] "1 for each value that is absent, with why."
    DROPPED "dropped_total" [source reason] "Samples, lines, records and reports that were not used."
    CALLS "calls_total" [source] "Communication calls taken."
    CLOCK_STEPS "clock_steps_total" [source] "Times that a rank's clock stepped, and was anchored anew."
    PROCESSES "processes" [job_id attempt] "Live processes that give timings."
    PUSHES "pushes_total" [analyzer outcome] "Pushes, by outcome: accepted, retried or refused."
    PUSHED_BYTES "pushed_bytes_total" [analyzer] "Bytes in the bodies of accepted pushes."
    UNSENT "unsent_reports" [analyzer] "Reports that an analyzer has yet to accept."
    GPUS "gpus" [] "GPUs that the driver lists, working or not."
    GPU_INFO "gpu_info" [gpu uuid model driver] "Always 1."
    GPU_JOB "gpu_job_info" [gpu uuid job_id attempt] "1 for the job that runs on a GPU."
    GPU_POWER "gpu_power_watts" [gpu uuid] "Instantaneous power."
    GPU_UTILIZATION "gpu_utilization_ratio" [gpu uuid] "Share of time with a kernel running, waiting included."
    GPU_SM_ACTIVE "gpu_sm_active_ratio" [gpu uuid] "Share of SMs at work (Hopper and later)."
    GPU_TENSOR_ACTIVE "gpu_tensor_active_ratio" [gpu uuid] "Tensor core activity (Hopper and later)."
    GPU_CLOCK "gpu_sm_clock_hertz" [gpu uuid] "SM clock."
    GPU_THROTTLE_MASK "gpu_throttle_reasons" [gpu uuid] "NVML's mask of clock event reasons."
    GPU_THROTTLED "gpu_throttled_seconds_total" [gpu uuid reason] "Time throttled."
    GPU_TEMPERATURE "gpu_temperature_celsius" [gpu uuid] "Core temperature."
    GPU_PCIE_GENERATION "gpu_pcie_generation" [gpu uuid] "PCIe generation in use."
    GPU_PCIE_WIDTH "gpu_pcie_lanes" [gpu uuid] "PCIe lanes in use."
    GPU_PCIE_REPLAYS "gpu_pcie_replays_total" [gpu uuid] "PCIe replays."
    GPU_NVLINK_BYTES "gpu_nvlink_bytes_total" [gpu uuid direction] "Data over all NVLinks."
    GPU_NVLINK_ERRORS "gpu_nvlink_errors_total" [gpu uuid kind] "Errors over all NVLinks."
    GPU_ECC "gpu_ecc_errors_total" [gpu uuid kind] "Memory errors since the driver loaded."
    GPU_REMAPPED "gpu_remapped_rows" [gpu uuid kind] "Remapped memory rows; pending and failed are 0 or 1."
    GPU_XIDS "gpu_xid_errors_total" [gpu uuid xid] "XID errors since the agent started."
    GPU_PROCESSES "gpu_processes" [gpu uuid] "Compute processes."
    GPU_QUERY "gpu_query_seconds_total" [gpu uuid] "Time that the agent has spent in NVML."
    PORT_BYTES "port_bytes_total" [port direction] "Bytes through a port."
    PORT_RATE "port_link_bytes_per_second" [port] "Link rate; 0 for a port that has gone down."
    PORT_ERRORS "port_errors_total" [port counter] "Link errors and retransmissions."
    PORT_CONGESTION "port_congestion_total" [port counter] "Signs of congestion. `port_xmit_wait` counts clock ticks and the others packets, so do not sum over `counter`."
    CPU_STEAL "cpu_steal_seconds_total" [] "Stolen time, divided by the number of processors."
    PRESSURE "pressure_seconds_total" [resource] "Time in which some task waited for a resource."
}
