//! Plays open pages, each of which asks for more than a real one does.

use super::agents::Agents;
use super::fleet::host_name;
use super::http::get;
use anyhow::Result;
use serde::Serialize;
use std::net::SocketAddr;
use std::time::Duration;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

/// As the page does, a reader waits this long between one answer and its next question.
const POLL: Duration = Duration::from_secs(2);

#[derive(Clone, Serialize)]
pub struct Figures {
    pub readers: u32,
    pub longest_push_s: f64,
    pub answers: usize,
    pub longest_answer_s: f64,
}

/// Each page asks for the fleet, the cases and a job. Half of them have picked a host, each its own,
/// and one in ten also asks for the job's history.
pub async fn run(
    address: SocketAddr,
    agents: &Agents,
    readers: u32,
    length: Duration,
) -> Result<Figures> {
    let (mut pages, until) = (JoinSet::new(), Instant::now() + length);
    agents.longest_push_s.take();
    for number in 0..readers {
        let fleet = agents.fleet.borrow();
        let host = number as usize * fleet.hosts / readers as usize;
        let (id, name) = (fleet.job_id(host), host_name(host));
        let picked = if number % 2 == 0 { format!("&host={name}") } else { String::new() };
        let mut paths = vec!["fleet".into(), "cases".into(), format!("job?id={id}{picked}")];
        paths.extend((number % 10 == 0).then(|| format!("history/job?id={id}")));
        pages.spawn(async move {
            let mut answers_s = Vec::new();
            sleep(POLL * number / readers).await;
            while Instant::now() < until {
                for path in &paths {
                    let asked = Instant::now();
                    get(address, &format!("/api/v1/{path}")).await?;
                    answers_s.push(asked.elapsed().as_secs_f64());
                }
                sleep(POLL).await;
            }
            anyhow::Ok(answers_s)
        });
    }
    let answers_s = pages.join_all().await.into_iter().collect::<Result<Vec<_>>>()?.concat();
    Ok(Figures {
        readers,
        longest_push_s: agents.longest_push_s.take(),
        answers: answers_s.len(),
        longest_answer_s: answers_s.into_iter().fold(0.0, f64::max),
    })
}
