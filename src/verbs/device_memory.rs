//! Memory on the device.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use super::handle::{Handle, check};
use super::{ProtectionDomain, Registration};
use crate::error::{Error, ErrorKind, Result};
use crate::sys;
use crate::work::{Access, Address};

/// Device memory, registered and mapped.
pub struct DeviceAllocation {
    pub registration: Arc<Registration>,
    words: NonNull<[AtomicU32]>,
}

// SAFETY: the mapping is reached only through atomics, and the registration keeps it alive.
unsafe impl Send for DeviceAllocation {}
// SAFETY: as above.
unsafe impl Sync for DeviceAllocation {}

impl DeviceAllocation {
    /// `len` is a multiple of 4.
    pub fn new(domain: &ProtectionDomain, len: usize, access: Access) -> Result<Self> {
        let (context, info) = (domain.context(), domain.device_info());
        if info.device_memory_bytes == 0 || !info.is_mlx5 {
            let message = format!("{} has no device memory", info.name);
            return Err(Error::unsupported(message));
        }
        let total = info.device_memory_bytes as usize;
        Error::check_range("the size of device memory", len, 1, total)?;
        let mut attributes = sys::ibv_alloc_dm_attr {
            length: len,
            ..Default::default()
        };
        // SAFETY: the handle keeps the context open.
        let memory = unsafe {
            let memory = sys::ibv_alloc_dm(context.as_ptr(), &mut attributes);
            Handle::new(memory, sys::ibv_free_dm, context.clone())
        }
        .map(Arc::new)
        .map_err(|cause| {
            Error::os(format_args!("ibv_alloc_dm of {len} bytes"), cause).explained(
                ErrorKind::Limit,
                format_args!("all processes share the {total} bytes of {}", info.name),
            )
        })?;

        let mut layout = sys::mlx5dv_dm::default();
        let mut objects = sys::mlx5dv_obj::default();
        objects.dm.in_ = memory.as_ptr();
        objects.dm.out = &mut layout;
        // SAFETY: both pointers are valid, and the memory is libmlx5's.
        let code = unsafe { sys::mlx5dv_init_obj(&mut objects, sys::MLX5DV_OBJ_DM.into()) };
        check(code, "mlx5dv_init_obj on device memory")?;
        let first = NonNull::new(layout.buf.cast::<AtomicU32>())
            .ok_or_else(|| Error::unsupported("libmlx5 did not map the device memory"))?;

        let access = access | Access::ZERO_BASED;
        // SAFETY: the registration owns the memory, and so its mapping.
        let registration = unsafe {
            let mr = sys::ibv_reg_dm_mr(domain.as_ptr(), memory.as_ptr(), 0, len, access.bits());
            Registration::wrap(mr, domain, Address::new(0), len, access, Box::new(memory))
        }
        .map_err(|cause| Error::os("ibv_reg_dm_mr", cause))?;
        Ok(Self {
            registration: Arc::new(registration),
            words: NonNull::slice_from_raw_parts(first, len / 4),
        })
    }

    /// The device takes only aligned accesses of at least four bytes.
    #[inline]
    pub fn words(&self) -> &[AtomicU32] {
        // SAFETY: the mapping is aligned, this long, and lives as long as the registration.
        unsafe { self.words.as_ref() }
    }
}
