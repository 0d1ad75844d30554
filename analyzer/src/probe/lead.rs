//! The leading host's part: it gathers the members, has them run each step, and judges.

use super::Args;
use super::roster::{LEADERS, Roster};
use super::wire::{self, Answer, Group, HEARTBEAT, Hello, Message, Order, SILENCE, START_TIME};
use crate::run::say;
use anyhow::Result;
use laggard_probe::{HostLog, HostResult, Step, Test, Trouble, judge, next_step};
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;
use tokio::io::BufReader;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

/// How much longer a member has, in which to say that its devices hung.
const GRACE: Duration = Duration::from_secs(3);
const PROGRESS_EVERY: Duration = Duration::from_secs(30);
const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// A member that has joined.
struct Connection {
    address: IpAddr,
    /// The leading host's address, as this member reached it.
    lead_address: IpAddr,
    store_port: u16,
    messages: mpsc::Sender<Message>,
}

struct Lead<'a> {
    roster: &'a Roster,
    began: Instant,
    logs: Vec<HostLog>,
    members: BTreeMap<usize, Connection>,
    /// `None` once a member has gone.
    answers: mpsc::Receiver<(usize, Option<Answer>)>,
    writers: JoinSet<()>,
    heartbeat: watch::Sender<Message>,
}

pub async fn run(
    listener: TcpListener,
    roster: &Roster,
    args: &Args,
    began: Instant,
) -> Result<Vec<HostResult>> {
    let run = args.run.clone().map_or_else(crate::server::random_hex, Ok)?;
    let (answering, answers) = mpsc::channel(roster.names.len());
    let absent = |(number, name): (usize, &Option<String>)| HostLog {
        host: name.clone().unwrap_or(format!("node rank {number}")),
        trouble: Some(match number < roster.number {
            true => (Trouble::Absent, "was to lead the run, and did not answer".into()),
            false => (Trouble::Absent, "never joined the run".into()),
        }),
        ..HostLog::default()
    };
    let mut lead = Lead {
        roster,
        began,
        logs: roster.names.iter().enumerate().map(absent).collect(),
        members: BTreeMap::new(),
        answers,
        writers: JoinSet::new(),
        heartbeat: watch::Sender::new(Message::Alive(Vec::new())),
    };
    let end = began + args.time_allowed();
    lead.progress(&format!(
        "waiting for {} hosts to load PyTorch",
        roster.names.len() - roster.number
    ));
    lead.gather(&listener, (end + GRACE).min(Instant::now() + args.join_timeout()), answering)
        .await;
    tokio::spawn(turn_away(listener));
    lead.collect(
        lead.members.keys().copied().collect(),
        end.min(Instant::now() + START_TIME + GRACE),
        "starting",
    )
    .await;
    while let Some(step) = next_step(&lead.logs, args.long) {
        if !lead.run_step(&step, end).await {
            break;
        }
    }
    let time_s = crate::clock::time_of_day_s();
    let results =
        judge(&lead.logs).into_iter().map(|it| HostResult { run: run.clone(), time_s, ..it });
    let results = Vec::from_iter(results);
    lead.finish(&results).await;
    Ok(results)
}

/// How much longer than its load a step may take, and how much of that must be left of the run. A
/// device may have to be opened again, and NCCL needs seconds to make a communicator. A link that is
/// cut short would count as failed.
fn slack_s(test: Test) -> (f64, f64) {
    match test {
        Test::Collective => (25.0, 5.0),
        Test::Link => (15.0, 15.0),
        _ => (15.0, 2.0),
    }
}

async fn greet(stream: TcpStream) -> Result<(Hello, BufReader<OwnedReadHalf>, OwnedWriteHalf)> {
    stream.set_nodelay(true)?;
    let (reader, writer) = stream.into_split();
    let mut reader = BufReader::new(reader);
    Ok((timeout(SILENCE, wire::receive(&mut reader)).await??, reader, writer))
}

async fn turn_away(listener: TcpListener) {
    while let Ok((stream, _)) = listener.accept().await {
        if let Ok((_, _, mut writer)) = greet(stream).await {
            let _ = wire::send(&mut writer, &Message::TooLate).await;
        }
    }
}

async fn write(
    mut writer: OwnedWriteHalf,
    mut messages: mpsc::Receiver<Message>,
    heartbeat: watch::Receiver<Message>,
) {
    let alive = |_| Some(heartbeat.borrow().clone());
    while let Some(message) = timeout(HEARTBEAT, messages.recv()).await.unwrap_or_else(alive) {
        if wire::send(&mut writer, &message).await.is_err() {
            return;
        }
    }
}

impl Lead<'_> {
    fn progress(&self, text: &str) {
        say(&format!("{:4} s  {}", self.began.elapsed().as_secs(), crate::text::plain(text)));
    }

    /// Takes in the members until all have come, or the time is up.
    async fn gather(
        &mut self,
        listener: &TcpListener,
        until: Instant,
        answering: mpsc::Sender<(usize, Option<Answer>)>,
    ) {
        let mut greetings = JoinSet::new();
        let expected = self.roster.number..self.logs.len();
        while self.members.len() < expected.len() {
            let (hello, mut reader, writer) = tokio::select! {
                accepted = listener.accept(), if greetings.len() < 2 * expected.len() => {
                    accepted.into_iter().for_each(|(stream, _)| drop(greetings.spawn(greet(stream))));
                    continue;
                }
                Some(greeted) = greetings.join_next() => match greeted {
                    Ok(Ok(greeted)) => greeted,
                    _ => continue,
                },
                () = sleep_until(until) => break,
            };
            let Hello { key, number, host } = hello;
            let (Ok(address), Ok(lead_address)) = (writer.peer_addr(), writer.local_addr()) else {
                continue;
            };
            if key != self.roster.key
                || !expected.contains(&number)
                || self.members.contains_key(&number)
            {
                continue;
            }
            self.logs[number] = HostLog { host, ..HostLog::default() };
            let (messages, queue) = mpsc::channel(2);
            self.writers.spawn(write(writer, queue, self.heartbeat.subscribe()));
            let [address, lead_address] = [address, lead_address].map(|it| it.ip().to_canonical());
            self.members
                .insert(number, Connection { address, lead_address, store_port: 0, messages });
            let leaders = self
                .members
                .range(..LEADERS)
                .map(|(&it, member)| (it, self.logs[it].host.clone(), member.address));
            self.heartbeat.send_replace(Message::Alive(leaders.collect()));
            let answering = answering.clone();
            tokio::spawn(async move {
                while let Ok(answer) = wire::receive(&mut reader).await {
                    let _ = answering.send((number, Some(answer))).await;
                }
                let _ = answering.send((number, None)).await;
            });
        }
    }

    /// Waits for an answer from each of some members. Those that give none have hung.
    async fn collect(&mut self, mut awaited: BTreeSet<usize>, until: Instant, doing: &str) {
        while !awaited.is_empty() && Instant::now() < until {
            let next =
                timeout_at(until.min(Instant::now() + PROGRESS_EVERY), self.answers.recv()).await;
            let Ok(Some((number, answer))) = next else {
                self.progress(&format!("{doing}: waiting for {} hosts", awaited.len()));
                continue;
            };
            let log = &mut self.logs[number];
            let trouble = match (answer, awaited.remove(&number)) {
                (None, _) => Some((Trouble::Crashed, format!("left the run during {doing}"))),
                (Some(_), false) => None,
                (Some(Answer::Ready { log: own, store_port }), true) => {
                    self.members.entry(number).and_modify(|member| member.store_port = store_port);
                    *log = HostLog { host: log.host.clone(), trouble: None, ..own };
                    own.trouble
                }
                (Some(Answer::Done { readings, trouble }), true) => {
                    log.readings.extend(readings);
                    trouble
                }
            };
            trouble.into_iter().for_each(|trouble| self.set_aside(number, trouble));
        }
        for number in awaited {
            self.set_aside(number, (Trouble::Hung, format!("stopped answering during {doing}")));
        }
    }

    fn set_aside(&mut self, number: usize, trouble: (Trouble, String)) {
        if self.logs[number].is_live() {
            self.progress(&format!("{} {}", self.logs[number].host, trouble.1));
            self.logs[number].trouble = Some(trouble);
        }
    }

    /// Says whether there was time for it.
    async fn run_step(&mut self, step: &Step, end: Instant) -> bool {
        let Step { test, round, seconds, ref hosts } = *step;
        let (slack_s, least_slack_s) = slack_s(test);
        let timeout_s = (seconds + slack_s).min((end - Instant::now()).as_secs_f64());
        let until = Instant::now() + Duration::from_secs_f64(timeout_s) + GRACE;
        if timeout_s < seconds + least_slack_s {
            self.progress("the time is up");
            return false;
        }
        self.progress(&format!(
            "{}, round {}: {seconds} s on {} hosts",
            test.name(),
            round + 1,
            hosts.len()
        ));
        for &(number, partner) in hosts {
            let group = self.group(step, number, partner);
            let order = Order { test, round, seconds, timeout_s, partner, group };
            // A member that takes no message gives no answer, and is found out by that.
            let _ = self.members[&number].messages.try_send(Message::Run(order));
        }
        self.collect(hosts.iter().map(|host| host.0).collect(), until, test.name()).await;
        for &(number, _) in hosts.iter().filter(|_| timeout_s < seconds + slack_s) {
            if let Some(trouble @ (Trouble::Hung, _)) = &mut self.logs[number].trouble {
                *trouble = (
                    Trouble::OutOfTime,
                    format!("had not finished {} when the time was up", test.name()),
                );
            }
        }
        true
    }

    /// A pair meets at the store of its later host. That is never the leading one, whose address
    /// differs with who asks.
    fn group(&self, step: &Step, number: usize, partner: Option<usize>) -> Group {
        let (own, owner) = (&self.members[&number], partner.map_or(number, |it| it.max(number)));
        let store = &self.members[&owner];
        Group {
            name: format!("{}/{}/{}", self.roster.number, step.test.name(), step.round),
            store: (if owner == number { LOOPBACK } else { store.address }, store.store_port),
            own_address: if number == self.roster.number {
                store.lead_address
            } else {
                own.address
            },
            rank_in_pair: partner.map(|partner| usize::from(partner < number)),
        }
    }

    async fn finish(mut self, results: &[HostResult]) {
        for (number, member) in std::mem::take(&mut self.members) {
            let _ = member.messages.try_send(Message::Result(Box::new(results[number].clone())));
        }
        let _ = timeout(HEARTBEAT, self.writers.join_all()).await;
    }
}
