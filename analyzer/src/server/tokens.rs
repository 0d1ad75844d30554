//! Token files, and whom each token stands for.

use anyhow::{Context, Result, anyhow, bail, ensure};
use ring::hmac;
use ring::rand::SystemRandom;
use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;

const MIN_TOKEN_BYTES: usize = 16;
/// A kibibyte for each of 65,536 hosts.
const MAX_LIST_MIB: u64 = 64;

#[derive(Clone, Copy, Debug)]
pub enum Role {
    Agent,
    Reader,
    Operator,
}

/// Whom a token stands for.
#[derive(Debug, PartialEq)]
pub enum Holder {
    AnyAgent,
    AgentOf { host: String, cluster: String },
    Reader,
    Operator { name: Option<String> },
}

impl Holder {
    pub fn may_speak_for(&self, name: &str, its_cluster: &str) -> bool {
        match self {
            Holder::AgentOf { host, cluster } => (&**host, &**cluster) == (name, its_cluster),
            other => *other == Holder::AnyAgent,
        }
    }
}

/// Tokens are kept and compared only as hashes under a secret key, so the time that a look-up
/// takes says nothing of how near a guess was.
pub struct Tokens {
    key: hmac::Key,
    holders: HashMap<Vec<u8>, Arc<Holder>>,
}

impl Tokens {
    pub fn new() -> Result<Tokens> {
        Ok(Tokens {
            key: hmac::Key::new(hmac::HMAC_SHA256, random_hex()?.as_bytes()),
            holders: HashMap::new(),
        })
    }

    pub fn read(&mut self, role: Role, path: &Path) -> Result<()> {
        let added = read_list(path).and_then(|text| self.add(role, &text));
        added.with_context(|| format!("cannot use the tokens in {}", path.display()))
    }

    /// Errors give a line's number, never its text.
    pub fn add(&mut self, role: Role, text: &str) -> Result<()> {
        let known = self.holders.len();
        for (number, words) in token_lines(text) {
            let (token, rest) = (words[0], &words[1..]);
            let holder = match (role, rest) {
                (Role::Agent, []) => Holder::AnyAgent,
                (Role::Agent, [host] | [host, _]) => Holder::AgentOf {
                    host: host.to_string(),
                    cluster: rest.get(1).unwrap_or(&"default").to_string(),
                },
                (Role::Reader, [] | [_]) => Holder::Reader,
                (Role::Operator, [] | [_]) => {
                    Holder::Operator { name: rest.first().map(|name| name.to_string()) }
                }
                _ => bail!("line {number} has too many words"),
            };
            ensure!(
                token.len() >= MIN_TOKEN_BYTES && token.is_ascii(),
                "the token on line {number} must have at least {MIN_TOKEN_BYTES} characters, all ASCII"
            );
            let repeated = self.holders.insert(self.hash(token), Arc::new(holder)).is_some();
            ensure!(!repeated, "the token on line {number} is in use already");
        }
        ensure!(self.holders.len() > known, "it holds no token");
        Ok(())
    }

    pub fn holder(&self, token: &str) -> Option<Arc<Holder>> {
        self.holders.get(&self.hash(token)).cloned()
    }

    fn hash(&self, token: &str) -> Vec<u8> {
        hmac::sign(&self.key, token.as_bytes()).as_ref().to_vec()
    }
}

/// The text of a file of tokens, keys or host names.
pub fn read_list(path: &Path) -> Result<String> {
    let text = std::io::read_to_string(File::open(path)?.take(MAX_LIST_MIB << 20))?;
    ensure!((text.len() as u64) < MAX_LIST_MIB << 20, "it must be under {MAX_LIST_MIB} MiB");
    Ok(text)
}

/// The number and the words of each line that has any, less comments.
pub fn token_lines(text: &str) -> impl Iterator<Item = (usize, Vec<&str>)> {
    let lines = text.trim_start_matches('\u{feff}').lines();
    let words = lines.map(|line| {
        line.split_whitespace().take_while(|it| !it.starts_with('#')).collect::<Vec<_>>()
    });
    (1..).zip(words).filter(|(_, words)| !words.is_empty())
}

/// 128 random bits.
pub fn random_hex() -> Result<String> {
    let bytes = ring::rand::generate::<[u8; 16]>(&SystemRandom::new())
        .map_err(|_| anyhow!("the system gives no random numbers"))?;
    Ok(format!("{:032x}", u128::from_be_bytes(bytes.expose())))
}

/// Writes a new token to `name` in `folder`, whole or not at all, for its owner's eyes only.
pub fn create(folder: &Path, name: &str) -> Result<()> {
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(file, "{}", random_hex()?)?;
    file.as_file().sync_all()?;
    file.persist_noclobber(folder.join(name))?;
    Ok(())
}
