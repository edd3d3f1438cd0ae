//! XRC domains and target QPs.

use rustix::io::Errno;

use super::{Call, Kernel, objects::Object, qp::respond_created};
use crate::{
    abi::*,
    card::{
        qp::{Qp, Transport},
        receive::Domain,
    },
    hooks,
    ids::{Handle, Qpn},
};

impl Kernel {
    pub(super) fn open_domain(&mut self, call: &Call) -> Result<(), Errno> {
        let request: ib_uverbs_open_xrcd = call.request()?;
        let has = |flag: i32| request.oflags as i32 & flag != 0;
        let domain = match request.fd as i32 {
            -1 => {
                self.private_domains += 1;
                Domain::Private(self.private_domains)
            }
            descriptor => {
                let status = hooks::status(descriptor).ok_or(Errno::BADF)?;
                let domain = Domain::File {
                    device: status.st_dev,
                    inode: status.st_ino,
                };
                let exists = self
                    .objects
                    .all()
                    .any(|o| matches!(o, &Object::XrcDomain(d) if d == domain));
                match (exists, has(libc::O_CREAT), has(libc::O_EXCL)) {
                    (false, false, _) => return Err(Errno::AGAIN),
                    (true, _, true) => return Err(Errno::INVAL),
                    _ => domain,
                }
            }
        };
        call.respond(
            &self
                .objects
                .insert(call.context, Object::XrcDomain(domain), &[])?
                .0,
        )
    }

    pub(super) fn create_xrc_target(
        &mut self,
        call: &Call,
        request: &ib_uverbs_ex_create_qp,
    ) -> Result<(), Errno> {
        let domain = self
            .objects
            .domain(call.context, Handle(request.pd_handle))?;
        let qpn = self.new_qp_number()?;
        self.card
            .qps
            .insert(qpn, Qp::new(qpn, Transport::XrcTarget(domain)));
        self.add_target_handle(call, request, qpn)
    }

    pub(super) fn open_qp(&mut self, call: &Call) -> Result<(), Errno> {
        let ib_uverbs_open_qp {
            user_handle,
            pd_handle,
            qpn,
            qp_type,
            ..
        } = call.request()?;
        let domain = self.objects.domain(call.context, Handle(pd_handle))?;
        let in_domain = self
            .card
            .qps
            .get(&Qpn(qpn))
            .is_some_and(|qp| qp.transport == Transport::XrcTarget(domain));
        if u32::from(qp_type) != IB_UVERBS_QPT_XRC_TGT || !in_domain {
            return Err(Errno::INVAL);
        }
        let request = ib_uverbs_ex_create_qp {
            user_handle,
            pd_handle,
            ..Default::default()
        };
        self.add_target_handle(call, &request, Qpn(qpn))
    }

    /// The request's PD handle is that of the domain.
    fn add_target_handle(
        &mut self,
        call: &Call,
        request: &ib_uverbs_ex_create_qp,
        qpn: Qpn,
    ) -> Result<(), Errno> {
        let listener = self.listener(call, request.user_handle)?;
        let handle =
            self.objects
                .insert(call.context, Object::Qp(qpn), &[Handle(request.pd_handle)])?;
        self.card
            .qps
            .get_mut(&qpn)
            .ok_or(Errno::INVAL)?
            .listeners
            .insert(handle, listener);
        respond_created(call, request, handle, qpn)
    }
}
