//! Copies of the WQEs consumed and the frames sent, for tests.

use std::collections::BTreeMap;

use crate::ids::Qpn;

#[derive(Default)]
pub struct Recorder {
    pub on: bool,
    pub sends: BTreeMap<Qpn, Vec<Vec<u8>>>,
    pub receives: BTreeMap<Qpn, Vec<Vec<u8>>>,
    pub frames: Vec<Vec<u8>>,
}

impl Recorder {
    pub fn frame(&mut self, frame: &[u8]) {
        if self.on {
            self.frames.push(frame.into());
        }
    }

    pub fn send(&mut self, qpn: Qpn, wqe: &[u8]) {
        if self.on {
            self.sends.entry(qpn).or_default().push(wqe.into());
        }
    }

    pub fn receive(&mut self, qpn: Qpn, wqe: &[u8]) {
        if self.on {
            self.receives.entry(qpn).or_default().push(wqe.into());
        }
    }
}
