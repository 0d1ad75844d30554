//! Which of a report's counters the window keeps, and in which columns.

use super::series::Series;
use laggard_telemetry::report;
use std::sync::Arc;

/// Names the columns of a series, and converts between them and the fields of a message.
macro_rules! columns {
    ($module:ident, $message:ty, { $($column:ident: $field:ident,)* }) => {
        pub mod $module {
            use super::report;

            #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
            enum Column { $($column,)* COUNT }
            $(#[allow(dead_code)] pub const $column: usize = Column::$column as usize;)*
            pub const COUNT: usize = Column::COUNT as usize;

            #[allow(clippy::unnecessary_cast)]
            pub fn values(message: &$message) -> [Option<f32>; COUNT] {
                [$(message.$field.map(|value| value as f32),)*]
            }

            pub fn fill(message: &mut $message, values: [Option<f32>; COUNT]) {
                $(message.$field = values[$column].map(|value| value as _);)*
            }
        }
    };
}

columns!(gpu, report::Gpu, {
    UTILIZATION: utilization,
    SM_ACTIVE: sm_active,
    TENSOR_ACTIVE: tensor_active,
    POWER: power_w,
    COMPUTING: computing,
    LONGEST_IDLE: longest_idle_s,
    CLOCK: loaded_clock_mhz,
    THERMAL: thermal_throttle,
    BRAKE: power_brake,
    TEMPERATURE: temperature_c,
    PCIE_GENERATION: pcie_generation,
    PCIE_WIDTH: pcie_width,
    PCIE_REPLAYS: pcie_replays_per_s,
    NVLINK_ERRORS: nvlink_errors_per_s,
    ECC_ERRORS: ecc_errors_per_s,
});

columns!(port, report::Port, {
    TX: tx_bytes_per_s,
    LINK_RATE: link_rate_bps,
    ERRORS: errors_per_s,
    CONGESTION: congestion_per_s,
    TRANSMIT_WAIT: transmit_wait_per_s,
});

columns!(cpu, report::Report, {
    STEAL: cpu_steal,
    PRESSURE: cpu_pressure,
});

#[derive(Clone)]
pub struct GpuWindow {
    pub index: u32,
    pub uuid: String,
    pub model: Arc<str>,
    pub series: Series<{ gpu::COUNT }>,
}

#[derive(Clone)]
pub struct PortWindow {
    pub name: Arc<str>,
    pub series: Series<{ port::COUNT }>,
}
