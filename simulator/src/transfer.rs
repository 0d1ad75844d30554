//! Calls and how long they take: a fixed latency, and their bytes at the pace of the slowest link.

use crate::sensors::{LINK_BYTES_PER_S, ports};
use crate::step::Step;
use crate::timeline::{Flow, Series};
use laggard_telemetry::sample::Op;

/// What NCCL takes to move a few bytes.
pub const LATENCY_S: f64 = 2e-5;
/// What one H100 sends over NVLink, at most.
const NVLINK_BYTES_PER_S: f64 = 450e9;
/// The standard deviation of a transfer's time.
const TRANSFER_JITTER: f64 = 0.02;
/// One FP32 number.
const SCALAR_BYTES: f64 = 4.0;

/// Ranks that lie a fixed distance apart.
#[derive(Clone, Copy)]
pub struct Members {
    pub first: usize,
    pub stride: usize,
    pub count: usize,
}

impl Members {
    pub fn neighbours(first: usize, count: usize) -> Members {
        Members { first, stride: 1, count }
    }

    #[inline]
    pub fn iter(self) -> impl Iterator<Item = usize> {
        (0..self.count).map(move |index| self.first + index * self.stride)
    }

    #[inline]
    pub fn for_each(self, visit: impl FnMut(usize)) {
        self.iter().for_each(visit);
    }

    /// Each host that has members, with how many.
    #[inline]
    fn hosts(self, per_host: usize) -> impl Iterator<Item = (usize, usize)> {
        let mut done = 0;
        std::iter::from_fn(move || {
            let rank = (done < self.count).then_some(self.first + done * self.stride)?;
            let here = (per_host - rank % per_host).div_ceil(self.stride).min(self.count - done);
            done += here;
            Some((rank / per_host, here))
        })
    }
}

/// What a communicator is for. Two of the same ranks and for different purposes have a stream each.
#[derive(Clone, Copy)]
pub enum Purpose {
    Gradients = 1,
    Tensor,
    Pipeline,
    Expert,
    World,
    Shards,
    Context,
    Logging,
    /// The backward direction of a pipeline whose stages have only one neighbour.
    PipelineBackward,
    /// The gradients of the layers that experts share.
    DenseGradients,
}

/// A group of ranks and its stream, which every step leaves empty.
pub struct Communicator {
    id: u64,
    pub members: Members,
    /// When its latest call ends.
    pub free_s: f64,
}

impl Communicator {
    pub fn new(purpose: Purpose, members: Members) -> Communicator {
        // Scrambled, so that nothing can be read from an id.
        let id =
            ((purpose as u64) << 32 | members.first as u64).wrapping_mul(0xff51_afd7_ed55_8ccd);
        Communicator { id, members, free_s: 0.0 }
    }
}

/// What carries a transfer.
#[derive(Clone, Copy, PartialEq)]
pub enum Link {
    NvLink,
    Network,
}

/// The bytes that each member sends for each byte of a call: a ring all-reduce goes round twice.
fn wire_factor(op: Op) -> f64 {
    if op == Op::AllReduce { 2.0 } else { 1.0 }
}

impl Step<'_> {
    /// A communicator for each group of `width` neighbouring ranks.
    pub fn groups_within(&self, width: usize, purpose: Purpose) -> Vec<Communicator> {
        let ranks = self.spec.ranks();
        let members = |first| Members::neighbours(first, width.min(ranks - first));
        (0..ranks).step_by(width).map(|first| Communicator::new(purpose, members(first))).collect()
    }

    /// A communicator for the gradients of each group of ranks that lie `stride` apart.
    pub fn groups_across(&self, stride: usize) -> Vec<Communicator> {
        let ranks = self.spec.ranks();
        let members = |first| Members { first, stride, count: (ranks - first).div_ceil(stride) };
        let groups = (0..stride.min(ranks)).map(members).filter(|members| members.count > 1);
        groups.map(|members| Communicator::new(Purpose::Gradients, members)).collect()
    }

    #[inline]
    pub fn link_between(&self, rank: usize, other: usize) -> Link {
        let per_host = self.spec.gpus_per_host;
        if rank / per_host == other / per_host { Link::NvLink } else { Link::Network }
    }

    /// The slowest kind of link between the members.
    #[inline]
    pub fn link_among(&self, members: Members) -> Link {
        self.link_between(members.first, members.first + (members.count - 1) * members.stride)
    }

    /// What one rank sends over a sound link.
    #[inline]
    pub fn bytes_per_s(&self, link: Link) -> f64 {
        self.model.efficiency
            * match link {
                Link::NvLink => NVLINK_BYTES_PER_S,
                Link::Network => {
                    LINK_BYTES_PER_S * ports(self.spec) as f64 / self.spec.gpus_per_host as f64
                }
            }
    }

    /// The bytes that a sound link moves for one rank in `share` of a step.
    #[inline]
    pub fn bytes_for(&self, link: Link, share: f64) -> f64 {
        share * self.model.serial_step_s * self.bytes_per_s(link)
    }

    #[inline]
    fn slowness(&self, link: Link, host: usize) -> f64 {
        match link {
            Link::NvLink => self.nvlink_slowness[host],
            Link::Network => self.network_slowness[host],
        }
    }

    /// How long `bytes` take from one rank to another.
    #[inline]
    pub fn pair_time_s(&self, from: usize, to: usize, bytes: f64) -> f64 {
        let link = self.link_between(from, to);
        let slowness = |rank| self.slowness(link, rank / self.spec.gpus_per_host);
        LATENCY_S + bytes / self.bytes_per_s(link) * slowness(from).max(slowness(to))
    }

    /// The factor by which one transfer differs from its like.
    #[inline]
    pub fn jitter(&mut self) -> f64 {
        self.noise.around_one(TRANSFER_JITTER)
    }

    #[inline]
    pub fn series(&self, group: &Communicator, op: Op, peer: Option<usize>) -> Series {
        Series {
            group: group.id,
            op,
            peer: peer.map(|peer| peer as u32),
            group_size: self.model.gives_group_sizes.then_some(group.members.count as u32),
        }
    }

    /// Runs a collective that sound links finish in `share` of a step, and says when it ends. It
    /// starts on each rank when that has launched it, its stream is free and `input_s` has come.
    #[inline]
    fn run(
        &mut self,
        group: &Communicator,
        (op, share): (Op, f64),
        input_s: impl Fn(usize) -> f64,
    ) -> f64 {
        let (members, per_host) = (group.members, self.spec.gpus_per_host);
        let later = |a: f64, b: f64| if a > b { a } else { b };
        let start_s =
            |step: &Self, rank| later(later(step.now_s(rank), group.free_s), input_s(rank));
        let last_s = members.iter().map(|rank| start_s(self, rank)).fold(0.0, later);

        let link = self.link_among(members);
        let bytes = (self.bytes_for(link, share) / wire_factor(op)).max(SCALAR_BYTES);
        let sent = bytes * wire_factor(op);
        let slowest =
            members.hosts(per_host).map(|(host, _)| self.slowness(link, host)).fold(1.0, later);
        let end_s = last_s + LATENCY_S + sent / self.bytes_per_s(link) * slowest * self.jitter();

        if link == Link::Network && self.timeline.keeps_activity {
            for (host, ranks) in members.hosts(per_host) {
                self.timeline
                    .flow(host, Flow { start_s: last_s, end_s, bytes: sent * ranks as f64 });
            }
        }
        if self.timeline.keeps_calls {
            let series = self.series(group, op, None);
            members.for_each(|rank| {
                self.timeline.call(rank, series, bytes, (start_s(self, rank), end_s))
            });
        }
        end_s
    }

    /// Launches a collective that runs beside the compute streams, and says when it ends.
    pub fn launch(&mut self, group: &mut Communicator, op: Op, share: f64) -> f64 {
        self.launch_after(group, (op, share), |_| 0.0)
    }

    /// The same for one whose input comes from another call, which ends on each rank at `input_s`.
    pub fn launch_after(
        &mut self,
        group: &mut Communicator,
        call: (Op, f64),
        input_s: impl Fn(usize) -> f64,
    ) -> f64 {
        group.free_s = self.run(group, call, input_s);
        group.free_s
    }

    /// A collective that the compute streams wait for. With a `share` of 0, it is of one number.
    pub fn collective(&mut self, group: &Communicator, op: Op, share: f64) {
        let end_s = self.run(group, (op, share), |_| 0.0);
        self.wait(group.members, end_s);
    }

    /// One such collective in each of the `groups`.
    pub fn collectives(&mut self, groups: &[Communicator], op: Op, share: f64) {
        groups.iter().for_each(|group| self.collective(group, op, share));
    }

    /// One in each group of ranks that lie `stride` apart.
    pub fn across(&mut self, stride: usize, op: Op, share: f64) {
        self.collectives(&self.groups_across(stride), op, share);
    }

    /// What Megatron's distributed optimiser does between replicas that lie `stride` apart, and
    /// then the gradients' norm, which joins all ranks.
    pub fn reduce_and_gather(&mut self, stride: usize) {
        let (groups, share) = (self.groups_across(stride), self.spec.transfer_share / 2.0);
        self.collectives(&groups, Op::ReduceScatter, share);
        self.collectives(&groups, Op::AllGather, share);
        self.collective(&Communicator::new(Purpose::World, self.all()), Op::AllReduce, 0.0);
    }
}
