//! Ends an agent whose container was made before the GPU's driver, so that it is made again.
//!
//! A container gets its devices, and any library that a runtime adds, only when it is made.

use crate::{Agent, clock};
use std::time::Duration;

/// Where NVIDIA's kernel module shows itself, under procfs.
const MODULE: &str = "driver/nvidia/version";
const PERIOD: Duration = Duration::from_secs(1);

/// Returns once the kernel has had the driver for `patience_s` and its library still does not
/// start. It never returns after the library has started.
pub async fn is_out_of_reach(agent: &Agent, patience_s: f64) {
    let mut absent_s = clock::now_s();
    loop {
        tokio::time::sleep(PERIOD).await;
        let now_s = clock::now_s();
        let views = agent.board.views(now_s);
        if views.iter().any(|view| view.source == "gpu") {
            return std::future::pending().await;
        }
        if !agent.args.procfs.join(MODULE).exists() {
            absent_s = now_s;
        } else if now_s - absent_s > patience_s {
            return;
        }
    }
}
