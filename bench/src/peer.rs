//! The peers that are written in C. `c/peer.h` has their interface.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_void};

use anyhow::{Context, Result};

use crate::{Case, Implementation, Meter, Round};

/// Each holds the path of a shared library: `c/ucx.c`, and the files that call the C API.
const UCX_PEER: &str = "MLX5_DIRECT_UCX_PEER";
const C_API_PEER: &str = "MLX5_DIRECT_C_API_PEER";

type Stage = unsafe extern "C" fn(*mut c_void);

#[repr(C)]
struct Operation {
    name: *const c_char,
    before: Stage,
    measured: Stage,
    after: Stage,
}

#[repr(C)]
struct Peer {
    open: unsafe extern "C" fn(*const c_char, extern "C" fn() -> usize) -> *mut c_void,
    close: Stage,
    operations: *const Operation,
}

unsafe extern "C" {
    static verbs_peer: Peer;
    static verbs_wr_peer: Peer;
    static verbs_frames_peer: Peer;
    static verbs_wr_frames_peer: Peer;
}

extern "C" fn step() -> usize {
    mlx5_softnic::step()
}

struct Rig {
    state: *mut c_void,
    close: Stage,
}

impl Rig {
    fn round(&self, operation: &Operation, meter: &mut Meter) {
        // SAFETY: the stages are of the peer that opened `state`, and run in their order.
        unsafe {
            (operation.before)(self.state);
            meter.measure(|| (operation.measured)(self.state));
            (operation.after)(self.state);
        }
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        // SAFETY: this is the last use of `state`.
        unsafe { (self.close)(self.state) }
    }
}

fn load(variable: &str, name: &str) -> Result<&'static Peer> {
    let path =
        std::env::var_os(variable).with_context(|| format!("scripts/compare builds {name}"))?;
    // SAFETY: the library is built from `c`, where each such name is a `Peer`; it is never unloaded.
    unsafe {
        let library = Box::leak(Box::new(libloading::Library::new(path)?));
        Ok(&**library.get::<*const Peer>(name.as_bytes())?)
    }
}

pub fn cases(implementation: Implementation) -> Result<Vec<Case>> {
    // SAFETY: the C side never writes these.
    let peers: Vec<&'static Peer> = unsafe {
        match implementation {
            Implementation::Ucx => vec![load(UCX_PEER, "ucx_peer")?],
            Implementation::C => vec![
                load(C_API_PEER, "native_peer")?,
                load(C_API_PEER, "native_frames_peer")?,
            ],
            Implementation::CIbv => vec![
                load(C_API_PEER, "lookalike_peer")?,
                load(C_API_PEER, "lookalike_frames_peer")?,
            ],
            Implementation::VerbsWr => vec![&verbs_wr_peer, &verbs_wr_frames_peer],
            _ => vec![&verbs_peer, &verbs_frames_peer],
        }
    };
    let lists: Vec<Vec<Case>> = peers.into_iter().map(cases_of).collect::<Result<_>>()?;
    Ok(lists.into_iter().flatten().collect())
}

fn cases_of(peer: &'static Peer) -> Result<Vec<Case>> {
    let mut cases: Vec<Case> = Vec::new();
    let mut next = peer.operations;
    // SAFETY: the list is static, and whole up to the entry whose name is null.
    unsafe {
        while !(*next).name.is_null() {
            let operation: &'static Operation = &*next;
            let start = move |device: &str| -> Result<Round> {
                let rig = Rig {
                    state: (peer.open)(CString::new(device)?.as_ptr(), step),
                    close: peer.close,
                };
                Ok(Box::new(move |meter| {
                    rig.round(operation, meter);
                    Ok(())
                }))
            };
            cases.push(Case::new(CStr::from_ptr(operation.name).to_str()?, start));
            next = next.add(1);
        }
    }
    Ok(cases)
}
