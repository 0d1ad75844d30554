//! Pauses, holds and breakers. Each is someone's, and lasts until it is ended by itself.

use super::Ledger;
use crate::case::Order;
use crate::error::Error;
use crate::preview::{Control, Preview, Seen, digest};
use crate::status::{Hold, Stop};
use laggard_telemetry::wire::MAX_NAME_BYTES;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const MAX_HOLDS: usize = 16_384;
const MAX_PAUSES: usize = 256;

/// What all clusters and analyzers share, as one stored record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Controls {
    pub last_case: i64,
    pub last_stop: u64,
    pub pauses: Vec<Stop>,
    pub breakers: BTreeMap<String, Stop>,
    /// When an operator last reset a breaker. What happened before does not trip it again.
    pub reset_s: BTreeMap<String, f64>,
    pub holds: Vec<Hold>,
}

impl Controls {
    /// Store version 1 had one pause at most, and numbered nothing.
    pub fn from_version_1(old: serde_json::Value) -> serde_json::Result<Controls> {
        let pause = Option::<Stop>::deserialize(&old["paused"])?;
        let mut new = Controls { pauses: Vec::from_iter(pause), ..Controls::deserialize(old)? };
        let holds = new.holds.iter_mut().map(|hold| &mut hold.stop);
        for stop in new.pauses.iter_mut().chain(new.breakers.values_mut()).chain(holds) {
            new.last_stop += 1;
            stop.id = new.last_stop;
        }
        Ok(new)
    }

    pub(super) fn new_stop(&mut self, by: &str, since_s: f64, reason: &str) -> Stop {
        self.last_stop += 1;
        Stop { id: self.last_stop, by: by.into(), since_s, reason: reason.into() }
    }
}

/// Such as `number 3, by ana (a cable is on order)`.
fn describe(Stop { id, by, reason, .. }: &Stop) -> String {
    let reason = if reason.is_empty() { String::new() } else { format!(" ({reason})") };
    format!("number {id}, by {by}{reason}")
}

impl Ledger {
    /// The holds on a host, or with no host the pauses. Oldest first.
    fn stops(&self, host: Option<&String>) -> Vec<&Stop> {
        let Some(host) = host else { return self.controls.pauses.iter().collect() };
        let on_it = |hold: &&Hold| hold.cluster == self.cluster && hold.host == *host;
        self.controls.holds.iter().filter(on_it).map(|hold| &hold.stop).collect()
    }

    /// Carries out an order. One that stops something is never refused as stale.
    pub fn control(&mut self, control: &Control, order: &Order, seen: &Seen) -> Result<(), Error> {
        let because = self.credit(order)?;
        let (host, text) = match control {
            Control::Stop { host, another } => {
                let is_same = |stop: &&Stop| stop.by == self.by && stop.reason == order.reason;
                if !another && self.stops(host.as_ref()).iter().any(is_same) {
                    return Ok(());
                }
                self.add_stop(host.as_ref(), &order.reason)?;
                (host, host.as_ref().map_or("Paused all actions".into(), |it| format!("Held {it}")))
            }
            Control::Lift { host, id } => {
                let effects = self.lifting(host.as_ref(), *id).map_err(Error::Conflict)?;
                self.check_mode_and_effects(seen, &effects)?;
                (host, self.lift(host.as_ref(), *id).map_err(Error::Conflict)?)
            }
        };
        let text = format!("{text}{because}");
        for index in 0..self.cases.len() {
            let case = &self.cases[index];
            if case.state().is_open() && Some(&case.host.name) == host.as_ref() {
                self.note(index, text.clone());
            }
            if self.is_own_cluster() {
                self.advise(index);
            }
        }
        self.notices.push((host.clone(), text));
        Ok(())
    }

    fn add_stop(&mut self, host: Option<&String>, reason: &str) -> Result<(), Error> {
        let (controls, cluster) = (&mut self.controls, self.cluster.clone());
        let stop = controls.new_stop(&self.by, self.now_s, reason);
        match host.cloned() {
            None if controls.pauses.len() >= MAX_PAUSES => {
                return Err(Error::Conflict(format!(
                    "actions are paused {MAX_PAUSES} times already"
                )));
            }
            None => controls.pauses.push(stop),
            Some(host) if host.is_empty() || host.len().max(cluster.len()) > MAX_NAME_BYTES => {
                return Err(Error::Invalid(format!("a name has 1 to {MAX_NAME_BYTES} bytes")));
            }
            Some(_) if controls.holds.len() >= MAX_HOLDS => {
                return Err(Error::Conflict(format!("there are {MAX_HOLDS} holds already")));
            }
            Some(host) => controls.holds.push(Hold { cluster, host, stop }),
        }
        Ok(())
    }

    /// The ids of what an order ends. See [`Control::Lift`].
    fn lifted(&self, host: Option<&String>, id: Option<u64>) -> Result<Vec<u64>, String> {
        let stops = self.stops(host);
        let breakers = self.controls.breakers.values().filter(|_| host.is_none());
        if let Some(id) = id {
            let stands = stops.into_iter().chain(breakers).any(|stop| stop.id == id);
            return stands.then(|| vec![id]).ok_or(format!("number {id} has been ended already"));
        }
        let own = stops.iter().find(|stop| stops.len() == 1 || stop.by == self.by);
        match (own, host) {
            (None, Some(host)) if stops.is_empty() => {
                Err(format!("{host} is not held in cluster {}", self.cluster))
            }
            (None, _) if !stops.is_empty() => Err(format!(
                "there are several, and none is yours. Name one with --id: {}",
                stops.into_iter().map(describe).collect::<Vec<_>>().join("; ")
            )),
            _ => Ok(own.copied().into_iter().chain(breakers).map(|stop| stop.id).collect()),
        }
    }

    /// Says what it did.
    fn lift(&mut self, host: Option<&String>, id: Option<u64>) -> Result<String, String> {
        let (ids, controls) = (self.lifted(host, id)?, &mut self.controls);
        let pauses = controls.pauses.len();
        controls.pauses.retain(|stop| !ids.contains(&stop.id));
        controls.holds.retain(|hold| !ids.contains(&hold.stop.id));
        let reset = controls.breakers.extract_if(.., |_, stop| ids.contains(&stop.id));
        controls.reset_s.extend(reset.map(|(cluster, _)| (cluster, self.now_s)));
        Ok(match (host, self.stops(host).len()) {
            (Some(host), 0) => format!("Released {host}"),
            (Some(host), _) => format!("Released a hold on {host}, which is still held"),
            (None, left) if id.is_some() && left == pauses => "Reset a breaker".into(),
            (None, 0) => "Resumed all actions".into(),
            (None, _) => "Ended a pause, and actions are still paused".into(),
        })
    }

    /// What would follow from ending it.
    fn lifting(&self, host: Option<&String>, id: Option<u64>) -> Result<Vec<String>, String> {
        let (ids, mut effects) = (self.lifted(host, id)?, Vec::new());
        let kind = host.map_or("pause".into(), |host| format!("hold on {host}"));
        for stop in self.stops(host) {
            effects.push(match ids.contains(&stop.id) {
                true => format!("Ends the {kind}, {}.", describe(stop)),
                false => format!("Another {kind} stays: {}.", describe(stop)),
            });
        }
        let reset = self.controls.breakers.iter().filter(|(_, stop)| ids.contains(&stop.id));
        effects.extend(
            reset.map(|(cluster, stop)| {
                format!("Resets the breaker of {cluster}: {}.", stop.reason)
            }),
        );
        let mut after = self.clone();
        after.lift(host, id)?;
        let under_way = self.clone().due_actions();
        let freed = after.due_actions().into_iter().filter(|action| !under_way.contains(action));
        let count = effects.len();
        effects.extend(freed);
        if effects.len() == count {
            effects.push("No report, move or change to a host waits for this.".into());
        }
        Ok(effects)
    }

    /// What [`Self::control`] would do.
    pub fn preview_control(&mut self, control: &Control, order: &Order) -> Result<Preview, Error> {
        self.credit(order)?;
        let (title, effects) = match control {
            Control::Stop { host, .. } => {
                let (title, effect) = match host {
                    Some(host) => ("Hold the host", format!("Laggard leaves {host} as it is, until this hold is released.")),
                    None => ("Pause automation", "Nothing is cordoned, moved or reported until this pause is ended. Detection goes on.".into()),
                };
                let standing = self.stops(host.as_ref()).into_iter();
                let standing = standing.map(|stop| format!("It stands beside {}.", describe(stop)));
                let calls_off = "A test that has not yet moved its job is called off.".into();
                (title, Ok([effect, calls_off].into_iter().chain(standing).collect()))
            }
            Control::Lift { host, id } => {
                let is_breaker = self.controls.breakers.values().any(|stop| Some(stop.id) == *id);
                let title = match host {
                    Some(_) => "Release the hold",
                    None if is_breaker => "Reset the breaker",
                    None => "Resume automation",
                };
                (title, self.lifting(host.as_ref(), *id))
            }
        };
        Ok(self.preview(title, None, effects))
    }

    pub(super) fn preview(
        &self,
        title: &str,
        version: Option<u64>,
        effects: Result<Vec<String>, String>,
    ) -> Preview {
        let refusal = effects.as_ref().err().cloned();
        let effects = effects.unwrap_or_default();
        let (mode, digest) = (Some(self.policy.config.mode), Some(digest(&effects)));
        let seen = Seen { version, mode, digest, if_safe: false };
        Preview { title: title.into(), seen, refusal, effects, ..Preview::default() }
    }
}
