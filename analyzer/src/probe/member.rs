//! One host's part: it gets its devices ready, and measures what the leading host asks for.

use super::history::History;
use super::python::{Description, Python, Reply};
use super::roster::Roster;
use super::wire::{self, Answer, HEARTBEAT, Hello, Message, Order, SILENCE, START_TIME};
use super::{Args, gpus};
use anyhow::{Context, Result};
use laggard_cases_core::Hardware;
use laggard_probe::{Device, HostLog, HostResult, Rate, Reading, Setup, Test, Trouble};
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};

/// With what happened, in words that follow the host's name.
type Failure = (Trouble, String);

pub struct Member<'a> {
    args: &'a Args,
    history: &'a History,
    python: Result<Python, Failure>,
    log: HostLog,
    hardware: Hardware,
    /// Known once the devices have been opened, or have failed to.
    store_port: Option<u16>,
}

fn crashed(error: impl std::fmt::Display) -> Failure {
    (Trouble::Crashed, format!("could not start: {error:#}"))
}

impl<T> Reply<T> {
    /// `doing` follows "while".
    fn or_fail(self, doing: &str) -> Result<T, Failure> {
        match self {
            Reply::Done(value) => Ok(value),
            Reply::Failed(why) => Err((Trouble::Crashed, format!("crashed while {doing}: {why}"))),
            Reply::Hung => Err((Trouble::Hung, format!("hung while {doing}"))),
        }
    }
}

impl<'a> Member<'a> {
    /// PyTorch begins to load at once.
    pub fn start(args: &'a Args, history: &'a History, host: &str) -> Member<'a> {
        let python = Python::start(args.python.as_deref()).map_err(crashed);
        let log = HostLog { host: host.into(), ..HostLog::default() };
        Member { args, history, python, log, hardware: Hardware::default(), store_port: None }
    }

    /// Does what one leading host says, until that gives this host's result or is lost. A host that
    /// came too late has none.
    pub async fn follow(
        &mut self,
        address: (&str, u16),
        roster: &mut Roster,
    ) -> Result<Option<HostResult>> {
        let (reader, mut writer) = self.connect(address).await?.into_split();
        let hello =
            Hello { key: roster.key.clone(), number: roster.number, host: roster.host.clone() };
        wire::send(&mut writer, &hello).await?;
        // Silence is timed apart from the steps, so that all members give a leader up together.
        let (hearing, mut heard) = mpsc::channel(1 << 12);
        let mut listening = JoinSet::new();
        listening.spawn(async move {
            let mut reader = BufReader::new(reader);
            while let Ok(Ok(message)) =
                timeout(SILENCE, wire::receive::<Message>(&mut reader)).await
            {
                let _ = hearing.send(message).await;
            }
        });
        let store_port = self.get_ready().await;
        let mut answer = Some(Answer::Ready { log: self.log.clone(), store_port });
        loop {
            if let Some(answer) = answer.take() {
                // The result may have come all the same.
                let _ = timeout(SILENCE, wire::send(&mut writer, &answer)).await;
            }
            match heard
                .recv()
                .await
                .context("it has ended, fallen silent or turned this host away")?
            {
                Message::Alive(leaders) => {
                    for (number, name, address) in leaders {
                        roster.addresses.insert(number, address.to_string());
                        roster
                            .names
                            .get_mut(number)
                            .into_iter()
                            .for_each(|it| *it = Some(name.clone()));
                    }
                }
                Message::Run(order) => answer = Some(self.run(&order).await),
                Message::Result(result) => return Ok(Some(*result)),
                Message::TooLate => return Ok(None),
            }
        }
    }

    async fn connect(&self, address: (&str, u16)) -> Result<TcpStream> {
        let mut failure = "no answer".into();
        let trying = async {
            loop {
                match TcpStream::connect(address).await {
                    Ok(stream) => return stream,
                    Err(error) => failure = error.to_string(),
                }
                sleep(HEARTBEAT / 4).await;
            }
        };
        let stream = timeout(self.args.join_timeout(), trying).await.ok().context(failure)?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    /// Gives the port of the host's store.
    async fn get_ready(&mut self) -> u16 {
        if self.store_port.is_none() {
            let late = |_| {
                Err((
                    Trouble::Hung,
                    format!("did not load PyTorch and open its devices in {START_TIME:?}"),
                ))
            };
            let opened = timeout(START_TIME, self.open()).await.unwrap_or_else(late);
            self.store_port = Some(opened.unwrap_or_else(|failure| {
                self.log.trouble = Some(failure);
                0
            }));
        }
        self.store_port.unwrap_or_default()
    }

    async fn open(&mut self) -> Result<u16, Failure> {
        let gpus = spawn_blocking(gpus::survey).await.map_err(crashed)?;
        self.hardware.gpu_uuids.clone_from(&gpus.uuids);
        let python = self.python.as_mut().map_err(|failure| failure.clone())?;
        let Description { is_gpu, model, pytorch, uuids } =
            python.describe(self.args.cpu, START_TIME).await.or_fail("listing its devices")?;
        if !is_gpu && !self.args.cpu && !gpus.uuids.is_empty() {
            return Err(crashed(format!(
                "it has GPUs, and PyTorch {pytorch} sees none. Pass --python, or --cpu"
            )));
        }
        let uuids = Vec::from_iter(uuids.iter().map(|uuid| gpus.spell(uuid)));
        if let Some(busy) = gpus.busy_among(&uuids) {
            return Err((Trouble::Busy, format!("was not probed, because {busy} has a job on it")));
        }
        if gpus.uuids.is_empty() {
            self.hardware.gpu_uuids =
                uuids.iter().filter(|uuid| !uuid.is_empty()).cloned().collect();
        }
        self.log.setup =
            Setup { model, is_gpu, device_count: uuids.len(), pytorch, is_long: self.args.long };
        let (opened, earlier) = tokio::join!(
            python.open(&self.log.setup, START_TIME),
            self.history.earlier(&self.hardware)
        );
        let opened = opened.or_fail("opening its devices")?;
        for (number, (uuid, port)) in uuids.into_iter().zip(opened.devices).enumerate() {
            self.log
                .devices
                .push(Device { uuid, port: port.or_fail(&format!("opening device {number}"))? });
        }
        self.log.remember(&earlier);
        opened.store.or_fail("opening a port for its partners")
    }

    async fn run(&mut self, order: &Order) -> Answer {
        let (readings, trouble) = match self.measure(order).await {
            Ok(readings) => (readings, None),
            Err(failure) => (Vec::new(), Some(failure)),
        };
        self.log.readings.extend(readings.clone());
        self.log.trouble.clone_from(&trouble);
        Answer::Done { readings, trouble }
    }

    async fn measure(&mut self, order: &Order) -> Result<Vec<Reading>, Failure> {
        let Order { test, round, partner, .. } = *order;
        let python = self.python.as_mut().map_err(|failure| failure.clone())?;
        let replies = python.measure(order).await.or_fail(&format!("running {}", test.name()))?;
        // A device that crashes leaves the others of a collective hung.
        let mut replies = Vec::from_iter(replies.into_iter().enumerate());
        replies.sort_by_key(|(_, reply)| !matches!(reply, Reply::Failed(_)));
        let mut readings = Vec::new();
        for (device, reply) in replies {
            let slices = match reply.or_fail(&format!("running {} on device {device}", test.name()))
            {
                // The fault may be the partner's, which later rounds will show.
                Err((_, what)) if test == Test::Link => {
                    crate::run::say(&crate::text::plain(&format!(
                        "{} or its partner {what}",
                        self.log.host
                    )));
                    Default::default()
                }
                slices => slices?,
            };
            let (rate, wrong) = (Rate::of_slices(&slices.rates), slices.wrong);
            readings.push(Reading { test, round, device, rate, wrong, partner });
        }
        // All devices of a collective give the same rate.
        readings.truncate(if test == Test::Collective { 1 } else { usize::MAX });
        Ok(readings)
    }

    /// Frees the devices, and keeps the result.
    pub async fn keep(self, result: HostResult) {
        drop(self.python);
        self.history.keep(self.hardware, result).await;
    }
}
