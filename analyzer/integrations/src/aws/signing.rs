//! Credentials, from the one source that the settings name, and Signature Version 4.

use crate::{ConfigError, settings};
use bytes::Bytes;
use laggard_cases_core::outside::ActionError;
use reqsign_aws_v4 as aws;
use reqsign_core::crypto::CryptoProvider;
use reqsign_core::{Context, Error, FileRead, HttpSend, OsEnv, ProvideCredential, Signer};
use reqwest::{Client, Url};
use ring::{digest, hmac};
use serde::Deserialize;
use std::time::Duration;

/// Where credentials come from. There is no default and no chain, so nothing is probed unasked.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Source {
    Environment,
    /// The keys of `AWS_PROFILE` in the shared credentials file.
    Profile,
    /// An ECS task role, or EKS Pod Identity.
    Container,
    /// A role that trusts a Kubernetes service account.
    WebIdentity,
    /// The role of this EC2 instance.
    InstanceMetadata,
}

#[derive(Clone)]
pub struct Signing(Signer<aws::Credential>);

impl Signing {
    pub fn new(
        source: Source,
        (service, region): (&str, &str),
        url: &Url,
        timeout: Duration,
    ) -> Result<Self, ConfigError> {
        let builder = crate::http::client(url, timeout);
        // Only STS is reached through a proxy: the other sources are on this machine's own link.
        let builder =
            if matches!(source, Source::WebIdentity) { builder } else { builder.no_proxy() };
        let system = System(settings::client("aws.credentials", builder)?);
        let context = (Context::new().with_env(OsEnv).with_crypto(Ring))
            .with_file_read(system.clone())
            .with_http_send(system);
        let of = (context, aws::RequestSigner::new(service, region));
        Ok(match source {
            Source::Environment => Self::with(of, aws::EnvCredentialProvider::new()),
            Source::Profile => Self::with(of, aws::ProfileCredentialProvider::new()),
            Source::Container => Self::with(of, aws::ECSCredentialProvider::new()),
            Source::WebIdentity => {
                let provider = aws::AssumeRoleWithWebIdentityCredentialProvider::new();
                Self::with(of, provider.with_region(region.into()))
            }
            Source::InstanceMetadata => Self::with(of, aws::IMDSv2CredentialProvider::new()),
        })
    }

    fn with(
        (context, signer): (Context, aws::RequestSigner),
        provider: impl ProvideCredential<Credential = aws::Credential>,
    ) -> Self {
        Signing(Signer::new(context, provider, signer))
    }

    /// The headers of a signed `POST`.
    pub async fn headers(
        &self,
        url: &str,
        headers: &[(&str, &str)],
        body: &str,
    ) -> Result<http::HeaderMap, ActionError> {
        let signed = async {
            let hash = hex::encode(digest::digest(&digest::SHA256, body.as_bytes()));
            let request = http::Request::post(url).header("x-amz-content-sha256", hash);
            let request = headers.iter().fold(request, |request, &(k, v)| request.header(k, v));
            let (mut parts, ()) = request.body(())?.into_parts();
            self.0.sign(&mut parts, None).await?;
            anyhow::Ok(parts.headers)
        };
        let failed = |error| format!("schedulers.aws.credentials gave none: {error:#}");
        signed.await.map_err(|error| ActionError::Busy(format!("{:.500}", failed(error))))
    }
}

#[derive(Clone, Debug)]
struct System(Client);

fn fault(error: impl std::fmt::Display) -> Error {
    Error::unexpected(error.to_string())
}

impl FileRead for System {
    async fn file_read(&self, path: &str) -> Result<Vec<u8>, Error> {
        Ok(tokio::fs::read(path).await?)
    }
}

impl HttpSend for System {
    async fn http_send(
        &self,
        request: http::Request<Bytes>,
    ) -> Result<http::Response<Bytes>, Error> {
        let request = reqwest::Request::try_from(request).map_err(fault)?;
        let request = reqwest::RequestBuilder::from_parts(self.0.clone(), request);
        let reply = crate::http::send("the source", request).await.map_err(fault)?;
        http::Response::builder().status(reply.status).body(reply.body.into()).map_err(fault)
    }
}

/// TLS links ring already.
#[derive(Debug)]
struct Ring;

impl CryptoProvider for Ring {
    fn sha256(&self, input: &[u8]) -> Result<[u8; 32], Error> {
        digest::digest(&digest::SHA256, input).as_ref().try_into().map_err(fault)
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> Result<[u8; 32], Error> {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input)
            .as_ref()
            .try_into()
            .map_err(fault)
    }

    fn sha1(&self, _: &[u8]) -> Result<[u8; 20], Error> {
        Err(fault("Signature Version 4 uses no SHA-1"))
    }

    fn hmac_sha1(&self, _: &[u8], input: &[u8]) -> Result<[u8; 20], Error> {
        self.sha1(input)
    }
}
