//! How all of Laggard's programs set up an HTTP client. It is not a public interface.

use anyhow::{Context, Result, ensure};
use reqwest::{Certificate, ClientBuilder, Url};
use std::path::Path;
use std::time::Duration;

/// Chooses the cryptography for all TLS in this process. A second call does nothing.
pub fn install_tls() {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, and needs no CMake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// Starts a client for the service at `url`. It follows no redirect, and uses no proxy for loopback.
pub fn client(url: &Url, timeout: Duration) -> ClientBuilder {
    install_tls();
    let mut builder = reqwest::Client::builder()
        .timeout(timeout)
        .redirect(reqwest::redirect::Policy::none())
        .user_agent(concat!("laggard/", env!("CARGO_PKG_VERSION")));
    if url.scheme() == "http" {
        // Without this, a machine that has no CA certificates cannot build even a plain client.
        builder = builder.tls_certs_only([]);
    }
    if is_loopback(url) { builder.no_proxy() } else { builder }
}

/// The same, trusting only the certificates in `ca_file` if that is given.
pub fn client_trusting(
    url: &Url,
    timeout: Duration,
    ca_file: Option<&Path>,
) -> Result<ClientBuilder> {
    let builder = client(url, timeout);
    let Some(path) = ca_file else { return Ok(builder) };
    let roots = certificates(path).with_context(|| format!("cannot use {}", path.display()))?;
    Ok(builder.tls_certs_only(roots))
}

fn certificates(path: &Path) -> Result<Vec<Certificate>> {
    let certificates = Certificate::from_pem_bundle(&std::fs::read(path)?)?;
    ensure!(!certificates.is_empty(), "it holds no PEM certificate");
    Ok(certificates)
}

pub fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
}
