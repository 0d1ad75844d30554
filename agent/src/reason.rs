//! Why a value is absent, and what to do about it.

use std::io;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    Unsupported,
    NoDevice,
    NoLibrary,
    NoDriver,
    DriverMismatch,
    NoPermission,
    OtherPidNamespace,
    GpuLost,
    Hung,
    Implausible,
    Saturated,
    Unreachable,
    Refused,
    PluginOff,
    Untimed,
    Starting,
    Failed,
}

impl Reason {
    /// The value of the `reason` label, and the remedy.
    pub fn describe(self) -> (&'static str, &'static str) {
        use Reason::*;
        match self {
            Unsupported => ("unsupported", "The hardware, driver or kernel does not offer it."),
            NoDevice => ("no_device", "None was found. In a container, pass in the host's."),
            NoLibrary => ("no_library", "Install NVIDIA's driver, or give --nvml-library."),
            NoDriver => ("no_driver", "Load NVIDIA's kernel module."),
            DriverMismatch => ("driver_mismatch", "Reboot, so that library and module agree."),
            NoPermission => ("no_permission", "Run as root, or grant the agent access."),
            OtherPidNamespace => ("other_pid_namespace", "Run in the host's PID namespace."),
            GpuLost => ("gpu_lost", "Look for XID errors in dmesg; reset the GPU or reboot."),
            Hung => ("hung", "A read has not returned. Look for driver errors in dmesg."),
            Implausible => ("implausible", "The value cannot be true. Update driver or firmware."),
            Saturated => ("saturated", "The counter is at its maximum. Reset it with perfquery."),
            Unreachable => ("unreachable", "Check the address, the network and the certificates."),
            Refused => ("refused", "Check the token and what it is allowed to do."),
            PluginOff => {
                ("plugin_off", "The plugin spares the job. Use another source of timings.")
            }
            Untimed => ("untimed", "The job is judged by counters. Use another source of timings."),
            Starting => ("starting", "Wait for the first reading."),
            Failed => ("failed", "The read failed, and is being tried again. See dmesg."),
        }
    }

    pub fn label(self) -> &'static str {
        self.describe().0
    }
}

impl From<io::Error> for Reason {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::PermissionDenied => Reason::NoPermission,
            io::ErrorKind::NotFound | io::ErrorKind::Unsupported => Reason::Unsupported,
            _ => Reason::Failed,
        }
    }
}

/// Why a whole source or device is not being read.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub reason: Reason,
    pub detail: String,
}

impl Fault {
    pub fn new(reason: Reason, detail: impl ToString) -> Self {
        Fault { reason, detail: detail.to_string() }
    }

    /// A fault at a path, whose reason is that of the error.
    pub fn at(path: &std::path::Path, error: io::Error) -> Self {
        let detail = format!("{}: {error}", path.display());
        Fault { reason: error.into(), detail }
    }
}
