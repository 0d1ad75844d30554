//! Finds out which machine a host is, where a node's name may differ from its instance's.

use crate::Outside;
use crate::command::plain_name;
use laggard_cases_core::Scheduler;
use laggard_cases_core::outside::{ActionError, Instance};
use std::sync::Arc;

/// The configured scheduler, as a provider sees it.
pub(crate) struct InstanceNames(Option<Arc<dyn Scheduler>>);

impl InstanceNames {
    pub fn new(outside: &Outside) -> Self {
        InstanceNames(outside.scheduler.clone())
    }

    /// The name, id or IPv4 address that the scheduler has for a host's machine, unless that is the
    /// host's own name. A scheduler that does not answer is an error, since a guess may be wrong.
    pub async fn of(&self, host: &str) -> Result<Option<String>, ActionError> {
        let Some(scheduler) = &self.0 else { return Ok(None) };
        let name = scheduler.instance_name(host).await?.filter(|name| name != host);
        name.map(|name| plain_name(&name).map(Into::into)).transpose()
    }
}

/// Refuses the instance that the scheduler names if the host's own name is another one's.
pub(crate) fn check_namesakes(
    host: &str,
    instance: &Instance,
    namesakes: &[Instance],
) -> Result<(), ActionError> {
    match namesakes.iter().find(|other| other.id != instance.id) {
        Some(other) => Err(ActionError::Refused(format!(
            "the scheduler has {host} on {}, but {host} is the name of {}",
            instance.resource, other.resource
        ))),
        None => Ok(()),
    }
}
