//! How a command reaches a running analyzer.

use crate::config::DEFAULT_ADDRESS;
use anyhow::{Context, Result};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{Client, Url};
use std::path::PathBuf;
use std::time::Duration;

pub const HEADING: &str = "Reaching the analyzer";

#[derive(clap::Args)]
#[command(next_help_heading = HEADING)]
pub struct Remote {
    /// The analyzer's address [default: http://127.0.0.1:9470, and for `probe` none]
    #[arg(long, global = true, value_name = "URL", env = "LAGGARD_ANALYZER")]
    analyzer: Option<String>,
    /// A file whose first token is a reader's, for actions an operator's, or for `probe` an agent's
    #[arg(long, global = true, value_name = "FILE", env = "LAGGARD_TOKEN_FILE")]
    token_file: Option<PathBuf>,
    /// The PEM certificates to trust, in place of the system's
    #[arg(long, global = true, value_name = "FILE", env = "LAGGARD_CA_FILE")]
    ca_file: Option<PathBuf>,
}

impl Remote {
    pub fn has_token(&self) -> bool {
        self.token_file.is_some()
    }

    /// A client that sends the token, and the analyzer's URL with a closing slash.
    pub fn connect(&self) -> Result<(Client, Url)> {
        self.connect_to(&self.analyzer.clone().unwrap_or(DEFAULT_ADDRESS.to_string()))
    }

    /// The body of the answer to `GET /api/v1/PATH`.
    pub async fn get(&self, path: &str, query: &impl serde::Serialize) -> Result<Vec<u8>> {
        let (client, url) = self.connect()?;
        crate::cases::cli::fetch(client.get(url.join(&format!("api/v1/{path}"))?).query(query))
            .await
    }

    /// A client for each analyzer that was named. As for the agent, commas part replicas.
    pub fn connect_to_named(&self) -> Result<Vec<(Client, Url)>> {
        let named =
            self.analyzer.iter().flat_map(|list| list.split(',')).filter(|it| !it.is_empty());
        named.map(|analyzer| self.connect_to(analyzer)).collect()
    }

    fn connect_to(&self, analyzer: &str) -> Result<(Client, Url)> {
        let scheme = if analyzer.contains("://") { "" } else { "http://" };
        let url = Url::parse(&format!("{scheme}{}/", analyzer.trim_end_matches('/')))
            .context("--analyzer is not a URL")?;
        let mut client =
            laggard_http::client_trusting(&url, Duration::from_secs(120), self.ca_file.as_deref())?
                .no_proxy()
                .connect_timeout(Duration::from_secs(10));
        if let Some(path) = &self.token_file {
            let read = || -> Result<_> {
                let text = std::fs::read_to_string(path)?;
                let (_, words) =
                    crate::server::token_lines(&text).next().context("it holds no token")?;
                let mut value = HeaderValue::try_from(format!("Bearer {}", words[0]))?;
                value.set_sensitive(true);
                Ok(HeaderMap::from_iter([(AUTHORIZATION, value)]))
            };
            client = client
                .default_headers(read().with_context(|| format!("cannot use {}", path.display()))?);
        }
        Ok((client.build()?, url))
    }
}
