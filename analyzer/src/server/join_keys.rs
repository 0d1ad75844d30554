//! Tokens that the analyzer signs, and so need not store: replicas with one key agree on them.
//!
//! A join token lets a cluster's hosts in until it expires. Each trades it for a host token, which
//! speaks for that host alone.

use super::tokens::{Holder, read_list, token_lines};
use anyhow::{Context, Result, ensure};
use ring::hmac;
use serde::{Deserialize, Serialize};
use std::collections::HashSet;
use std::path::Path;

/// 128 bits as hex. Anyone with a token could try to guess a shorter key.
const MIN_KEY_BYTES: usize = 32;
/// Each key is tried for each push.
const MAX_KEYS: usize = 4;
const PREFIX: &str = "laggard.";

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Claim {
    Join { cluster: String, until_s: f64 },
    Host { cluster: String, host: String },
}

#[derive(Default)]
pub struct JoinKeys {
    /// The first signs. Tokens of the others are still taken.
    keys: Vec<hmac::Key>,
    revoked_hosts: HashSet<String>,
}

fn read<T>(path: Option<&Path>, parse: impl Fn(&str) -> Result<T>) -> Result<Option<T>> {
    let read = |path: &Path| {
        let parsed = read_list(path).and_then(|it| parse(&it));
        parsed.with_context(|| format!("cannot use {}", path.display()))
    };
    path.map(read).transpose()
}

/// Errors give a line's number, never its text.
fn parse_keys(text: &str) -> Result<Vec<hmac::Key>> {
    let key = |(number, words): (usize, Vec<&str>)| {
        ensure!(
            words.len() == 1 && words[0].len() >= MIN_KEY_BYTES,
            "line {number} must be one key of {MIN_KEY_BYTES} characters or more, as from `openssl rand -hex 32`"
        );
        Ok(hmac::Key::new(hmac::HMAC_SHA256, words[0].as_bytes()))
    };
    let keys = token_lines(text).map(key).collect::<Result<Vec<_>>>()?;
    ensure!((1..=MAX_KEYS).contains(&keys.len()), "it must hold 1 to {MAX_KEYS} keys");
    Ok(keys)
}

impl JoinKeys {
    pub fn read(access: &crate::config::Access) -> Result<JoinKeys> {
        let names =
            |text: &str| Ok(token_lines(text).flat_map(|it| it.1).map(String::from).collect());
        Ok(JoinKeys {
            keys: read(access.join_key_file.as_deref(), parse_keys)?.unwrap_or_default(),
            revoked_hosts: read(access.revoked_hosts_file.as_deref(), names)?.unwrap_or_default(),
        })
    }

    fn sign(&self, claim: &Claim) -> Result<String> {
        let key = self.keys.first().context("access.join_key_file is not set")?;
        let claim = serde_json::to_vec(claim)?;
        Ok(format!("{PREFIX}{}.{}", hex::encode(&claim), hex::encode(hmac::sign(key, &claim))))
    }

    fn claim(&self, token: &str) -> Option<Claim> {
        let (claim, signature) = token.strip_prefix(PREFIX)?.split_once('.')?;
        let (claim, signature) = (hex::decode(claim).ok()?, hex::decode(signature).ok()?);
        self.keys.iter().find(|key| hmac::verify(key, &claim, &signature).is_ok())?;
        serde_json::from_slice(&claim).ok()
    }

    pub fn join_token(&self, cluster: &str, until_s: f64) -> Result<String> {
        self.sign(&Claim::Join { cluster: cluster.into(), until_s })
    }

    /// The cluster whose hosts may join with this token now.
    pub fn cluster_to_join(&self, token: &str, now_s: f64) -> Result<String> {
        ensure!(!self.keys.is_empty(), "access.join_key_file is not set");
        let Some(Claim::Join { cluster, until_s }) = self.claim(token) else {
            anyhow::bail!(
                "this needs a token from `laggard join-token`, made with this analyzer's key"
            );
        };
        ensure!(now_s < until_s, "the join token expired at {}", crate::clock::format(until_s));
        Ok(cluster)
    }

    pub fn host_token(&self, cluster: &str, host: &str) -> Result<String> {
        ensure!(!self.revoked_hosts.contains(host), "the host is in access.revoked_hosts_file");
        self.sign(&Claim::Host { cluster: cluster.into(), host: host.into() })
    }

    pub fn holder(&self, token: &str) -> Option<Holder> {
        match self.claim(token)? {
            Claim::Host { cluster, host } if !self.revoked_hosts.contains(&host) => {
                Some(Holder::AgentOf { host, cluster })
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn keys(letters: &str) -> JoinKeys {
        let text = String::from_iter(letters.chars().map(|it| it.to_string().repeat(32) + "\n"));
        JoinKeys { keys: parse_keys(&text).unwrap(), ..JoinKeys::default() }
    }

    #[test]
    fn a_join_token_expires_and_neither_kind_of_token_passes_for_the_other() {
        let keys = keys("a");
        let (join, host) =
            (keys.join_token("east", 100.0).unwrap(), keys.host_token("east", "n1").unwrap());
        assert_eq!(keys.cluster_to_join(&join, 99.0).unwrap(), "east");
        assert!(keys.cluster_to_join(&join, 100.0).is_err());
        assert!(keys.cluster_to_join(&host, 0.0).is_err() && keys.holder(&join).is_none());
    }

    #[test]
    fn a_host_token_lasts_while_its_key_is_listed() {
        let token = keys("a").host_token("east", "n1").unwrap();
        assert_eq!(
            ["a", "ba", "b"].map(|it| keys(it).holder(&token).is_some()),
            [true, true, false]
        );
        assert!(["", "short", "a b"].iter().all(|text| parse_keys(text).is_err()));
    }

    #[test]
    fn an_endless_list_of_hosts_is_refused() {
        let revoked_hosts_file = Some("/dev/zero".into());
        let read =
            JoinKeys::read(&crate::config::Access { revoked_hosts_file, ..Default::default() });
        assert!(format!("{:#}", read.err().unwrap()).contains("under 64 MiB"));
    }

    /// Hosts keep their tokens through upgrades.
    #[test]
    fn a_token_of_the_first_release_is_taken() {
        let holder = keys("a").holder("laggard.7b22686f7374223a7b22636c7573746572223a2265617374222c22686f7374223a226e31227d7d.\
            d20247884894adab0f1d5765322d0f06fe666c2729aa368359e36c2631177afc").unwrap();
        assert!(holder.may_speak_for("n1", "east"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn a_token_names_its_host_and_no_change_makes_it_name_another(host in ".{1,40}", at: prop::sample::Index, digit in "[0-9a-f]") {
            let (keys, agent) = (keys("a"), Holder::AgentOf { host: host.clone(), cluster: "c".into() });
            let token = keys.host_token("c", &host).unwrap();
            prop_assert_eq!(keys.holder(&token), Some(agent));
            let (mut changed, at) = (token.clone(), at.index(token.len()));
            changed.replace_range(at..=at, &digit);
            prop_assert_eq!(keys.holder(&changed).is_some(), changed == token);
        }
    }
}
