//! Decodes the UMRs that bind and invalidate memory windows.

use super::{Control, Flaw, Reader, Segment, UNIT, be16, be32, be64};
use crate::{
    card::keys::Access,
    ids::{Address, Key, MASK_24, Qpn},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bind {
    pub target: Segment,
    pub start: Address,
    pub access: Access,
}

/// A UMR that binds or frees a window.
#[derive(Clone, Debug, PartialEq)]
pub struct WindowUpdate {
    pub key: Key,
    pub variant: u8,
    pub qp: Option<Qpn>,
    pub check_free: bool,
    pub check_qp: bool,
    pub bind: Option<Bind>,
}

pub(super) fn decode(control: &Control, reader: &mut Reader<'_>) -> Result<WindowUpdate, Flaw> {
    const FLAG_INLINE: u8 = 1 << 7;
    const FLAG_CHECK_FREE: u8 = 1 << 5;
    const FLAG_CHECK_QPN: u8 = 1 << 3;
    const SETS_KEY_AND_FREE: u64 = 1 << 13 | 1 << 29;
    const SETS_QPN: u64 = 1 << 14;
    const SETS_RANGE_AND_ACCESS: u64 = 1 | 1 << 6 | 0xf << 18;
    const CONTEXT_FREE: u8 = 1 << 6;

    let (header, context) = (reader.take(3)?, reader.take(4)?);
    let (flags, list_units, mask) = (header[0], be16(header, 4), be64(header, 8));
    let frees = context[0] & CONTEXT_FREE != 0;
    let expected = SETS_KEY_AND_FREE | if frees { 0 } else { SETS_RANGE_AND_ACCESS };
    if flags & FLAG_INLINE == 0 || mask & !SETS_QPN != expected {
        return Err("it is a UMR that neither binds nor invalidates a window");
    }
    if list_units != if frees { 0 } else { 4 } || reader.0.len() != usize::from(list_units) * UNIT {
        return Err("its UMR translation list has the wrong size");
    }
    let bind = if frees {
        None
    } else {
        let length = u32::try_from(be64(context, 24)).ok();
        let target = length.and_then(|length| Segment::decode(reader.0).part(0, length));
        let rights = [
            (4, Access::REMOTE_READ),
            (5, Access::REMOTE_WRITE),
            (6, Access::REMOTE_ATOMIC),
        ];
        let granted = rights
            .into_iter()
            .filter(|(bit, _)| context[2] >> bit & 1 != 0);
        Some(Bind {
            target: target.ok_or("its window is longer than its translation entry")?,
            start: Address(be64(context, 16)),
            access: granted.map(|(_, right)| right).collect(),
        })
    };
    let qpn = be32(context, 4) >> 8;
    Ok(WindowUpdate {
        key: Key(u32::from_be_bytes(control.immediate)),
        variant: context[7],
        qp: (mask & SETS_QPN != 0 && qpn != MASK_24).then_some(Qpn(qpn)),
        check_free: flags & FLAG_CHECK_FREE != 0,
        check_qp: flags & FLAG_CHECK_QPN != 0,
        bind,
    })
}
