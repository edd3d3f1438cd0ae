//! Reports of what a card would punish silently, or only sometimes.

use std::fmt;

use crate::ids::Qpn;

/// Later reports are most likely consequences of these.
const MAX_KEPT: usize = 1024;

/// The rule that a [`Violation`] breaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rule {
    /// A doorbell record was advanced, and the UAR never written.
    MissingDoorbell,
    /// A send WQE has a wrong index, size, QP number, opcode or segment.
    MalformedWqe,
    /// A BlueFlame copy says something else than the WQE in the ring.
    BlueFlameDiffers,
    /// A BlueFlame copy went to the half of the register that the last doorbell used, and that
    /// was a copy too, or the same QP's.
    BlueFlameHalf,
    /// A send WQE changed between its fetch and its completion.
    SlotRewritten,
    /// A send was posted before the QP was ready to send.
    PostedTooEarly,
    /// A doorbell record counts more receives than the ring holds.
    ReceiveOverflow,
    /// A completion found no room, by the CQ's consumer index.
    CqOverrun,
    /// Another device on the fabric sent something unreadable, and was disconnected.
    GarbledPeer,
}

/// One broken rule. Its `Display` names the QP and shows the WQE, decoded and in hexadecimal.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// Which rule.
    pub rule: Rule,
    /// The QP at fault, unless the rule is about something else.
    pub qpn: Option<u32>,
    detail: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(qpn) = self.qpn {
            write!(f, "QP {qpn:#x}: ")?;
        }
        f.write_str(&self.detail)
    }
}

pub(crate) struct Reports {
    pub kept: Vec<Violation>,
    /// Nobody can ask the default device for its reports, so it prints them.
    pub prints: bool,
}

impl Reports {
    pub fn add(&mut self, rule: Rule, qpn: Option<Qpn>, detail: String) {
        if self.kept.len() < MAX_KEPT {
            let violation = Violation {
                rule,
                qpn: qpn.map(|qpn| qpn.0),
                detail,
            };
            if self.prints {
                crate::error::print(&violation);
            }
            self.kept.push(violation);
        }
    }
}
