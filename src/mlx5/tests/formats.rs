//! The hand-written constants and segments against `mlx5dv.h`.

use std::mem::offset_of;

use zerocopy::{FromBytes, IntoBytes};

use super::{data_segment, laid_out};
use crate::mlx5::wqe::{self, Credential};
use crate::mlx5::{Cqe, ethernet};
use crate::sys::*;
use crate::work::{
    Access, Address, Arrival, DcKey, FRAME_LEAD, Flags, LocalKey, Opcode, QKey, QpNumber,
    RemoteKey, Sge, SrqNumber, Status, WindowChange, WindowKind,
};

#[test]
fn wqe_constants() {
    assert_eq!(size_of::<wqe::Segment>(), C_CONTROL_SIZE);
    assert_eq!(wqe::BLOCK_BYTES, C_SEND_WQE_BB);
    assert_eq!(usize::from(wqe::UMR_OPCODE), C_OPCODE_UMR);
    for (opcode, expected) in [
        (Opcode::Nop, C_OPCODE_NOP),
        (Opcode::Send, C_OPCODE_SEND),
        (Opcode::SendImmediate, C_OPCODE_SEND_IMM),
        (Opcode::SendInvalidate, C_OPCODE_SEND_INVAL),
        (Opcode::Write, C_OPCODE_RDMA_WRITE),
        (Opcode::WriteImmediate, C_OPCODE_RDMA_WRITE_IMM),
        (Opcode::Read, C_OPCODE_RDMA_READ),
        (Opcode::FetchAdd, C_OPCODE_ATOMIC_FA),
        (Opcode::CompareSwap, C_OPCODE_ATOMIC_CS),
    ] {
        assert_eq!(usize::from(wqe::opcode(opcode)), expected, "{opcode:?}");
    }
    for (flag, expected) in [
        (Flags::SIGNALED, C_WQE_CTRL_CQ_UPDATE),
        (Flags::SOLICITED, C_WQE_CTRL_SOLICITED),
        (Flags::FENCE, C_WQE_CTRL_FENCE),
        (Flags::SMALL_FENCE, C_WQE_CTRL_INITIATOR_SMALL_FENCE),
    ] {
        assert_eq!(usize::from(flag.bits()), expected, "{flag:?}");
    }
}

#[test]
fn segments_that_say_where_a_request_goes() {
    let queue = wqe::xrc(SrqNumber::new(0x12_3456));
    assert_eq!(queue.as_bytes(), laid_out(16, &[(0, 4, 0x12_3456)]));

    let handle: [u8; C_VECTOR_SIZE] = std::array::from_fn(|index| index as u8);
    let (qkey, dc_key) = (0x8182_8384, 0x9192_9394_9596_9798);
    for (credential, key) in [
        (
            Credential::Datagram(QKey::new(qkey)),
            &qkey.to_be_bytes()[..],
        ),
        (Credential::Dc(DcKey::new(dc_key)), &dc_key.to_be_bytes()),
    ] {
        let mut expected = handle;
        expected[C_VECTOR_KEY..][..key.len()].copy_from_slice(key);
        let qp = 0xab_cdef | C_EXTENDED_UD_AV as u32;
        expected[C_VECTOR_QPN..][..4].copy_from_slice(&qp.to_be_bytes());
        let vector = wqe::address_vector(&handle, QpNumber::new(0xab_cdef), credential);
        assert_eq!(vector.as_bytes(), expected);
    }
}

#[test]
fn the_ethernet_segment() {
    assert_eq!(FRAME_LEAD, C_ETHERNET_FRAME);
    for (checksums, flags) in [(false, 0), (true, C_ETH_WQE_L3_CSUM | C_ETH_WQE_L4_CSUM)] {
        let fields = [
            (C_ETHERNET_CHECKSUMS, 1, flags as u64),
            (C_ETHERNET_INLINED, 2, 0x0312),
        ];
        let lead = ethernet::lead(0x0312, checksums);
        assert_eq!(lead.to_le_bytes()[..], laid_out(16, &fields));
    }
}

#[test]
fn every_check_byte_of_a_frame() {
    const BOTH: usize = C_CQE_L3_OK | C_CQE_L4_OK;
    for checks in 0..=u8::MAX {
        let details = cqe(&[(C_CQE_CHECKS, 1, checks.into())]).details(true);
        assert_eq!(
            details.checksums_valid != 0,
            usize::from(checks) & BOTH == BOTH
        );
    }
}

#[test]
fn changes_to_a_window() {
    const ALWAYS: usize = C_WQE_UMR_CTRL_MKEY_MASK_FREE | C_WQE_UMR_CTRL_MKEY_MASK_MKEY;
    const WHEN_BINDING: usize = C_WQE_UMR_CTRL_MKEY_MASK_LEN
        | C_WQE_UMR_CTRL_MKEY_MASK_START_ADDR
        | C_WQE_UMR_CTRL_MKEY_MASK_ACCESS_LOCAL_WRITE
        | C_WQE_UMR_CTRL_MKEY_MASK_ACCESS_REMOTE_READ
        | C_WQE_UMR_CTRL_MKEY_MASK_ACCESS_REMOTE_WRITE
        | C_WQE_UMR_CTRL_MKEY_MASK_ACCESS_ATOMIC;
    const PER_QP: usize = C_WQE_UMR_CTRL_MKEY_MASK_QPN;
    const INLINE: usize = C_WQE_UMR_CTRL_FLAG_INLINE | C_WQE_UMR_CTRL_FLAG_TRNSLATION_OFFSET;
    use WindowKind::{Type1, Type2};

    let (start, region_key) = (Address::new(0x0102_0304_0506_0708), LocalKey::new(0x1122));
    let changes = [
        (Type1, 1 << 31, 0, WHEN_BINDING, 0xffff_ff78),
        (Type1, 0, 0, 0, 0xffff_ff78),
        (
            Type2,
            0x1234,
            C_WQE_UMR_CTRL_FLAG_CHECK_FREE,
            WHEN_BINDING | PER_QP,
            0xabcd_ef78,
        ),
        (Type2, 0, C_WQE_UMR_CTRL_FLAG_CHECK_QPN, PER_QP, 0xffff_ff00),
    ];
    let rights = [
        (
            Access::REMOTE_READ,
            C_WQE_MKEY_CONTEXT_ACCESS_FLAGS_REMOTE_READ,
        ),
        (
            Access::REMOTE_WRITE,
            C_WQE_MKEY_CONTEXT_ACCESS_FLAGS_REMOTE_WRITE,
        ),
        (
            Access::REMOTE_ATOMIC,
            C_WQE_MKEY_CONTEXT_ACCESS_FLAGS_ATOMIC,
        ),
    ];
    for (kind, len, check, mask, owner) in changes {
        for (access, right) in rights {
            let control = [
                (C_UMR_FLAGS, 1, (INLINE | check) as u64),
                (C_UMR_LIST_SIZE, 2, if len == 0 { 0 } else { 4 }),
                (C_UMR_MASK, 8, (ALWAYS | mask) as u64),
            ];
            let mut expected = laid_out(C_UMR_SIZE, &control);
            let mut context = vec![(C_KEY_OWNER, 4, owner)];
            let mut list = Vec::new();
            if len == 0 {
                context.push((C_KEY_FREE, 1, C_WQE_MKEY_CONTEXT_FREE as u64));
            } else {
                context.push((C_KEY_ACCESS, 1, right as u64));
                context.extend([(C_KEY_START, 8, start.get()), (C_KEY_LENGTH, 8, len.into())]);
                list = data_segment(Sge::new(start, len, region_key));
                list.resize(64, 0);
            }
            expected.extend([laid_out(C_KEY_SIZE, &context), list].concat());

            let change = WindowChange {
                kind,
                current_key: RemoteKey::new(0x3456_7777),
                new_key: RemoteKey::new(0x3456_7778),
                region_key,
                start,
                len,
                access,
            };
            let body = wqe::window(&change, QpNumber::new(0xab_cdef));
            let body = &body[..wqe::window_segments(&change) - 1];
            assert_eq!(body.as_bytes(), expected, "{change:?}");
        }
    }
}

#[test]
fn cqe_fields() {
    assert_eq!(size_of::<Cqe>(), C_CQE_SIZE);
    assert_eq!(offset_of!(Cqe, source_lid), C_CQE_LID);
    assert_eq!(offset_of!(Cqe, source), C_CQE_SOURCE);
    assert_eq!(offset_of!(Cqe, immediate), C_CQE_IMMEDIATE);
    assert_eq!(offset_of!(Cqe, byte_count), C_CQE_BYTE_COUNT);
    assert_eq!(offset_of!(Cqe, path), C_CQE_PATH);
    assert_eq!(offset_of!(Cqe, timestamp), C_CQE_TIMESTAMP);
    assert_eq!(offset_of!(Cqe, qp), C_CQE_QPN);
    assert_eq!(offset_of!(Cqe, counter), C_CQE_COUNTER);
    assert_eq!(offset_of!(Cqe, op_own), C_CQE_OP_OWN);
}

fn cqe(fields: &[(usize, usize, u64)]) -> Cqe {
    Cqe::read_from_bytes(&laid_out(C_CQE_SIZE, fields)).unwrap()
}

#[test]
fn every_last_byte_of_a_cqe() {
    for op_own in 0..=u8::MAX {
        let cqe = cqe(&[(C_CQE_OP_OWN, 1, op_own.into())]);
        let (opcode, format) = (usize::from(op_own >> 4), op_own & 0x0c);
        let expected = match opcode {
            C_CQE_REQ => Some((false, Arrival::NONE, false)),
            C_CQE_RESP_WR_IMM => Some((true, Arrival::WRITE_IMMEDIATE, false)),
            C_CQE_RESP_SEND => Some((true, Arrival::SEND, false)),
            C_CQE_RESP_SEND_IMM => Some((true, Arrival::SEND_IMMEDIATE, false)),
            C_CQE_RESP_SEND_INV => Some((true, Arrival::SEND_INVALIDATE, false)),
            C_CQE_REQ_ERR => Some((false, Arrival::NONE, true)),
            C_CQE_RESP_ERR => Some((true, Arrival::NONE, true)),
            _ => None,
        };
        let notice = cqe.notice();
        let found = notice.map(|it| (it.is_receive, it.details.arrival, it.fault.is_some()));
        assert_eq!(found, expected, "{op_own:#x}");
        assert_eq!(cqe.mark().is_some(), opcode == C_CQE_INVALID);
        assert_eq!(cqe.is_plain_send(), opcode == C_CQE_REQ && format == 0);
        let payload_at = match (expected, usize::from(format)) {
            (Some((_, _, false)), C_INLINE_SCATTER_32) => Some(0),
            (Some((_, _, false)), C_INLINE_SCATTER_64) => Some(C_CQE_SIZE),
            _ => None,
        };
        assert_eq!(cqe.scattered().map(|(before, _)| before), payload_at);
        let plain = [C_CQE_RESP_WR_IMM, C_CQE_RESP_SEND, C_CQE_RESP_SEND_IMM];
        assert_eq!(
            !cqe.is_plain_send() && cqe.is_plain_receive(),
            plain.contains(&opcode) && format == 0
        );
    }
}

#[test]
fn every_syndrome() {
    for syndrome in 0..=u8::MAX {
        let expected = match usize::from(syndrome) {
            C_CQE_SYNDROME_LOCAL_LENGTH_ERR => Status::LocalLength,
            C_CQE_SYNDROME_LOCAL_QP_OP_ERR => Status::LocalOperation,
            C_CQE_SYNDROME_LOCAL_PROT_ERR => Status::LocalProtection,
            C_CQE_SYNDROME_WR_FLUSH_ERR => Status::Flushed,
            C_CQE_SYNDROME_MW_BIND_ERR => Status::WindowBind,
            C_CQE_SYNDROME_BAD_RESP_ERR => Status::BadResponse,
            C_CQE_SYNDROME_LOCAL_ACCESS_ERR => Status::LocalAccess,
            C_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR => Status::RemoteInvalidRequest,
            C_CQE_SYNDROME_REMOTE_ACCESS_ERR => Status::RemoteAccess,
            C_CQE_SYNDROME_REMOTE_OP_ERR => Status::RemoteOperation,
            C_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR => Status::RetriesExceeded,
            C_CQE_SYNDROME_RNR_RETRY_EXC_ERR => Status::ReceiverNotReady,
            C_CQE_SYNDROME_REMOTE_ABORTED_ERR => Status::RemoteAborted,
            _ => Status::Unknown(syndrome),
        };
        for opcode in [C_CQE_REQ_ERR, C_CQE_RESP_ERR] {
            for vendor in [0x32, C_CQE_VENDOR_SYNDROME_ODP_PFAULT] {
                let cqe = cqe(&[
                    (C_CQE_OP_OWN, 1, (opcode as u64) << 4),
                    (C_CQE_SYNDROME, 1, syndrome.into()),
                    (C_CQE_VENDOR_SYNDROME, 1, vendor as u64),
                ]);
                let fault = cqe.notice().unwrap().fault.unwrap();
                assert_eq!((fault.status, fault.vendor_code), (expected, vendor as u32));
                let page_fault = (
                    C_CQE_RESP_ERR,
                    Status::RemoteAborted,
                    C_CQE_VENDOR_SYNDROME_ODP_PFAULT,
                );
                assert_eq!(
                    cqe.is_page_fault(),
                    (opcode, expected, vendor) == page_fault
                );
            }
        }
    }
}
