//! Flow steering commands, with the checks of uverbs and of the mlx5 driver.

use rustix::{
    io::Errno,
    thread::{CapabilitySet, capabilities},
};

use super::{
    Call, Kernel,
    objects::{Kind, Object},
};
use crate::{
    Link,
    abi::*,
    card::{
        ethernet::{
            headers::{IPV4, IPV6, TCP, UDP},
            steering::{self, Action, Flow, Pattern, Table},
        },
        qp::{Receives, Transport},
    },
    ids::{FlowTag, Handle, MASK_24},
};

/// `enum ibv_flow_attr_type`.
const NORMAL: u32 = 0;
const ALL_DEFAULT: u32 = 1;
const MULTICAST_DEFAULT: u32 = 2;
const SNIFFER: u32 = 3;

/// `enum ibv_flow_flags`.
const DONT_TRAP: u32 = 1 << 1;
const EGRESS: u32 = 1 << 2;

/// `enum ibv_flow_spec_type`.
const SPEC_ETHERNET: u32 = 0x20;
const SPEC_IPV4: u32 = 0x30;
const SPEC_IPV6: u32 = 0x31;
const SPEC_TCP: u32 = 0x40;
const SPEC_UDP: u32 = 0x41;
const SPEC_TAG: u32 = 0x1000;
const SPEC_DROP: u32 = 0x1001;

const LAST_PRIORITY: u16 = 15;
const MAX_SPECS: u8 = 10;

impl Kernel {
    pub(super) fn check_net_raw(&self) -> Result<(), Errno> {
        let is_capable =
            || capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::NET_RAW));
        (!self.requires_net_raw || is_capable())
            .then_some(())
            .ok_or(Errno::PERM)
    }

    pub(super) fn create_flow(&mut self, call: &Call) -> Result<(), Errno> {
        self.check_net_raw()?;
        let bytes = call.input_bytes(UVERBS_ATTR_CORE_IN)?;
        let request = ib_uverbs_create_flow::from_bytes(&bytes);
        let (attributes, qp_handle) = (&request.flow_attr, Handle(request.qp_handle));
        let qpn = self.objects.qp(call.context, qp_handle)?;
        let qp = self.card.qps.get(&qpn).ok_or(Errno::INVAL)?;
        let port = self.ports().get(attributes.port).ok_or(Errno::INVAL)?;
        if attributes.flags & EGRESS != 0 || qp.transport == Transport::Datagram {
            return Err(Errno::OPNOTSUPP);
        }
        let receives_frames = matches!(
            (qp.transport, &qp.receives),
            (Transport::Raw(_), Receives::Own(_))
        );
        if !receives_frames
            || port.link != Link::Roce
            || attributes.flags & !DONT_TRAP != 0
            || attributes.num_of_specs > MAX_SPECS
        {
            return Err(Errno::INVAL);
        }
        if attributes.priority > LAST_PRIORITY {
            return Err(Errno::NOMEM);
        }

        let (traps, mut rule) = (attributes.flags == 0, Rule::new());
        let table = match attributes.type_ {
            NORMAL => {
                let specs = bytes.get(size_of::<ib_uverbs_create_flow>()..);
                rule.parse(specs.ok_or(Errno::INVAL)?, attributes.num_of_specs)?;
                match rule.is_multicast_only && traps {
                    true => Table::Multicast,
                    false => Table::Priority {
                        level: attributes.priority,
                        traps,
                    },
                }
            }
            // The driver ignores the specifications of all other types.
            ALL_DEFAULT if traps => Table::Leftovers,
            MULTICAST_DEFAULT if traps => {
                rule.pattern.require(steering::MACS, &[1], &[1]);
                Table::Leftovers
            }
            SNIFFER => Table::Sniffer,
            _ => return Err(Errno::INVAL),
        };
        let flow = Flow {
            port: attributes.port,
            table,
            pattern: rule.pattern,
            action: rule.action,
            qp: qpn,
        };
        if self.card.flows.conflicts(&flow) {
            return Err(Errno::EXIST);
        }
        let network = &self.card.shared.network;
        network.want_frames().map_err(|_| Errno::NOMEM)?;
        let handle = (self.objects).insert(call.context, Object::Flow(table), &[qp_handle])?;
        self.card.flows.insert(handle, flow);
        call.respond(&ib_uverbs_create_flow_resp {
            comp_mask: 0,
            flow_handle: handle.0,
        })
    }

    pub(super) fn destroy_flow(&mut self, call: &Call) -> Result<(), Errno> {
        let request: ib_uverbs_destroy_flow = call.request()?;
        self.destroy(call.context, Handle(request.flow_handle), Kind::Flow)
            .map(drop)
    }
}

/// The sum of a flow's specifications.
struct Rule {
    pattern: Pattern,
    action: Action,
    is_multicast_only: bool,
}

impl Rule {
    fn new() -> Self {
        Self {
            pattern: Pattern::ANY,
            action: Action::default(),
            is_multicast_only: false,
        }
    }

    fn parse(&mut self, mut specs: &[u8], count: u8) -> Result<(), Errno> {
        for number in 0..count {
            let header = ib_uverbs_flow_spec_hdr::from_bytes(specs);
            let spec = specs.split_off(..usize::from(header.size));
            let body = spec.and_then(|spec| spec.get(size_of_val(&header)..));
            let is_multicast = self.add(header.type_, body.ok_or(Errno::INVAL)?)?;
            // The driver looks at the first specification alone.
            self.is_multicast_only |= number == 0 && is_multicast;
        }
        let Pattern { value, mask } = &self.pattern;
        let ether_type = match value.get(steering::IP_VERSION) {
            [4] => Some(IPV4),
            [6] => Some(IPV6),
            _ => None,
        };
        let contradicts = ether_type.is_some_and(|implied| {
            let stated = [value, mask].map(|fields| fields.get(steering::ETHER_TYPE));
            stated[1] != [0; 2] && stated != [implied.to_be_bytes(), [0xff; 2]]
        });
        // A value with bits outside its mask does not match itself.
        (self.pattern.matches(value) && !contradicts)
            .then_some(())
            .ok_or(Errno::INVAL)
    }

    /// Returns whether the specification names a multicast destination.
    fn add(&mut self, kind: u32, body: &[u8]) -> Result<bool, Errno> {
        let (value, mask) = body.split_at(body.len() / 2);
        let mut require = |field, part: std::ops::Range<usize>| {
            self.pattern
                .require(field, &value[part.clone()], &mask[part]);
        };
        match (kind, value.len()) {
            (SPEC_ETHERNET, 16) => {
                require(steering::MACS, 0..12);
                require(steering::ETHER_TYPE, 12..14);
                if mask[14..] != [0; 2] {
                    require(steering::TAG, 14..16);
                    self.pattern.require(steering::TAGGED, &[1], &[1]);
                }
                return Ok(value[0] & mask[0] & 1 != 0);
            }
            // The short form has the addresses alone. The card matches neither TTL nor flags.
            (SPEC_IPV4, 8 | 12) if mask.iter().skip(10).all(|&byte| byte == 0) => {
                require(steering::IP_ADDRESSES, 0..8);
                if value.len() == 12 {
                    require(steering::TRAFFIC_CLASS, 9..10);
                    self.require_protocol(value[8], mask[8])?;
                }
                self.pattern.require(steering::IP_VERSION, &[4], &[0xf]);
                return Ok(value[4] >> 4 == 0xe);
            }
            (SPEC_IPV6, 40) if mask[38..] == [0; 2] => {
                require(steering::IP_ADDRESSES, 0..32);
                require(steering::FLOW_LABEL, 32..36);
                require(steering::TRAFFIC_CLASS, 37..38);
                self.require_protocol(value[36], mask[36])?;
                self.pattern.require(steering::IP_VERSION, &[6], &[0xf]);
            }
            (SPEC_TCP | SPEC_UDP, 4) => {
                require(steering::DESTINATION_PORT, 0..2);
                require(steering::SOURCE_PORT, 2..4);
                self.require_protocol(if kind == SPEC_TCP { TCP } else { UDP }, 0xff)?;
            }
            (SPEC_TAG, 4) => match u32::from_bytes(value) {
                tag @ ..=MASK_24 => self.action.tag = FlowTag(tag),
                _ => return Err(Errno::INVAL),
            },
            (SPEC_DROP, 0) => self.action.drops = true,
            _ => return Err(Errno::OPNOTSUPP),
        }
        Ok(false)
    }

    /// The IP and the transport specification may both name the protocol, if they agree.
    fn require_protocol(&mut self, value: u8, mask: u8) -> Result<(), Errno> {
        let before = [&self.pattern.value, &self.pattern.mask];
        match before.map(|fields| fields.get(steering::PROTOCOL)[0]) {
            _ if mask == 0 => {}
            [_, 0] => self.pattern.require(steering::PROTOCOL, &[value], &[mask]),
            before if before == [value, mask] => {}
            _ => return Err(Errno::INVAL),
        }
        Ok(())
    }
}
