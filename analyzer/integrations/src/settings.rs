//! Checks that the settings of several schedulers share, and the plans that they store.

use crate::ConfigError;
use laggard_cases_core::outside::{ActionError, Migration};
use reqwest::{Client, ClientBuilder, Url};
use serde::de::DeserializeOwned;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

pub const DEFAULT_TIMEOUT_S: f64 = 30.0;
/// What a `timeout_s` may be.
pub const TIMEOUTS_S: RangeInclusive<f64> = 0.1..=300.0;

pub fn default_timeout_s() -> f64 {
    DEFAULT_TIMEOUT_S
}

pub fn invalid(key: &str, fault: impl Display) -> ConfigError {
    ConfigError::Setting(format!("{key}: {fault}"))
}

/// The `timeout_s` of a table.
pub fn timeout(table: &str, seconds: f64) -> Result<Duration, ConfigError> {
    let fault = || invalid(&format!("{table}.timeout_s"), "it must be from 0.1 to 300");
    TIMEOUTS_S.contains(&seconds).then(|| Duration::from_secs_f64(seconds)).ok_or_else(fault)
}

/// A URL to which credentials may be sent.
pub fn private_url(key: &str, text: &str) -> Result<Url, ConfigError> {
    let url = Url::parse(text).map_err(|error| invalid(key, error))?;
    match (url.scheme(), laggard_http::is_loopback(&url)) {
        _ if url.authority().contains('@') || url.query().is_some() => {
            Err(invalid(key, "it must have no user, password or query"))
        }
        ("https", _) | ("http", true) => Ok(url),
        _ => Err(invalid(key, "write it as https://HOST, or http on loopback")),
    }
}

pub fn client(key: &str, builder: ClientBuilder) -> Result<Client, ConfigError> {
    builder.build().map_err(|error| invalid(key, format!("{:#}", anyhow::Error::new(error))))
}

/// The scheduler may have been changed since the plan was stored.
pub fn stored_plan<T: DeserializeOwned>(migration: &Migration) -> Result<T, ActionError> {
    T::deserialize(&migration.plan).map_err(|error| {
        ActionError::Refused(format!("the stored plan is another scheduler's: {error}"))
    })
}
