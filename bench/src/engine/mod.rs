//! The engine's cases, through its public API.

#![allow(unsafe_code)]

mod datagram;
mod fan_in;
mod frames;
mod link;
mod message;
mod prepared;
mod site;
mod tier;

use anyhow::Result;
use mlx5_direct::Path;

use crate::{Case, Implementation, Meter, ROUND, Round};
use datagram::Datagrams;
use fan_in::FanIn;
use frames::Feed;
use link::Link;
use message::Channel;
use prepared::Desk;
use site::Site;
use tier::{Raw, Safe, Tier};

/// Requests to a doorbell or a poll in the `x32` cases.
const BATCH: usize = 32;

/// The case that makes a rig on `path` with `open`, and gives it to `round` again and again.
fn case<R: 'static>(
    op: impl Into<String>,
    path: Path,
    open: impl Fn(Site) -> Result<R> + 'static,
    round: fn(&mut R, &mut Meter) -> Result<()>,
) -> Case {
    Case::new(op, move |device: &str| -> Result<Round> {
        let mut rig = open(Site::open(device, path)?)?;
        Ok(Box::new(move |meter| round(&mut rig, meter)))
    })
}

fn cases_of<T: Tier>(path: Path) -> Vec<Case> {
    let link = |op: &str, round| case(op, path, Link::<T>::open, round);
    let shared = |op: &str, round| case(op, path, Link::<T>::open_shared, round);
    let fan_in = |op: &str, qps, round| case(op, path, move |at| FanIn::<T>::open(at, qps), round);
    let mut cases = vec![
        link("write_inline", Link::write_inline::<8, 1>),
        link("send_sge", Link::send::<1>),
        link("write_inline_x32", Link::write_inline::<8, BATCH>),
        link("send_sge_x32", Link::send::<BATCH>),
        link("recv_x32", Link::receive),
        link("poll_empty", Link::poll_empty),
        link("poll_x32", Link::poll_sends),
        link("poll_recv_x32", Link::poll_receives),
        link("poll_and_repost", Link::repost),
        link("poll_1_in_8", Link::poll_selective),
        link("write_slice", Link::write_slice::<8>),
        shared("srq_recv_x32", Link::receive),
        case("ud_send_sge", path, Datagrams::<T>::open, Datagrams::send),
        case(
            "prepared_fire",
            path,
            |site| Desk::open(site, ROUND),
            Desk::fire_triggers,
        ),
        case(
            "prepared_post",
            path,
            |site| Desk::open(site, 1),
            Desk::fire_in_turn,
        ),
        case("frame_recv_x32", path, Feed::<T>::open, Feed::receive),
        case("frame_send", path, Feed::<T>::open, Feed::send_inline),
        case(
            "frame_send_sge",
            path,
            Feed::<T>::open,
            Feed::send_registered,
        ),
        case("frame_to_answer", path, Feed::<T>::open, Feed::answer),
    ];
    if path == Path::Direct {
        cases.extend([
            fan_in("poll_10_qps", 10, FanIn::poll_sends),
            fan_in("poll_10k_qps", 10_000, FanIn::poll_sends),
            fan_in("poll_srq_10_qps", 10, FanIn::poll_receives),
            fan_in("poll_srq_10k_qps", 10_000, FanIn::poll_receives),
        ]);
    }
    cases
}

pub fn cases(implementation: Implementation) -> Vec<Case> {
    let (mut cases, path) = match implementation {
        Implementation::Safe => (cases_of::<Safe>(Path::Direct), Path::Direct),
        Implementation::Fallback => (cases_of::<Raw>(Path::Verbs), Path::Verbs),
        // Messages have no `unsafe` tier.
        _ => return cases_of::<Raw>(Path::Direct),
    };
    cases.extend([
        case("message_send", path, Channel::open, Channel::send),
        case("message_recv", path, Channel::open, Channel::receive),
    ]);
    cases
}

/// Inline writes by payload size and sends by batch size, on the direct path's `unsafe` tier.
pub fn sweeps() -> Vec<Case> {
    let link = |op: String, round| case(op, Path::Direct, Link::<Raw>::open_wide, round);
    macro_rules! by_size {
        ($($size:literal),*) => {[$(
            link(format!("array_bytes/{}", $size), Link::write_inline::<$size, 1>),
            link(format!("slice_bytes/{}", $size), Link::write_slice::<$size>),
        )*]};
    }
    macro_rules! by_batch {
        ($($batch:literal),*) => {[$(link(format!("batch/{}", $batch), Link::send::<$batch>),)*]};
    }
    let sizes = by_size!(8, 28, 64, 128, 220).into_iter();
    sizes.chain(by_batch!(2, 4, 8, 16, 64, 256)).collect()
}
