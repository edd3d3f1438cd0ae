//! Finds the attribute whose value does not fit its port, after the kernel has refused a change.

use super::context::Context;
use super::{PortInfo, QpAttributes, Route};
use crate::sys;
use crate::work::PortNumber;

/// Looks only at the attributes in `mask`. `current` is the queue pair's port before the change.
pub fn explain(
    context: &Context,
    change: &QpAttributes,
    mask: u32,
    current: Option<PortNumber>,
) -> Option<String> {
    let has = |bit: u32| mask & bit != 0;
    let new_port = change.port.filter(|_| has(sys::IBV_QP_PORT));
    let port = match context.port(new_port.or(current)?) {
        Ok(port) => port,
        Err(error) => return new_port.map(|_| format!("`port` is wrong: {error}")),
    };
    let pkey_index = change.pkey_index.filter(|_| has(sys::IBV_QP_PKEY_INDEX));
    let mtu = change.mtu.filter(|_| has(sys::IBV_QP_PATH_MTU));
    let route = change.route.filter(|_| has(sys::IBV_QP_AV));
    let alternate = change.alternate_path.filter(|_| has(sys::IBV_QP_ALT_PATH));
    let faults = [
        (
            "pkey_index",
            pkey_index.and_then(|index| pkey_fault(&port, index)),
        ),
        (
            "route",
            route.and_then(|route| route_fault(context, &route)),
        ),
        (
            "alternate_path",
            alternate.and_then(|path| route_fault(context, &path.route)),
        ),
        (
            "mtu",
            mtu.filter(|&mtu| mtu > port.max_mtu)
                .map(|_| format!("the port takes at most {} bytes", port.max_mtu.bytes())),
        ),
    ];
    faults
        .into_iter()
        .find_map(|(name, fault)| Some(format!("`{name}` is wrong: {}", fault?)))
}

fn pkey_fault(port: &PortInfo, index: u16) -> Option<String> {
    let len = port.pkey_table_len;
    (index >= len).then(|| format!("it is {index}, and the port's table has {len} entries"))
}

fn route_fault(context: &Context, route: &Route) -> Option<String> {
    let port = match context.port(route.port) {
        Ok(port) => port,
        Err(error) => return Some(error.to_string()),
    };
    match route.global {
        Some(global) => {
            let source = context.choose_gid(&port, Some(global.source_index));
            source.err().map(|error| error.to_string())
        }
        None => port
            .needs_global_route
            .then(|| "this port needs its `global` part".to_owned()),
    }
}
