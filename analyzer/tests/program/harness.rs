//! An analyzer on a loopback port of its own, which ends with its test.

use laggard_simulator::{Fault, FaultKind, Job, Spec};
use laggard_telemetry::report::{Batch, Host, Report};
use laggard_telemetry::wire;
use reqwest::blocking::{Client, RequestBuilder, Response};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;

pub const PATIENCE: Duration = Duration::from_secs(60);

pub fn laggard(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_laggard"));
    command.args(arguments).env_clear().stdin(Stdio::null());
    command
}

/// What a command that must succeed prints.
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// What a command that must fail says.
pub fn complaint(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A scratch folder that holds these files.
pub fn folder(files: &[(&str, &str)]) -> TempDir {
    let dir = TempDir::new().unwrap();
    files.iter().for_each(|(name, text)| fs::write(dir.path().join(name), text).unwrap());
    dir
}

pub fn client() -> reqwest::blocking::ClientBuilder {
    laggard_http::install_tls();
    Client::builder().no_proxy().timeout(PATIENCE).tls_certs_only([])
}

pub fn batch(host: &str) -> Batch {
    let report = Report { start_s: 95.0, end_s: 100.0, ..Default::default() };
    Batch {
        host: Host { name: host.into(), ..Default::default() },
        sent_s: 100.0,
        reports: vec![report],
    }
}

pub struct Serving {
    pub dir: TempDir,
    pub url: String,
    pub process: Child,
    pub client: Client,
}

impl Serving {
    pub fn start(config: &str) -> Serving {
        Serving::start_in(folder(&[("laggard.toml", config)]))
    }

    /// Runs in `dir`, with its `laggard.toml`.
    pub fn start_in(dir: TempDir) -> Serving {
        Serving::run(
            dir,
            &["serve", "--config=laggard.toml", "--data-dir=data", "--listen=127.0.0.1:0"],
        )
    }

    pub fn run(dir: TempDir, arguments: &[&str]) -> Serving {
        let log = File::create(dir.path().join("log")).unwrap();
        let mut command = laggard(arguments);
        command.current_dir(&dir).stdout(log.try_clone().unwrap()).stderr(log);
        let process = command.spawn().unwrap();
        let mut serving =
            Serving { dir, url: String::new(), process, client: client().build().unwrap() };
        serving.url = serving.logged("listening")["url"].as_str().unwrap().into();
        serving
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.dir.path().join(name)).unwrap()
    }

    /// Every whole line of the log, each of which must be JSON.
    pub fn log(&self) -> Vec<Value> {
        let text = self.read("log");
        let lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        lines.map(|line| serde_json::from_str(line).expect(line)).collect()
    }

    /// Waits for an entry whose message holds `text`.
    #[track_caller]
    pub fn logged(&self, text: &str) -> Value {
        let has = |entry: &Value| entry["message"].as_str().is_some_and(|it| it.contains(text));
        wait_for(text, || self.log().into_iter().find(has))
    }

    /// Waits until this host, and no other, is suspected.
    #[track_caller]
    pub fn wait_for_suspect(&self, host: &str) {
        wait_for(host, || {
            let document = self.json("/api/v1/jobs");
            let jobs = document["jobs"].as_array().unwrap().iter();
            let suspects = jobs.flat_map(|job| job["suspects"].as_array().unwrap());
            suspects.map(|suspect| &suspect["host"]).eq([host]).then_some(())
        });
    }

    pub fn get(&self, path: &str) -> RequestBuilder {
        self.client.get(format!("{}{path}", self.url))
    }

    pub fn json(&self, path: &str) -> Value {
        self.get(path).send().unwrap().error_for_status().unwrap().json().unwrap()
    }

    pub fn post(&self, path: &str) -> RequestBuilder {
        self.client.post(format!("{}{path}", self.url))
    }

    pub fn pushing(&self, batch: &Batch) -> RequestBuilder {
        self.post(wire::PATH).body(wire::encode(batch).unwrap())
    }

    pub fn push(&self, batch: &Batch) -> Response {
        self.pushing(batch).send().unwrap()
    }

    /// The value of the series that is spelt `series`.
    pub fn metric(&self, series: &str) -> Option<f64> {
        let text = self.get("/metrics").send().unwrap().text().unwrap();
        text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    /// Opens a connection and sends these bytes.
    pub fn raw(&self, bytes: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(self.url.split_once("://").unwrap().1).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(bytes).unwrap();
        stream
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// All that the server says before it hangs up.
pub fn last_words(mut stream: TcpStream) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}

pub fn status(request: RequestBuilder) -> u16 {
    request.send().unwrap().status().as_u16()
}

/// One batch from each host of a simulated job that `node-2` slows, with all `length_s` of it.
pub fn slow_job(length_s: f64) -> Vec<Batch> {
    let faults = vec![Fault::new(2, FaultKind::Thermal, 0.3, 20.0)];
    let mut job = Job::new(Spec { faults, gpus_per_host: 2, ..Spec::new("4711", "node", 6) });
    let mut whole = job.advance(5.0);
    for tick in 2..=(length_s / 5.0) as u32 {
        for (all, batch) in whole.iter_mut().zip(job.advance(5.0 * f64::from(tick))) {
            all.sent_s = batch.sent_s;
            all.reports.extend(batch.reports);
        }
    }
    whole
}
