//! Flow tables: which queues a frame goes to.

use std::{collections::BTreeMap, ops::Range};

use crate::ids::{FlowTag, Handle, Qpn};

/// The destination, and then the source.
pub const MACS: Range<usize> = 0..12;
pub const TAGGED: Range<usize> = 12..13;
pub const TAG: Range<usize> = 13..15;
/// The one that follows the VLAN tags.
pub const ETHER_TYPE: Range<usize> = 15..17;
pub const IP_VERSION: Range<usize> = 17..18;
pub const PROTOCOL: Range<usize> = 18..19;
pub const TRAFFIC_CLASS: Range<usize> = 19..20;
pub const FLOW_LABEL: Range<usize> = 20..24;
/// The source, and right after it the destination.
pub const IP_ADDRESSES: Range<usize> = 24..56;
pub const SOURCE_PORT: Range<usize> = 56..58;
pub const DESTINATION_PORT: Range<usize> = 58..60;

/// The address of `lo`, which is the interface of every Ethernet port.
const INTERFACE_MAC: [u8; 6] = [0; 6];
const BROADCAST_MAC: [u8; 6] = [0xff; 6];

/// Everything that a rule can match, in network order. What a frame lacks is zero.
#[derive(Clone, Copy, PartialEq)]
pub struct Fields([u8; DESTINATION_PORT.end]);

impl Fields {
    pub const NONE: Self = Self([0; DESTINATION_PORT.end]);

    pub fn get(&self, field: Range<usize>) -> &[u8] {
        &self.0[field]
    }

    pub fn set(&mut self, field: Range<usize>, bytes: &[u8]) {
        self.0[field][..bytes.len()].copy_from_slice(bytes);
    }

    pub fn is_multicast(&self) -> bool {
        self.0[0] & 1 != 0
    }

    pub fn is_for_interface(&self) -> bool {
        self.0.starts_with(&INTERFACE_MAC)
    }

    fn is_for_kernel(&self) -> bool {
        self.is_for_interface() || self.0.starts_with(&BROADCAST_MAC)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Pattern {
    pub value: Fields,
    pub mask: Fields,
}

impl Pattern {
    pub const ANY: Self = Self {
        value: Fields::NONE,
        mask: Fields::NONE,
    };

    pub fn require(&mut self, field: Range<usize>, value: &[u8], mask: &[u8]) {
        self.value.set(field.clone(), value);
        self.mask.set(field, mask);
    }

    pub fn matches(&self, fields: &Fields) -> bool {
        let masked = fields
            .0
            .iter()
            .zip(self.mask.0)
            .map(|(byte, mask)| byte & mask);
        masked.eq(self.value.0)
    }
}

/// In the order in which a frame passes them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Table {
    Sniffer,
    /// A rule that does not trap lets the frame go on to the next table.
    Priority {
        level: u16,
        traps: bool,
    },
    /// Trapping rules for multicast alone, whatever priority they asked for.
    Multicast,
    /// Default rules. The kernel's interface comes before them.
    Leftovers,
}

#[derive(Clone, Copy)]
pub struct Flow {
    pub port: u8,
    pub table: Table,
    pub pattern: Pattern,
    pub action: Action,
    pub qp: Qpn,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Action {
    pub tag: FlowTag,
    pub drops: bool,
}

/// Rules of one table with one pattern share an entry, and each of their queues gets a copy.
#[derive(Default)]
pub struct Flows(BTreeMap<(Table, Handle), Flow>);

impl Flows {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn on(&self, port: u8) -> impl Iterator<Item = &Flow> {
        self.0.values().filter(move |flow| flow.port == port)
    }

    /// Whether `new` would share an entry that does something else.
    pub fn conflicts(&self, new: &Flow) -> bool {
        self.on(new.port).any(|flow| {
            (flow.table, flow.pattern) == (new.table, new.pattern) && flow.action != new.action
        })
    }

    pub fn insert(&mut self, handle: Handle, flow: Flow) {
        self.0.insert((flow.table, handle), flow);
    }

    pub fn remove(&mut self, handle: Handle, table: Table) {
        self.0.remove(&(table, handle));
    }

    pub fn sniffers(&self, port: u8) -> Vec<Flow> {
        let sniffers = self
            .on(port)
            .take_while(|flow| flow.table == Table::Sniffer);
        sniffers.fold(Vec::new(), |mut taken, flow| {
            take_once(&mut taken, flow);
            taken
        })
    }

    /// The rules, sniffers apart, that take a frame. In each table only one entry can.
    pub fn steer(&self, port: u8, fields: &Fields) -> Vec<Flow> {
        let (mut taken, mut hit) = (Vec::new(), None::<&Flow>);
        for flow in self.on(port).filter(|flow| flow.pattern.matches(fields)) {
            let reaches = match (flow.table, hit) {
                (Table::Sniffer, _) => false,
                (Table::Leftovers, _) if fields.is_for_kernel() => false,
                (table, Some(hit)) if table == hit.table => {
                    table == Table::Leftovers || flow.pattern == hit.pattern
                }
                (_, hit) => hit.is_none_or(|hit| {
                    matches!(hit.table, Table::Priority { traps: false, .. }) && !hit.action.drops
                }),
            };
            if reaches {
                hit = Some(flow);
                if !flow.action.drops {
                    take_once(&mut taken, flow);
                }
            }
        }
        taken
    }
}

fn take_once(taken: &mut Vec<Flow>, flow: &Flow) {
    if !taken
        .iter()
        .any(|other| (other.table, other.qp) == (flow.table, flow.qp))
    {
        taken.push(*flow);
    }
}
