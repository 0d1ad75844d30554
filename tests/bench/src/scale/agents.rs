//! Plays every host's agent: one connection each, the last ten minutes first, then in real time.

use super::fleet::Fleet;
use super::http;
use super::template::{REPORT_S, WINDOW_S};
use laggard_telemetry::wire::{CONTENT_TYPE, PATH};
use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

/// The hosts that resend at once: enough to keep the analyzer busy.
const RESENDERS: usize = 32;
/// How long an agent waits for a reply.
const PATIENCE: Duration = Duration::from_secs(15);
/// The hosts' clocks at the start: their windows are full, and past the job's first steps.
const START_S: f64 = WINDOW_S + 60.0;

pub struct Agents {
    pub fleet: RefCell<Fleet>,
    analyzer: SocketAddr,
    started: Instant,
    resenders: Semaphore,
    /// For each host, the number of the next report to deliver, once it has resent its window.
    next: RefCell<Vec<Option<u64>>>,
    pub accepted: Cell<u64>,
    /// Reports that were refused for good, or grew too old before they were taken.
    lost: Cell<u64>,
    pub retried: Cell<u64>,
    /// The longest that a push has waited for its reply since this was last taken.
    pub longest_push_s: Cell<f64>,
}

impl Agents {
    /// The agents run until the set is dropped.
    pub fn start(fleet: Fleet, analyzer: SocketAddr) -> (Rc<Agents>, JoinSet<anyhow::Result<()>>) {
        let hosts = fleet.hosts;
        let agents = Rc::new(Agents {
            fleet: RefCell::new(fleet),
            analyzer,
            started: Instant::now(),
            resenders: Semaphore::new(RESENDERS),
            next: RefCell::new(vec![None; hosts]),
            accepted: Cell::new(0),
            lost: Cell::new(0),
            retried: Cell::new(0),
            longest_push_s: Cell::new(0.0),
        });
        let mut tasks = JoinSet::new();
        for host in 0..hosts {
            tasks.spawn_local(agents.clone().run(host));
        }
        (agents, tasks)
    }

    fn now_s(&self) -> f64 {
        START_S + self.started.elapsed().as_secs_f64()
    }

    pub fn have_resent(&self) -> bool {
        self.next.borrow().iter().all(Option::is_some)
    }

    /// Reports that were lost, or are still not taken two intervals after they were due.
    pub fn dropped(&self) -> u64 {
        let (fleet, by_s) = (self.fleet.borrow(), self.now_s() - 2.0 * REPORT_S);
        let overdue = |(host, next): (usize, &Option<u64>)| {
            (next.unwrap_or(0)..).take_while(|&report| fleet.due_s(host, report) < by_s).count()
        };
        self.lost.get() + self.next.borrow().iter().enumerate().map(overdue).sum::<usize>() as u64
    }

    async fn run(self: Rc<Self>, host: usize) -> anyhow::Result<()> {
        let mut turn = Some(self.resenders.acquire().await?);
        let (mut connection, mut next) = (None, None);
        loop {
            let packed = self.fleet.borrow_mut().pack(host, next.unwrap_or(0), self.now_s())?;
            let (reports, count) = (&packed.reports, packed.reports.end - packed.reports.start);
            let sent = Instant::now();
            let reply = timeout(PATIENCE, self.push(connection.take(), &packed.body)).await;
            self.longest_push_s.update(|longest| longest.max(sent.elapsed().as_secs_f64()));
            match reply {
                Ok(Ok((204, stream))) => {
                    connection = Some(stream);
                    self.accepted.update(|accepted| accepted + count);
                }
                Ok(Ok((400..=407 | 409..=428, _))) => self.lost.update(|lost| lost + count),
                _ => {
                    self.retried.update(|retried| retried + 1);
                    sleep(Duration::from_secs_f64(REPORT_S * rand::random::<f64>())).await;
                    continue;
                }
            }
            if turn.is_none() {
                self.lost.update(|lost| lost + reports.start - next.unwrap_or(reports.start));
            }
            next = Some(reports.end);
            let due_s = self.fleet.borrow().due_s(host, reports.end);
            if turn.is_none() || due_s > self.now_s() {
                (turn, self.next.borrow_mut()[host]) = (None, next);
                sleep_until(self.started + Duration::from_secs_f64(due_s - START_S)).await;
            }
        }
    }

    /// A whole HTTP client would cost more than the analyzer that it loads.
    async fn push(&self, open: Option<TcpStream>, body: &[u8]) -> anyhow::Result<(u16, TcpStream)> {
        let mut stream = match open {
            Some(stream) => stream,
            None => TcpStream::connect(self.analyzer).await?,
        };
        let head = format!(
            "POST {PATH} HTTP/1.1\r\nhost: {}\r\ncontent-type: {CONTENT_TYPE}\r\ncontent-length: {}\r\n\r\n",
            self.analyzer,
            body.len()
        );
        stream.write_all(&[head.as_bytes(), body].concat()).await?;
        Ok((http::status(&http::read_head(&mut stream).await?)?, stream))
    }
}
