//! Execute machines, and the attribute by which their `START` expression turns jobs away.

use super::tools::{Tools, expression};
use crate::command::plain_name;
use laggard_cases_core::outside::ActionError;
use serde::Deserialize;
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub const MARK: &str = "LaggardCase";
const ATTRIBUTES: &str = "MyAddress,Start,GlobalJobId,LaggardCase";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Slot {
    my_address: String,
    #[serde(default)]
    start: Value,
    pub global_job_id: Option<String>,
    laggard_case: Option<Value>,
}

impl Slot {
    pub fn heeds_mark(&self) -> bool {
        expression(&self.start).to_lowercase().contains(&MARK.to_lowercase())
    }

    pub fn is_marked(&self) -> bool {
        self.laggard_case.is_some()
    }
}

/// A machine's slots as its startds have them now. The collector's copy can be minutes old.
pub async fn slots(tools: &Tools, host: &str) -> Result<Vec<Slot>, ActionError> {
    let listed = listed_slots(tools, host).await?;
    let mut slots = Vec::new();
    for address in startds(&listed) {
        slots.extend(tools.ads("condor_status", &["-direct", address], ATTRIBUTES).await?);
    }
    if slots.is_empty() {
        // A collector that has restarted knows no machine for a while, and a mark outlives a reboot.
        return Err(ActionError::Busy(format!("HTCondor's collector lists no machine {host}")));
    }
    Ok(slots)
}

/// A machine's slots as the collector has them.
pub async fn listed_slots(tools: &Tools, host: &str) -> Result<Vec<Slot>, ActionError> {
    let constraint = format!("Machine == \"{}\"", plain_name(host)?);
    tools.ads("condor_status", &["-constraint", &constraint], "MyAddress").await
}

/// The `FileSystemDomain` of each machine that has a slot which meets a constraint.
pub async fn domains(
    tools: &Tools,
    constraint: &str,
) -> Result<BTreeMap<String, String>, ActionError> {
    let arguments = ["-constraint", constraint, "-af", "Machine", "FileSystemDomain"];
    let listing = tools.ask("condor_status", &arguments).await?;
    let pairs = listing.lines().filter_map(|line| line.split_once(' '));
    Ok(pairs.map(|(machine, domain)| (machine.into(), domain.trim().into())).collect())
}

fn startds(slots: &[Slot]) -> BTreeSet<&str> {
    slots.iter().map(|slot| &*slot.my_address).collect()
}

/// Sets or removes the mark on each startd of a machine, and waits until its slots show that.
/// Says whether any had it before.
pub async fn mark(tools: &Tools, host: &str, case: Option<i64>) -> Result<bool, ActionError> {
    let before = slots(tools, host).await?;
    let was_marked = before.iter().any(Slot::is_marked);
    let (verb, setting) =
        case.map_or(("-unset", MARK.into()), |n| ("-set", format!("{MARK} = {n}")));
    // A mark that is stored shows only after the next reconfiguration, so it is removed unseen.
    for address in startds(&before) {
        let arguments = ["-address", address, "-startd", verb, &setting];
        let output = tools.order("condor_config_val", &arguments).await?;
        if output.stderr.starts_with("Attempt to") {
            // Whoever may not remove the mark cannot have set it.
            return if case.is_none() && !was_marked { Ok(false) } else { Err(forbidden(host)) };
        }
        output.checked()?;
        tools.order("condor_reconfig", &["-addr", address]).await?.checked()?;
    }
    let deadline = tokio::time::Instant::now() + tools.timeout;
    while slots(tools, host).await?.iter().any(|slot| slot.is_marked() != case.is_some()) {
        if tokio::time::Instant::now() > deadline {
            return Err(ActionError::Unavailable(format!(
                "the slots of {host} do not follow the setting {MARK}: is it in STARTD_ATTRS, and \
                 set nowhere else?"
            )));
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    Ok(was_marked)
}

fn forbidden(host: &str) -> ActionError {
    ActionError::Refused(format!(
        "{host} does not let the analyzer's user set {MARK}: see its ALLOW_ADMINISTRATOR, \
         SETTABLE_ATTRS_ADMINISTRATOR and ENABLE_PERSISTENT_CONFIG"
    ))
}
