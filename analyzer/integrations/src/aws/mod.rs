//! AWS: Batch as a scheduler, and EC2 or SageMaker HyperPod as a provider.

mod api;
mod batch;
mod ec2;
mod ecs;
mod hyperpod;
mod job;
mod signing;

use crate::instance_names::InstanceNames;
use crate::settings::{default_timeout_s, invalid};
use crate::{ConfigError, Integration, Outside};
use api::{Api, Service};
use serde::Deserialize;

/// `[schedulers.aws]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    region: String,
    credentials: signing::Source,
    /// In place of the region's endpoints. `{service}` stands for `batch`, `ecs`, `ec2` or
    /// `api.sagemaker`.
    endpoint: Option<String>,
    #[serde(default = "default_timeout_s")]
    timeout_s: f64,
    batch: Option<batch::Settings>,
    ec2: Option<ec2::Settings>,
    hyperpod: Option<hyperpod::Settings>,
}

impl Integration for Settings {
    fn add_to(&self, outside: &mut Outside) -> Result<(), ConfigError> {
        let plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
        if self.region.is_empty() || !self.region.bytes().all(plain) {
            return Err(invalid("aws.region", "write it like us-east-1"));
        }
        if self.batch.is_none() && self.ec2.is_none() && self.hyperpod.is_none() {
            let tables =
                "[schedulers.aws.batch], [schedulers.aws.ec2] or [schedulers.aws.hyperpod]";
            return Err(invalid("aws", format!("add {tables}")));
        }
        if let Some(settings) = self.batch.clone() {
            let (api, ecs) = (Api::new(self, Service::Batch)?, Api::new(self, Service::Ecs)?);
            outside.schedule_with(batch::Batch { api, ecs: ecs::Ecs(ecs), settings })?;
        }
        if self.ec2.is_some() {
            let (api, names) = (Api::new(self, Service::Ec2)?, InstanceNames::new(outside));
            outside.report_to(ec2::Ec2 { api, names })?;
        }
        if let Some(settings) = &self.hyperpod {
            let (api, names) = (Api::new(self, Service::SageMaker)?, InstanceNames::new(outside));
            outside.report_to(hyperpod::HyperPod::new(api, &self.region, settings, names)?)?;
        }
        Ok(())
    }
}

fn is_instance_id(name: &str) -> bool {
    let digits = name.strip_prefix("i-").unwrap_or_default();
    matches!(digits.len(), 8 | 17) && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
}
