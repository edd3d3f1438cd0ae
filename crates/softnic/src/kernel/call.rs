//! The arguments of one `RDMA_VERBS_IOCTL`, which lie in the caller's memory.
#![allow(unsafe_code)]

use std::mem::offset_of;

use rustix::io::Errno;

use crate::{
    abi::{self, Plain, ib_uverbs_attr, ib_uverbs_ioctl_hdr},
    ids::{Handle, Inode},
    memory::Memory,
};

const HEADER: usize = size_of::<ib_uverbs_ioctl_hdr>();
const ATTRIBUTE: usize = size_of::<ib_uverbs_attr>();
const FLAGS: usize = offset_of!(ib_uverbs_attr, flags);
/// An attribute's last eight bytes: a short input, a handle, or the address of anything else.
const DATA: usize = ATTRIBUTE - 8;

pub struct Call {
    pub context: Inode,
    pub object: u32,
    pub method: u32,
    attributes: Vec<(ib_uverbs_attr, Memory)>,
}

impl Call {
    /// # Safety
    ///
    /// `address` is null or that of a command, whose pointers stay valid while the result lives.
    pub unsafe fn new(context: Inode, address: u64) -> Result<Self, Errno> {
        // SAFETY: the caller's promise. A command starts with its header.
        let header = unsafe { Memory::argument(address, HEADER) }?;
        let header = ib_uverbs_ioctl_hdr::from_bytes(&header.to_vec());
        let count = usize::from(header.num_attrs);
        if usize::from(header.length) != HEADER + count * ATTRIBUTE {
            return Err(Errno::INVAL);
        }
        // SAFETY: the caller's promise. The header gives the command's length.
        let whole = unsafe { Memory::argument(address, header.length.into()) }?;
        let places =
            (0..count).filter_map(|index| whole.part(HEADER + index * ATTRIBUTE, ATTRIBUTE));
        Ok(Self {
            context,
            object: header.object_id.into(),
            method: header.method_id.into(),
            attributes: places
                .map(|place| (Plain::from_bytes(&place.to_vec()), place))
                .collect(),
        })
    }

    pub fn has(&self, id: u32) -> bool {
        self.find(id).is_ok()
    }

    pub fn input_bytes(&self, id: u32) -> Result<Vec<u8>, Errno> {
        match self.find(id)? {
            (attribute, place) if attribute.len <= 8 => {
                Ok(place.to_vec()[DATA..][..attribute.len.into()].to_vec())
            }
            _ => Ok(self.buffer(id)?.to_vec()),
        }
    }

    pub fn input<T: Plain>(&self, id: u32) -> Result<T, Errno> {
        Ok(T::from_bytes(&self.input_bytes(id)?))
    }

    /// Fills an output buffer, cutting `bytes` short or padding them with zeros.
    pub fn output_bytes(&self, id: u32, bytes: &[u8]) -> Result<(), Errno> {
        let (buffer, (attribute, place)) = (self.buffer(id)?, self.find(id)?);
        let mut padded = bytes.to_vec();
        padded.resize(buffer.len(), 0);
        buffer.write(0, &padded);
        let flags = attribute.flags | abi::UVERBS_ATTR_F_VALID_OUTPUT as u16;
        place.write(FLAGS, flags.as_bytes());
        Ok(())
    }

    pub fn output<T: Plain>(&self, id: u32, value: &T) -> Result<(), Errno> {
        self.output_bytes(id, value.as_bytes())
    }

    pub fn output_room(&self, id: u32) -> usize {
        self.find(id)
            .map_or(0, |(attribute, _)| attribute.len.into())
    }

    pub fn handle(&self, id: u32) -> Result<Handle, Errno> {
        Ok(Handle(self.data(id)? as u32))
    }

    /// Returns a new handle or descriptor.
    pub fn give(&self, id: u32, number: u32) -> Result<(), Errno> {
        self.find(id)?.1.write(DATA, u64::from(number).as_bytes());
        Ok(())
    }

    /// The part of a `write` command that all drivers share.
    pub fn request<T: Plain>(&self) -> Result<T, Errno> {
        self.input(abi::UVERBS_ATTR_CORE_IN)
    }

    pub fn driver_request<T: Plain>(&self) -> Result<T, Errno> {
        self.input(abi::UVERBS_ATTR_UHW_IN)
    }

    pub fn respond<T: Plain>(&self, response: &T) -> Result<(), Errno> {
        self.output(abi::UVERBS_ATTR_CORE_OUT, response)
    }

    /// Does nothing for a caller that left no room for mlx5's part of the response.
    pub fn driver_respond<T: Plain>(&self, response: &T) -> Result<(), Errno> {
        if self.has(abi::UVERBS_ATTR_UHW_OUT) {
            self.output(abi::UVERBS_ATTR_UHW_OUT, response)?;
        }
        Ok(())
    }

    fn find(&self, id: u32) -> Result<&(ib_uverbs_attr, Memory), Errno> {
        let found = self
            .attributes
            .iter()
            .find(|(attribute, _)| u32::from(attribute.attr_id) == id);
        found.ok_or(Errno::INVAL)
    }

    fn data(&self, id: u32) -> Result<u64, Errno> {
        Ok(u64::from_bytes(&self.find(id)?.1.to_vec()[DATA..]))
    }

    fn buffer(&self, id: u32) -> Result<Memory, Errno> {
        // SAFETY: `new` was promised that the command's pointers are valid.
        unsafe { Memory::argument(self.data(id)?, self.find(id)?.0.len.into()) }
    }
}
