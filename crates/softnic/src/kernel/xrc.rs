//! XRC domains and target QPs.

use std::{fs::File, io, os::fd::OwnedFd};

use rustix::{
    fs::{Mode, OFlags, open},
    io::Errno,
};

use super::{Call, Kernel, objects::Object, qp::respond_created};
use crate::{
    abi::*,
    card::{
        qp::{Qp, Transport},
        receive_queue::Domain,
    },
    hooks,
    ids::{Handle, Qpn},
};

pub struct OpenDomain {
    pub domain: Domain,
    /// Keeps the file's inode number from being used again.
    _file: Option<OwnedFd>,
    /// Tells the other processes that the domain exists.
    pub hold: Option<File>,
}

fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::NOMEM)
}

impl Kernel {
    pub(super) fn open_domain(&mut self, call: &Call) -> Result<(), Errno> {
        let request: ib_uverbs_open_xrcd = call.request()?;
        let opened = match request.fd as i32 {
            -1 => {
                self.private_domains += 1;
                OpenDomain {
                    domain: Domain::Private(self.private_domains),
                    _file: None,
                    hold: None,
                }
            }
            descriptor => self.open_file_domain(descriptor, request.oflags as i32)?,
        };
        call.respond(
            &self
                .objects
                .insert(call.context, Object::XrcDomain(opened), &[])?
                .0,
        )
    }

    fn open_file_domain(&self, descriptor: i32, flags: i32) -> Result<OpenDomain, Errno> {
        let status = hooks::status(descriptor).ok_or(Errno::BADF)?;
        let domain = Domain::File {
            device: status.st_dev,
            inode: status.st_ino,
        };
        let registry = self.card.registry_for(domain).map_err(errno)?;
        let is_it =
            |object: &Object| matches!(object, Object::XrcDomain(open) if open.domain == domain);
        let exists = self.objects.all().any(is_it)
            || registry
                .as_ref()
                .is_some_and(|registry| registry.has_domain(domain));
        if !exists && flags & libc::O_CREAT == 0 {
            return Err(Errno::AGAIN);
        }
        if exists && flags & libc::O_EXCL != 0 {
            return Err(Errno::INVAL);
        }
        let path = format!("/proc/self/fd/{descriptor}");
        Ok(OpenDomain {
            domain,
            _file: open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok(),
            hold: registry
                .map(|registry| registry.hold_domain(domain))
                .transpose()
                .map_err(errno)?,
        })
    }

    pub(super) fn create_xrc_target(
        &mut self,
        call: &Call,
        request: &ib_uverbs_ex_create_qp,
    ) -> Result<(), Errno> {
        let domain = self
            .objects
            .domain(call.context, Handle(request.pd_handle))?;
        let (qpn, hold) = match self.card.registry_for(domain).map_err(errno)? {
            Some(registry) => registry
                .create_target(domain)
                .map(|(qpn, hold)| (qpn, Some(hold)))
                .map_err(errno)?,
            None => (self.new_qp_number()?, None),
        };
        self.card
            .qps
            .insert(qpn, Qp::new(qpn, Transport::XrcTarget(domain)));
        self.add_target_handle(call, request, qpn, hold)
    }

    pub(super) fn open_qp(&mut self, call: &Call) -> Result<(), Errno> {
        let ib_uverbs_open_qp {
            user_handle,
            pd_handle,
            qpn,
            qp_type,
            ..
        } = call.request()?;
        let (qpn, request) = (
            Qpn(qpn),
            ib_uverbs_ex_create_qp {
                user_handle,
                pd_handle,
                ..Default::default()
            },
        );
        let target = Transport::XrcTarget(self.objects.domain(call.context, Handle(pd_handle))?);
        let registry = self.card.borrow_target(qpn);
        let found = self
            .card
            .qps
            .get(&qpn)
            .is_some_and(|qp| qp.transport == target);
        let result = if found && u32::from(qp_type) == IB_UVERBS_QPT_XRC_TGT {
            let hold = registry
                .as_ref()
                .map(|registry| registry.hold_target(qpn))
                .transpose();
            hold.map_err(errno)
                .and_then(|hold| self.add_target_handle(call, &request, qpn, hold))
        } else {
            Err(Errno::INVAL)
        };
        self.card.return_target(qpn, registry);
        result
    }

    /// The request's PD handle is that of the domain.
    fn add_target_handle(
        &mut self,
        call: &Call,
        request: &ib_uverbs_ex_create_qp,
        qpn: Qpn,
        hold: Option<File>,
    ) -> Result<(), Errno> {
        let listener = self.listener(call, request.user_handle)?;
        let handle =
            self.objects
                .insert(call.context, Object::Qp(qpn), &[Handle(request.pd_handle)])?;
        let qp = self.card.qps.get_mut(&qpn).ok_or(Errno::INVAL)?;
        qp.listeners.insert(handle, listener);
        qp.hold = hold;
        respond_created(call, request, handle, qpn)
    }

    /// Runs a command on the QP behind `handle`, which other processes may share.
    pub(super) fn with_qp(
        &mut self,
        call: &Call,
        handle: u32,
        command: impl FnOnce(&mut Self, Qpn) -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        let qpn = self.objects.qp(call.context, Handle(handle))?;
        let registry = self.card.borrow_target(qpn);
        let result = command(self, qpn);
        self.card.return_target(qpn, registry);
        result
    }
}
