//! The way from each node to the judge: TLS with a certificate that only this job has.

use crate::server::tls_acceptor;
use anyhow::{Context, Result, ensure};
use laggard_detect::result::Document;
use ring::digest::{SHA256, digest};
use rustls::pki_types::PrivatePkcs8KeyDer;
use serde::{Deserialize, Serialize};
use std::time::Duration;
use tokio_rustls::TlsAcceptor;

/// Says that the judge can be reached.
pub const HEALTH_PATH: &str = "/healthz";
/// Takes the last calls of a node whose share of the job has ended, and gives the result so far.
pub const LEAVE_PATH: &str = "/leave";
pub const LOOPBACK: &str = "127.0.0.1";
const PATIENCE: Duration = Duration::from_secs(3);

/// Where the judge listens. It holds no secret.
#[derive(Serialize, Deserialize)]
pub struct Offer {
    pub hosts: Vec<String>,
    pub port: u16,
    pub certificate: String,
}

/// The SHA-256 of a text, in hexadecimal.
pub fn digest_of(text: &str) -> String {
    digest(&SHA256, text.as_bytes()).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Offer {
    /// Makes a certificate for `hosts` and loopback. Its key never leaves this process.
    pub fn new(hosts: Vec<String>, port: u16) -> Result<(Offer, TlsAcceptor)> {
        let made = rcgen::generate_simple_self_signed([&hosts[..], &[LOOPBACK.into()]].concat())?;
        let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
        let tls = tls_acceptor(vec![made.cert.der().clone()], key.into())?;
        Ok((Offer { hosts, port, certificate: made.cert.pem() }, tls))
    }

    pub fn url(&self, host: &str) -> String {
        match host.contains(':') {
            true => format!("https://[{host}]:{}", self.port),
            false => format!("https://{host}:{}", self.port),
        }
    }

    fn client(&self) -> Result<reqwest::Client> {
        let certificate = reqwest::Certificate::from_pem(self.certificate.as_bytes())?;
        let builder = laggard_http::client(&self.url(LOOPBACK).parse()?, PATIENCE);
        Ok(builder.no_proxy().tls_certs_only([certificate]).build()?)
    }

    /// The URL of the first of its hosts that has the certificate.
    pub async fn find(&self) -> Result<String> {
        let client = self.client()?;
        for url in self.hosts.iter().map(|host| self.url(host)) {
            if client.get(format!("{url}{HEALTH_PATH}")).send().await.is_ok() {
                return Ok(url);
            }
        }
        let hosts = crate::text::list(&self.hosts);
        anyhow::bail!("cannot reach rank 0's node at {hosts}, port {}", self.port)
    }

    pub async fn leave(&self, url: &str, token: &str, last_calls: &[String]) -> Result<Document> {
        let request = self.client()?.post(format!("{url}{LEAVE_PATH}")).bearer_auth(token);
        let reply = request
            .json(last_calls)
            .send()
            .await
            .context("rank 0's node has the result, and is gone")?;
        ensure!(reply.status().is_success(), "rank 0's node answered {}", reply.status());
        Ok(reply.json().await?)
    }
}
