//! What the drivers say of a host's GPUs, before any is touched.

use nvml_wrapper::{Device, Nvml};
use std::fs;
use std::path::Path;
use std::time::Duration;

/// A job in another container may have no process that can be seen from this one.
const BUSY_PERCENT: u32 = 10;
/// Utilisation falls to 0 between a job's steps, so it is read this often, over a second.
const READINGS: usize = 11;
const BETWEEN_READINGS: Duration = Duration::from_millis(100);
/// Where AMD's driver lists each process, with a file `vram_ID` for each GPU.
const KFD_PROCESSES: &str = "/sys/class/kfd/kfd/proc";

#[derive(Default)]
pub struct Gpus {
    /// NVIDIA's, as the agent gives them.
    pub uuids: Vec<String>,
    /// Those of them that have a job on them.
    busy: Vec<String>,
    is_amd_busy: bool,
}

pub fn survey() -> Gpus {
    let mut gpus = Gpus { is_amd_busy: has_amd_job(Path::new(KFD_PROCESSES)), ..Gpus::default() };
    let Ok(nvml) = Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init() else {
        return gpus;
    };
    let devices =
        (0..nvml.device_count().unwrap_or(0)).filter_map(|it| nvml.device_by_index(it).ok());
    let devices = Vec::from_iter(devices.filter_map(|device| Some((device.uuid().ok()?, device))));
    let mut idle = Vec::from_iter(&devices);
    for reading in 0..READINGS {
        std::thread::sleep(if reading == 0 { Duration::ZERO } else { BETWEEN_READINGS });
        let busy = idle.extract_if(.., |(_, device)| is_busy(device));
        gpus.busy.extend(busy.map(|(uuid, _)| uuid.clone()));
    }
    gpus.uuids = devices.into_iter().map(|(uuid, _)| uuid).collect();
    gpus
}

fn is_busy(device: &Device) -> bool {
    device.running_compute_processes().is_ok_and(|processes| !processes.is_empty())
        || device.utilization_rates().is_ok_and(|rates| rates.gpu >= BUSY_PERCENT)
}

/// A monitor is listed too, and holds no memory.
fn has_amd_job(processes: &Path) -> bool {
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    entries(processes).flat_map(|process| entries(&process.path())).any(|file| {
        file.file_name().to_string_lossy().starts_with("vram_")
            && fs::read_to_string(file.path()).is_ok_and(|bytes| bytes.trim() != "0")
    })
}

impl Gpus {
    /// A UUID of PyTorch's as NVML has it, which is with a prefix.
    pub fn spell(&self, uuid: &str) -> String {
        let known = self.uuids.iter().find(|own| !uuid.is_empty() && own.ends_with(uuid));
        known.map_or(uuid, |it| it).into()
    }

    /// A GPU with a job that the probe would use, or might: one that PyTorch cannot name may be any.
    pub fn busy_among(&self, used: &[String]) -> Option<&str> {
        let are_known = used.iter().all(|uuid| self.uuids.contains(uuid));
        let busy = self.busy.iter().find(|uuid| !are_known || used.contains(uuid));
        busy.map(String::as_str).or(self.is_amd_busy.then_some("a GPU"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_gpu_is_let_be_only_if_the_probe_is_known_not_to_use_it() {
        let uuids = vec!["GPU-aa".into(), "GPU-bb".into()];
        let gpus = Gpus { uuids, busy: vec!["GPU-bb".into()], is_amd_busy: false };
        let busy = |uuid| gpus.busy_among(&[gpus.spell(uuid)]);
        assert_eq!([busy("aa"), busy("bb"), busy("")], [None, Some("GPU-bb"), Some("GPU-bb")]);
    }

    #[test]
    fn on_amd_a_process_with_memory_is_a_job() {
        let processes = tempfile::tempdir().unwrap();
        let has_job = |pid: &str, bytes| {
            fs::create_dir(processes.path().join(pid)).unwrap();
            fs::write(processes.path().join(pid).join("vram_4242"), bytes).unwrap();
            has_amd_job(processes.path())
        };
        assert_eq!([has_job("7", "0\n"), has_job("8", "2097152\n")], [false, true]);
    }
}
