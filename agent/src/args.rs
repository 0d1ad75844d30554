//! The command line.

use clap::{Parser, Subcommand};
use laggard_telemetry::wire::MAX_NAME_BYTES;
use reqwest::Url;
use std::net::SocketAddr;
use std::path::PathBuf;

/// Samples this host's GPUs, ports and collective timings, and reports them to Laggard's analyzer.
#[derive(Debug, Parser)]
#[command(name = "laggard-agent", version)]
pub struct Args {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// An analyzer to push to. Repeat it for each replica
    #[arg(long, global = true, env = "LAGGARD_ANALYZER", value_name = "URL")]
    #[arg(value_delimiter = ',', value_parser = url)]
    pub analyzer: Vec<Url>,
    /// This host's name as the scheduler spells it [default: the kernel's host name]
    #[arg(long, global = true, env = "LAGGARD_HOST", value_name = "NAME", value_parser = name)]
    pub host: Option<String>,
    /// The cluster that this host belongs to
    #[arg(long, global = true, env = "LAGGARD_CLUSTER", value_name = "NAME")]
    #[arg(default_value = "default", value_parser = name)]
    pub cluster: String,
    /// Where to serve /metrics and /healthz
    #[arg(long, global = true, env = "LAGGARD_AGENT_LISTEN", value_name = "ADDR")]
    #[arg(default_value = "127.0.0.1:9471", value_parser = address)]
    pub listen: SocketAddr,
    /// Serves neither, and so opens no port
    #[arg(long, global = true, env = "LAGGARD_NO_METRICS")]
    pub no_metrics: bool,
    /// Where Prometheus reaches /metrics, if not at --listen
    #[arg(long, global = true, env = "LAGGARD_METRICS_ADDRESS", value_name = "HOST:PORT")]
    #[arg(value_parser = name)]
    pub metrics_address: Option<String>,
    /// The socket for timings and the NCCL plugin [default: /run/laggard/timings.sock]
    #[arg(long, global = true, env = "LAGGARD_TIMINGS_SOCKET", value_name = "PATH")]
    pub timings_socket: Option<PathBuf>,
    /// A file, or a folder of files, that NCCL Inspector or CoMMA writes. May be repeated
    #[arg(long, global = true, env = "LAGGARD_FOLLOW", value_name = "PATH", value_delimiter = ',')]
    pub follow: Vec<PathBuf>,
    /// Puts the whole host in this job, whatever its processes say
    #[arg(long, global = true, env = "LAGGARD_JOB", value_name = "ID", value_parser = name)]
    pub job: Option<String>,
    /// The attempt of --job
    #[arg(long, global = true, env = "LAGGARD_ATTEMPT", value_name = "N", default_value_t = 0)]
    pub attempt: u32,
    /// A file with the token for the analyzer. It is read again for each push
    #[arg(long, global = true, env = "LAGGARD_AGENT_TOKEN_FILE", value_name = "PATH")]
    pub token_file: Option<PathBuf>,
    /// From `laggard join-token`. The agent trades it for this host's own token, which it writes to --token-file
    #[arg(long, global = true, env = "LAGGARD_JOIN_TOKEN", value_name = "TOKEN")]
    #[arg(hide_env_values = true)]
    pub join_token: Option<String>,
    /// PEM certificates to trust for the analyzer, in place of the system's
    #[arg(long, global = true, env = "LAGGARD_CA_FILE", value_name = "PATH")]
    pub ca_file: Option<PathBuf>,
    /// What this host shares with others, such as switch=leaf-3. May be repeated
    #[arg(long, global = true, env = "LAGGARD_TOPOLOGY", value_name = "KEY=VALUE")]
    #[arg(value_delimiter = ',', value_parser = label)]
    pub topology: Vec<(String, String)>,
    /// Reads this VM's identity and topology from Compute Engine's metadata service
    #[arg(long, global = true, env = "LAGGARD_GOOGLE_METADATA", value_name = "URL")]
    #[arg(num_args = 0..=1, require_equals = true, value_parser = url)]
    #[arg(default_missing_value = "http://metadata.google.internal")]
    pub google_metadata: Option<Url>,
    /// Asks the Kubernetes API server which job each pod on this node belongs to
    #[arg(long, global = true, env = "LAGGARD_KUBERNETES", value_name = "URL")]
    #[arg(num_args = 0..=1, require_equals = true, value_parser = url)]
    #[arg(default_missing_value = "https://kubernetes.default.svc")]
    pub kubernetes: Option<Url>,
    /// The folder with the service account's `token` and `ca.crt`
    #[arg(long, global = true, env = "LAGGARD_KUBERNETES_CREDENTIALS", value_name = "DIR")]
    #[arg(default_value = "/var/run/secrets/kubernetes.io/serviceaccount")]
    pub kubernetes_credentials: PathBuf,
    /// Samples only these ports, such as mlx5_0:1,eth1 [default: every physical port]
    #[arg(long, global = true, env = "LAGGARD_PORTS", value_name = "NAMES", value_delimiter = ',')]
    pub ports: Vec<String>,
    /// Seconds between reports
    #[arg(long, global = true, env = "LAGGARD_REPORT_INTERVAL", value_name = "SECONDS")]
    #[arg(default_value_t = 5.0, value_parser = interval)]
    pub report_interval: f64,
    /// NVIDIA's management library
    #[arg(long, global = true, env = "LAGGARD_NVML_LIBRARY", value_name = "PATH")]
    #[arg(default_value = "libnvidia-ml.so.1")]
    pub nvml_library: PathBuf,
    /// A root under which NVIDIA's driver is installed, for when --nvml-library is not found. May be repeated
    #[arg(long, global = true, env = "LAGGARD_DRIVER_ROOT", value_name = "DIR")]
    pub driver_root: Vec<PathBuf>,
    /// Exits 1 if no GPU has been found this long after the driver loaded, so that a container is made again
    #[arg(long, global = true, env = "LAGGARD_EXIT_WITHOUT_GPUS", value_name = "SECONDS")]
    pub exit_without_gpus: Option<u32>,
    /// Where sysfs is mounted
    #[arg(long, global = true, env = "LAGGARD_SYSFS", value_name = "DIR", default_value = "/sys")]
    pub sysfs: PathBuf,
    /// Where procfs is mounted
    #[arg(long, global = true, env = "LAGGARD_PROCFS", value_name = "DIR")]
    #[arg(default_value = "/proc")]
    pub procfs: PathBuf,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Prints what the agent can and cannot see on this host, with the remedy
    Check,
}

impl Args {
    pub fn host(&self) -> String {
        self.host.clone().unwrap_or_else(kernel_host_name)
    }

    /// A variable that is set to nothing gives none.
    pub fn join_token(&self) -> Option<&str> {
        self.join_token.as_deref().map(str::trim).filter(|token| !token.is_empty())
    }

    /// Slow readings come twice in a report, so that each report has a rate.
    pub fn slow_period_s(&self) -> f64 {
        self.report_interval / 2.0
    }
}

pub fn kernel_host_name() -> String {
    let name = std::fs::read_to_string("/proc/sys/kernel/hostname");
    name.as_deref().map_or("localhost", str::trim).into()
}

fn name(text: &str) -> Result<String, String> {
    let fits = (1..=MAX_NAME_BYTES).contains(&text.len());
    fits.then(|| text.into()).ok_or(format!("it must have 1 to {MAX_NAME_BYTES} bytes"))
}

fn label(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((name(key.trim())?, name(value.trim())?))
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let found = std::net::ToSocketAddrs::to_socket_addrs(text).ok().and_then(|mut all| all.next());
    found.ok_or("write it as HOST:PORT, such as 0.0.0.0:9471".into())
}

fn url(text: &str) -> Result<Url, String> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.ok_or("write it as http://HOST:PORT or https://HOST:PORT")?;
    let plain = url.username().is_empty() && url.password().is_none() && url.query().is_none();
    plain.then_some(url).ok_or("it must have no user, password or query".into())
}

fn interval(text: &str) -> Result<f64, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.2..=10.0).contains(seconds));
    seconds.ok_or("it must be from 0.2 to 10".into())
}
