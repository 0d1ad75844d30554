//! Asks the API server which node a pod's service account token comes from.

use super::Settings;
use super::api::Api;
use crate::ConfigError;
use crate::settings::invalid;
use laggard_cases_core::outside::ActionError;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::path::PathBuf;

/// A token for this audience is of no use against the API server itself.
const AUDIENCE: &str = "laggard";
const REVIEWS: &str = "/apis/authentication.k8s.io/v1/tokenreviews";
const NODE_NAME: &str = "authentication.kubernetes.io/node-name";
const POD_NAME: &str = "authentication.kubernetes.io/pod-name";
/// Half of an agent's patience.
const TIMEOUT_S: f64 = 5.0;

/// `[access.kubernetes]`.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct PodTokenSettings {
    /// Each as `NAMESPACE/NAME`.
    service_accounts: Vec<String>,
    pub cluster: String,
    url: String,
    credentials_dir: PathBuf,
}

impl Default for PodTokenSettings {
    fn default() -> Self {
        let Settings { url, credentials_dir, .. } = Settings::default();
        Self { service_accounts: Vec::new(), cluster: "default".into(), url, credentials_dir }
    }
}

pub struct TokenReviewer {
    api: Api,
    user_names: Vec<String>,
}

impl TokenReviewer {
    /// Reads the files that the settings name, and calls no service.
    pub fn new(settings: &PodTokenSettings) -> Result<Self, ConfigError> {
        let user_name = |account: &String| {
            let (namespace, name) = account.split_once('/')?;
            Some(format!("system:serviceaccount:{namespace}:{name}"))
        };
        let user_names: Option<Vec<_>> = settings.service_accounts.iter().map(user_name).collect();
        let user_names = user_names.filter(|names| !names.is_empty()).ok_or_else(|| {
            invalid("kubernetes.service_accounts", "list one or more, each as NAMESPACE/NAME")
        })?;
        let PodTokenSettings { url, credentials_dir, .. } = settings.clone();
        let api = Api::new(&Settings {
            url,
            credentials_dir,
            timeout_s: TIMEOUT_S,
            ..Settings::default()
        })?;
        Ok(TokenReviewer { api, user_names })
    }

    /// The node of the token's pod, or why the token is not taken.
    pub async fn node_of(&self, token: &str) -> Result<Result<String, String>, ActionError> {
        let review = json!({"spec": {"token": token, "audiences": [AUDIENCE]}});
        let review: Value = self.api.post(REVIEWS, &review).await?;
        Ok(node(&review["status"], &self.user_names))
    }
}

fn node(status: &Value, user_names: &[String]) -> Result<String, String> {
    let is_for_us =
        status["audiences"].as_array().is_some_and(|all| all.contains(&json!(AUDIENCE)));
    if status["authenticated"] != true || !is_for_us {
        return Err(format!(
            "Kubernetes does not vouch for the token, with the audience {AUDIENCE}"
        ));
    }
    let (user, extra) = (&status["user"]["username"], &status["user"]["extra"]);
    if !user_names.iter().any(|name| user == name) {
        return Err(format!("{user} is not in access.kubernetes.service_accounts"));
    }
    let node = extra[NODE_NAME][0].as_str().filter(|_| extra[POD_NAME][0].is_string());
    node.map(String::from).ok_or_else(|| {
        "the token is not that of a pod on a node, or Kubernetes is older than 1.30".into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_listed_accounts_pod_on_a_node_is_taken() {
        let names = ["system:serviceaccount:laggard:agent".to_string()];
        let user = json!({"username": names[0], "extra": {NODE_NAME: ["gpu-1"], POD_NAME: ["p"]}});
        let sound = json!({"authenticated": true, "audiences": [AUDIENCE], "user": user});
        assert_eq!(node(&sound, &names).unwrap(), "gpu-1");
        for (pointer, value) in [
            ("/authenticated", json!(false)),
            // An authenticator that knows no audiences vouches for any token of the API server's.
            ("/audiences", Value::Null),
            ("/user/username", json!("system:serviceaccount:ml:default")),
            ("/user/extra", json!({POD_NAME: ["p"]})),
            ("/user/extra", json!({NODE_NAME: ["gpu-1"]})),
        ] {
            let mut status = sound.clone();
            *status.pointer_mut(pointer).unwrap() = value;
            assert!(node(&status, &names).is_err(), "{status}");
        }
    }
}
