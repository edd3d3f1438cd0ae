//! Decodes the Ethernet segment of a raw send.

use super::{Checksums, Flaw, Reader, UNIT, be16};

/// What a ConnectX-4 needs, and what this device tells libmlx5.
const MIN_INLINE: usize = 18;
const HEADER_AT: usize = 14;

/// Returns the checksums asked for, and the start of the frame.
pub(super) fn decode<'a>(reader: &mut Reader<'a>) -> Result<(Checksums, &'a [u8]), Flaw> {
    const IP_CHECKSUM: u8 = 1 << 6;
    const TRANSPORT_CHECKSUM: u8 = 1 << 7;

    let unit = Reader(reader.0).take(1)?;
    let (flags, inlined) = (unit[4], usize::from(be16(unit, 12)));
    if unit[..4] != [0; 4]
        || flags & !(IP_CHECKSUM | TRANSPORT_CHECKSUM) != 0
        || unit[5..12] != [0; 7]
    {
        return Err("its Ethernet segment asks for an offload that the device does not have");
    }
    if inlined < MIN_INLINE {
        return Err("its Ethernet segment holds fewer than the 18 bytes that must be inlined");
    }
    let end = HEADER_AT + inlined;
    let checksums = Checksums {
        ip: flags & IP_CHECKSUM != 0,
        transport: flags & TRANSPORT_CHECKSUM != 0,
    };
    Ok((checksums, &reader.take(end.div_ceil(UNIT))?[HEADER_AT..end]))
}
