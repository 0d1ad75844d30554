//! NVLink's traffic and errors. Each generation counts errors in other fields.

use super::fields::MAX_COUNT;
use super::{reason, value};
use crate::reason::Reason;
use crate::sampler::gpu::vendor::{Quantity, Value};
use nvml_wrapper::Device;
use nvml_wrapper::error::{nvml_sym, nvml_try};
use nvml_wrapper_sys::bindings::field_id::*;
use nvml_wrapper_sys::bindings::nvmlFieldValue_t;
use std::collections::BTreeMap;

/// The scope that sums a field of traffic over all links.
const ALL_LINKS: u32 = u32::MAX;
/// The most links that NVML knows of, and how many Hopper and Blackwell have.
const MAX_LINKS: u32 = 36;
const USUAL_LINKS: u32 = 18;
/// Fields that have not answered are asked again after this many readings.
const READINGS_PER_SEARCH: u32 = 12;
const KIB: f64 = 1024.0;

/// One way to count a kind of error: the sum of some fields.
enum Count {
    /// Up to Ampere. On Hopper these are absent, or always zero.
    Total(u32),
    EachLink(&'static [u32]),
}

/// Each kind's count is the highest that any of its ways gives.
const KINDS: [(&str, &[Count]); 5] = {
    use Count::{EachLink, Total};
    [
        (
            "crc_flit",
            &[
                Total(NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL),
                EachLink(&[NVML_FI_DEV_NVLINK_ERROR_DL_CRC]),
            ],
        ),
        ("crc_data", &[Total(NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL)]),
        (
            "replay",
            &[
                Total(NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL),
                EachLink(&[NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY]),
            ],
        ),
        (
            "recovery",
            &[
                Total(NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL),
                EachLink(&[NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY]),
                // Blackwell: all recoveries, and the same by their outcome.
                EachLink(&[NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS]),
                EachLink(&[
                    NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_SUCCESSFUL_EVENTS,
                    NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_FAILED_EVENTS,
                ]),
            ],
        ),
        ("effective", &[EachLink(&[NVML_FI_DEV_NVLINK_COUNT_EFFECTIVE_ERRORS])]),
    ]
};

impl Count {
    fn fields(&self) -> &[u32] {
        match self {
            Count::Total(field) => std::slice::from_ref(field),
            Count::EachLink(fields) => fields,
        }
    }
}

/// A field, and the link that it is asked of.
type Question = (u32, u32);

#[derive(Default)]
pub struct LinkErrors {
    /// The last count of each that has answered, so that a link which drops out makes no jump.
    counts: BTreeMap<Question, f64>,
    readings: u32,
}

impl LinkErrors {
    pub fn read(&mut self, device: &Device) -> Vec<(Quantity, Value)> {
        let questions = match self.readings {
            0 => all_questions(device),
            _ => self.counts.keys().copied().collect(),
        };
        self.readings = (self.readings + 1) % READINGS_PER_SEARCH;
        let answers = Vec::from_iter(questions.iter().copied().zip(ask(device, &questions)));
        self.counts.extend(answers.iter().filter_map(|&(asked, count)| Some((asked, count.ok()?))));
        let total = |way: &Count| {
            let counts = self.counts.iter().filter(|((field, _), _)| way.fields().contains(field));
            counts.map(|(_, count)| count).sum::<f64>()
        };
        let of_kind = |(kind, ways): (&'static str, &[Count])| {
            let is_of_kind = |field: &u32| ways.iter().any(|way| way.fields().contains(field));
            let own = || answers.iter().filter(|((field, _), _)| is_of_kind(field)).map(|it| it.1);
            let count = match own().any(|count| count.is_ok()) {
                true => Ok(ways.iter().map(total).fold(0.0, f64::max)),
                false => {
                    let why = own().filter_map(Result::err).find(|&why| why != Reason::Unsupported);
                    Err(why.unwrap_or(Reason::Unsupported))
                }
            };
            (Quantity::LinkErrors(kind), count)
        };
        KINDS.map(of_kind).into()
    }
}

fn all_questions(device: &Device) -> Vec<Question> {
    let count = ask(device, &[(NVML_FI_DEV_NVLINK_LINK_COUNT, 0)]).pop().and_then(Result::ok);
    let links = count.map_or(USUAL_LINKS, |count| MAX_LINKS.min(count as u32));
    let mut questions = Vec::new();
    for way in KINDS.iter().flat_map(|(_, ways)| *ways) {
        let links = if matches!(way, Count::Total(_)) { 1 } else { links };
        for &field in way.fields() {
            questions.extend((0..links).map(|link| (field, link)));
        }
    }
    questions
}

pub fn bytes(device: &Device) -> impl Iterator<Item = (Quantity, Value)> {
    let fields = [NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX];
    let counts = ask(device, &fields.map(|field| (field, ALL_LINKS)));
    let bytes = counts.into_iter().map(|count| count.map(|kib| kib * KIB));
    ["tx", "rx"].map(Quantity::LinkBytes).into_iter().zip(bytes)
}

/// The wrapper can ask only about link 0. None of these fields has ever been renumbered.
fn ask(device: &Device, questions: &[Question]) -> Vec<Value> {
    if questions.is_empty() {
        return Vec::new();
    }
    // SAFETY: this is a C struct of numbers, for which zeros are valid.
    let blank: nvmlFieldValue_t = unsafe { std::mem::zeroed() };
    let field = |&(id, link): &Question| nvmlFieldValue_t { fieldId: id, scopeId: link, ..blank };
    let mut fields: Vec<_> = questions.iter().map(field).collect();
    let called = nvml_sym(device.nvml().lib().nvmlDeviceGetFieldValues.as_ref()).and_then(|get| {
        // SAFETY: the handle is that of a live device, and the count is that of `fields`.
        nvml_try(unsafe { get(device.handle(), fields.len() as i32, fields.as_mut_ptr()) })
    });
    let answer = |field: &nvmlFieldValue_t| {
        called.as_ref().map_err(reason)?;
        // SAFETY: every member of the union is a number, and it began as zeros, so a narrower
        // unsigned value reads the same.
        let raw = nvml_try(field.nvmlReturn).map(|()| unsafe { field.value.ullVal } as f64);
        value(raw, 1.0, MAX_COUNT)
    };
    fields.iter().map(answer).collect()
}
