//! The commands that give orders. Each says what it saw, so that a stale one is refused.

use super::request::{Analyzer, ask, get, post};
use super::{print, text};
use crate::api::{CaseQuery, ControlQuery, PauseOrder, SeenOrder};
use anyhow::{Result, bail};
use laggard_cases_core::case::{Action, Case, Order};
use laggard_cases_core::config::Mode;
use laggard_cases_core::preview::{Preview, Seen};
use serde_json::{Value, json};

#[derive(Debug, clap::Args)]
pub struct OrderArgs {
    /// Why, for the timeline
    #[arg(long)]
    reason: Option<String>,
    /// Your name, for the timeline
    #[arg(long, value_name = "NAME", env = "USER")]
    by: Option<String>,
}

#[derive(Debug, clap::Args)]
pub struct CaseArgs {
    case: i64,
    /// Refuse unless the case is still at this version, which `cases show` gives
    #[arg(long, value_name = "N")]
    if_version: Option<u64>,
    /// Call a test off if the job may not survive its move
    #[arg(long)]
    if_safe: bool,
    #[command(flatten)]
    care: Care,
    #[command(flatten)]
    order: OrderArgs,
}

#[derive(Debug, clap::Args)]
pub struct HostArgs {
    host: String,
    /// The host's cluster [default: the analyzer's own]
    #[arg(long)]
    cluster: Option<String>,
    #[command(flatten)]
    order: OrderArgs,
}

#[derive(Debug, clap::Args)]
struct Care {
    /// Show all that this would do, and do nothing
    #[arg(long)]
    plan: bool,
    /// Refuse unless the analyzer is still in this mode: dry-run, approve or auto
    #[arg(long, value_name = "MODE", value_parser = parse_mode)]
    if_mode: Option<Mode>,
    /// Refuse unless it would still do all that --plan showed, which gives the digest
    #[arg(long, value_name = "DIGEST")]
    if_digest: Option<String>,
}

impl Care {
    /// What the flags say was seen, and for the rest what has just been read.
    fn seen(self, mut read: Seen) -> Seen {
        (read.mode, read.digest) = (self.if_mode.or(read.mode), self.if_digest.or(read.digest));
        read
    }
}

/// The end of a hold or a pause.
#[derive(Debug, clap::Args)]
pub struct LiftArgs<Of: clap::Args> {
    /// Which one to end [default: the only one, or else your oldest]
    #[arg(long, value_name = "N")]
    id: Option<u64>,
    #[command(flatten)]
    care: Care,
    #[command(flatten)]
    of: Of,
}

fn parse_mode(text: &str) -> Result<Mode, serde_json::Error> {
    serde_json::from_value(text.into())
}

impl From<OrderArgs> for Order {
    fn from(OrderArgs { by, reason }: OrderArgs) -> Order {
        Order { by: by.unwrap_or_default(), reason: reason.unwrap_or_default(), unconfirmed: false }
    }
}

impl From<LiftArgs<OrderArgs>> for Order {
    fn from(args: LiftArgs<OrderArgs>) -> Order {
        args.of.into()
    }
}

/// What a hold or a pause is about: a host and its cluster, or everything.
pub(super) struct Target {
    host: Option<String>,
    cluster: Option<String>,
    order: Order,
}

impl From<HostArgs> for Target {
    fn from(HostArgs { host, cluster, order }: HostArgs) -> Target {
        Target { host: Some(host), cluster, order: order.into() }
    }
}

impl From<OrderArgs> for Target {
    fn from(order: OrderArgs) -> Target {
        Target { host: None, cluster: None, order: order.into() }
    }
}

impl Target {
    fn body(self, id: Option<u64>, seen: Seen) -> Value {
        let mut body =
            json!(PauseOrder { id, another: false, order: SeenOrder { order: self.order, seen } });
        (body["host"], body["cluster"]) = (self.host.into(), self.cluster.into());
        body
    }
}

/// Prints what an order would do, and fails if it cannot be done.
fn show_plan(json: bool, preview: &Preview, order: &str) -> Result<()> {
    print(json, preview, |preview| text::preview(preview, order))?;
    let cannot_move = preview.problem.as_ref().filter(|it| it.given_up).map(|it| &it.reason);
    match preview.refusal.as_ref().or(cannot_move) {
        Some(reason) => bail!("it cannot be done: {}", text::plain(reason)),
        None => Ok(()),
    }
}

/// Holds a host or pauses. It asks nothing first, so that nothing else can stand in its way.
pub(super) async fn stop(analyzer: &Analyzer, json: bool, target: Target) -> Result<()> {
    let path = if target.host.is_some() { "holds" } else { "automation/pause" };
    print(
        json,
        &ask(post(analyzer, path, &target.body(None, Seen::default()))?).await?,
        text::status,
    )
}

pub(super) async fn lift(
    analyzer: &Analyzer,
    json: bool,
    args: LiftArgs<impl clap::Args + Into<Target>>,
) -> Result<()> {
    let (id, target): (_, Target) = (args.id, args.of.into());
    let (host, cluster, by) =
        (target.host.clone(), target.cluster.clone(), target.order.by.clone());
    let path = if host.is_some() { "holds/release" } else { "automation/resume" };
    let query = ControlQuery { stop: false, host, cluster, id, by };
    let preview: Preview = ask(get(analyzer, "automation/preview")?.query(&query)).await?;
    if args.care.plan {
        return show_plan(json, &preview, "Repeat this command without --plan, and add");
    }
    let status = ask(post(analyzer, path, &target.body(id, args.care.seen(preview.seen)))?).await?;
    print(json, &status, |status| [preview.effects, text::status(status)].concat())
}

pub(super) async fn act(
    analyzer: &Analyzer,
    json: bool,
    (action, unconfirmed): (Action, bool),
    args: CaseArgs,
) -> Result<()> {
    let (id, verb) = (args.case, json!(action));
    let verb = verb.as_str().unwrap_or_default();
    let query = CaseQuery { action: Some(action), plan: args.care.plan };
    let preview: Preview =
        ask(get(analyzer, &format!("cases/{id}/preview"))?.query(&query)).await?;
    if args.care.plan {
        let flag = if unconfirmed { " --unconfirmed" } else { "" };
        return show_plan(json, &preview, &format!("laggard cases {verb} {id}{flag}"));
    }
    let mut seen = args.care.seen(preview.seen);
    (seen.version, seen.if_safe) = (args.if_version.or(seen.version), args.if_safe);
    let (mode, order) = (seen.mode, Order { unconfirmed, ..args.order.into() });
    let order = SeenOrder { order, seen };
    let case: Case = ask(post(analyzer, &format!("cases/{id}/{verb}"), &order)?).await?;
    print(json, &case, |case| [preview.effects, text::brief(case, mode)].concat())
}
