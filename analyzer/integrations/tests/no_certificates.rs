//! A machine with no CA certificates. The one test here changes the environment of its process.

mod common;

use common::{assert_says, build, scripted};
use serde_json::json;

#[tokio::test]
async fn compute_engine_says_so_and_does_not_panic() {
    let empty = tempfile::tempdir().unwrap();
    // SAFETY: no other thread runs that could read the environment.
    unsafe {
        std::env::set_var("SSL_CERT_FILE", "/dev/null");
        std::env::set_var("SSL_CERT_DIR", empty.path());
    }
    assert_eq!(std::env::var_os("GCE_METADATA_HOST"), None, "it would replace the loopback server");
    let (url, _) = scripted(Vec::new()).await;
    let google = json!({"project": "p", "zones": ["a"], "endpoint": url, "credentials": {"metadata-server": url}});
    let compute = build(json!({"compute_engine": google}), json!({})).provider.unwrap();
    assert_says(compute.look_up("n1").await.unwrap_err(), "No CA certificates");
}
