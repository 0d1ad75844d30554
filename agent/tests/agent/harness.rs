//! Runs agents on a made-up host.

use laggard_ring::Reader;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use std::ffi::OsStr;
use std::io::{IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};
use tempfile::TempDir;

pub static FAKE_NVML: LazyLock<PathBuf> =
    LazyLock::new(|| compile("fake_nvml", &["-shared", "-fPIC"]));
pub static FAKE_NCCL: LazyLock<PathBuf> = LazyLock::new(|| compile("fake_nccl", &["-ldl"]));
pub static NCCL_TRAPS: LazyLock<PathBuf> = LazyLock::new(|| compile("nccl_traps", &["-ldl"]));
pub static FAKE_CUDA: LazyLock<PathBuf> =
    LazyLock::new(|| compile("fake_cuda", &["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]));

fn compile(name: &str, flags: &[&str]) -> PathBuf {
    let source = format!("{}/tests/c/{name}.c", env!("CARGO_MANIFEST_DIR"));
    let output = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    // Another test process may be running the last build.
    let building = output.with_extension(std::process::id().to_string());
    let mut cc = Command::new("cc");
    cc.args(["-O2", "-pthread", &source, "-o"]).arg(&building).args(flags);
    assert!(cc.status().expect("cc is not installed").success());
    std::fs::rename(building, &output).unwrap();
    output
}

/// The plugin, which Cargo builds beside this program.
pub fn plugin() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libnccl_profiler_laggard.so")
}

pub fn now_s() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

/// Calls `probe` until it gives something.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < deadline, "waited a minute for {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// Says that a test cannot run here, which in CI is a failure.
pub fn cannot_run(why: &str) {
    assert!(std::env::var_os("CI").is_none(), "{why}");
    // Unlike `eprintln!`, this is not hidden when the test passes.
    std::io::stderr().write_all(format!("NOT RUN: {why}\n").as_bytes()).unwrap();
}

/// Gives what the command wrote to its standard error.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{}: {log}", output.status);
    log.into()
}

/// A process that ends when this is dropped.
pub struct Process(pub Child);

impl Process {
    pub fn start(command: &mut Command) -> Self {
        Process(command.stdin(Stdio::null()).spawn().unwrap())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A folder with a host's sysfs, NVML script, socket and log.
pub struct Host(TempDir);

impl Host {
    pub fn new(nvml_script: &str) -> Self {
        let host = Host(tempfile::tempdir().unwrap());
        std::fs::set_permissions(host.0.path(), PermissionsExt::from_mode(0o755)).unwrap();
        host.script(nvml_script);
        host.add_port("mlx5_0");
        host
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) -> String {
        let path = self.path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, text).unwrap();
        path.to_str().unwrap().into()
    }

    pub fn add_port(&self, device: &str) {
        let file =
            |name, text| self.write(&format!("sys/class/infiniband/{device}/ports/1/{name}"), text);
        file("state", "4: ACTIVE");
        file("rate", "400 Gb/sec (4X NDR)");
        file("counters/port_xmit_data", "25");
        file("counters/port_rcv_data", "25");
    }

    /// Replaces the fake NVML's script, whose lines are separated by semicolons.
    pub fn script(&self, lines: &str) {
        std::fs::rename(self.write("nvml.new", &lines.replace("; ", "\n")), self.path("nvml"))
            .unwrap();
    }

    /// The agent's command. Settings are variables, so that a test's flags override them.
    pub fn command(&self, flags: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_laggard-agent"));
        command.args(flags).env_clear().envs([
            ("LAGGARD_HOST", OsStr::new("node-1")),
            ("LAGGARD_AGENT_LISTEN", OsStr::new("127.0.0.1:0")),
            ("LAGGARD_REPORT_INTERVAL", OsStr::new("0.4")),
            ("LAGGARD_SYSFS", self.path("sys").as_os_str()),
            ("LAGGARD_TIMINGS_SOCKET", self.path("run/socket").as_os_str()),
            ("LAGGARD_NVML_LIBRARY", FAKE_NVML.as_os_str()),
            ("FAKE_NVML_SCRIPT", self.path("nvml").as_os_str()),
        ]);
        command
    }

    pub fn start(&self, flags: &[&str]) -> Agent {
        let log = std::fs::File::create(self.path("log")).unwrap();
        let mut process = Process::start(self.command(flags).stderr(log));
        let address = wait_for("the agent to listen", || {
            assert_eq!(process.0.try_wait().unwrap(), None, "{}", self.log());
            self.log().lines().find_map(|line| {
                let entry: serde_json::Value = serde_json::from_str(line).ok()?;
                Some(entry["address"].as_str()?.to_owned())
            })
        });
        Agent { process, address }
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.path("log")).unwrap()
    }

    /// The stand-in for NCCL, with the plugin pointed at this host's agent.
    pub fn nccl(&self, program: impl AsRef<OsStr>, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.args(arguments.split_whitespace()).env_clear();
        command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("NCCL_PROFILER_PLUGIN", plugin());
        command.env("LAGGARD_TIMINGS_SOCKET", self.path("run/socket"));
        command
    }

    /// Runs a stand-in while nobody reads the socket. Gives the rings that it offered, and its log.
    #[track_caller]
    pub fn rings_of(&self, stand_in: &mut Command) -> (Vec<Reader>, String) {
        std::fs::create_dir_all(self.path("run")).unwrap();
        let socket = UnixDatagram::bind(self.path("run/socket")).unwrap();
        let log = succeed(stand_in);
        let next = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let (mut control, mut text) = (RecvAncillaryBuffer::new(&mut space), [0; 64]);
            let parts = &mut [IoSliceMut::new(&mut text)];
            rustix::net::recvmsg(&socket, parts, &mut control, RecvFlags::DONTWAIT).ok()?;
            assert!(text.starts_with(laggard_ring::HELLO));
            let RecvAncillaryMessage::ScmRights(mut files) = control.drain().next()? else {
                panic!()
            };
            Some(Reader::open(files.next()?).unwrap())
        };
        (std::iter::from_fn(next).collect(), log)
    }
}

pub struct Agent {
    pub process: Process,
    pub address: String,
}

impl Agent {
    /// The whole reply, headers included.
    pub fn get(&self, path: &str) -> String {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: agent\r\n\r\n").as_bytes()).unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).unwrap();
        reply
    }

    /// The values of the series that match a query such as `gpu_power_watts gpu=0`.
    pub fn values(&self, query: &str) -> Vec<f64> {
        let mut words = query.split(' ');
        let name = format!("laggard_agent_{}{{", words.next().unwrap());
        let labels: Vec<_> = words.map(|pair| pair.replace('=', "=\"") + "\"").collect();
        let matches =
            |line: &&str| line.starts_with(&name) && labels.iter().all(|l| line.contains(l));
        let value = |line: &str| line.rsplit(' ').next().unwrap().parse().unwrap();
        self.get("/metrics").lines().filter(matches).map(value).collect()
    }

    /// Waits for a series that matches, and gives its value.
    #[track_caller]
    pub fn await_value(&self, query: &str) -> f64 {
        wait_for(query, || self.values(query).pop())
    }

    pub fn terminate(mut self) -> ExitStatus {
        let pid = rustix::process::Pid::from_child(&self.process.0);
        rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
        wait_for("the agent to exit", || self.process.0.try_wait().unwrap())
    }
}
