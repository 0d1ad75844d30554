//! Which of a group's sound ranks is the last in each step.

use crate::model::steps::{RankSteps, StepTable};

/// The extremes in each column, among the ranks that are not slow.
#[derive(Default)]
pub struct Tops {
    pub own: Vec<f32>,
    pub ready: Vec<f32>,
    /// It belongs to a pipeline that no slow rank holds up.
    pub least_ready: Vec<f32>,
    /// The rank that has `own`.
    pub(super) peer: Vec<u32>,
}

impl Tops {
    pub(super) fn of(table: &StepTable) -> Tops {
        let (own, ready) = (table.own.clone(), table.ready.clone());
        Tops { least_ready: ready.clone(), peer: vec![u32::MAX; own.len()], own, ready }
    }

    /// Unknown values stay so, and unknown steps change nothing.
    pub(super) fn take(&mut self, peer: usize, steps: &RankSteps) {
        for ((top, last), &own) in self.own.iter_mut().zip(&mut self.peer).zip(&steps.own) {
            (*top, *last) = if own > *top { (own, peer as u32) } else { (*top, *last) };
        }
        for ((top, least), &ready) in
            self.ready.iter_mut().zip(&mut self.least_ready).zip(&steps.ready)
        {
            *top = if ready > *top { ready } else { *top };
            *least = if ready < *least { ready } else { *least };
        }
    }
}
