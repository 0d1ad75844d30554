//! A VM as `instances.get` gives it, and whether Google is likely to take a report of it.

use laggard_cases_core::outside::Instance;
use serde_json::Value;

/// How the machine types that Google documents as reportable start: A5X, A4X Max and A4X, A4,
/// A3 Ultra, A3 Mega, and A3 High with 8 GPUs. The list keeps growing, so it only warns.
const REPORTABLE: [&str; 6] =
    ["a5x-", "a4x-", "a4-", "a3-ultragpu-", "a3-megagpu-", "a3-highgpu-8g"];

pub(super) struct Vm(pub Value);

impl Vm {
    /// `zone` is the path of its zone, and `asked_for` the name or id by which it was found.
    pub fn instance(&self, zone: &str, asked_for: &str) -> Option<Instance> {
        let (status, name) = (&self.0["resourceStatus"], self.0["name"].as_str());
        let host =
            status["physicalHostTopology"]["host"].as_str().or(status["physicalHost"].as_str());
        Some(Instance {
            id: self.0["id"].as_str()?.into(),
            resource: format!("{zone}/instances/{}", name.unwrap_or(asked_for)),
            physical_host: host.unwrap_or_default().into(),
        })
    }

    /// Whether one of its interfaces has this internal or external address.
    pub fn has_address(&self, address: &str) -> bool {
        self.0["networkInterfaces"].as_array().into_iter().flatten().any(|interface| {
            let mut external = interface["accessConfigs"].as_array().into_iter().flatten();
            interface["networkIP"] == address || external.any(|access| access["natIP"] == address)
        })
    }

    pub fn obstacles(&self) -> Vec<String> {
        let text = |path| self.0.pointer(path).and_then(Value::as_str).unwrap_or_default();
        let mut obstacles = Vec::new();
        let status = text("/status");
        if status != "RUNNING" {
            obstacles.push(format!(
                "The VM is {status:.30}, and Compute Engine takes reports only of running VMs."
            ));
        }
        let machine_type = text("/machineType").rsplit('/').next().unwrap_or_default();
        if !REPORTABLE.iter().any(|start| machine_type.starts_with(start)) {
            obstacles.push(format!(
                "Google does not list the machine type {machine_type:.63} among those that can be \
                 reported."
            ));
        }
        let model = text("/scheduling/provisioningModel");
        let is_reserved = model == "RESERVATION_BOUND"
            || text("/reservationAffinity/consumeReservationType") == "SPECIFIC_RESERVATION"
            || !text("/resourceStatus/reservationConsumptionInfo/consumedReservation").is_empty();
        if model == "SPOT" || self.0["scheduling"]["preemptible"] == true {
            obstacles.push("It is a Spot VM, whose host only your account team can report.".into());
        } else if !is_reserved {
            obstacles.push("The VM uses no reservation, and Compute Engine may demand one.".into());
        }
        obstacles
    }
}
