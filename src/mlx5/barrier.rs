//! Ordering between the CPU and the device.
//!
//! Rust's fences will not do: they emit neither `sfence` nor an outer-shareable barrier.

use std::arch::asm;

#[cfg(not(all(
    target_endian = "little",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("mlx5-direct has the barriers of x86-64 and little-endian aarch64 only");

macro_rules! barrier {
    ($(#[$doc:meta])* $name:ident, x86_64: $x86_64:literal, aarch64: $aarch64:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub fn $name() {
            // SAFETY: a barrier changes no register or memory. Without `nomem`, the compiler moves
            // no access across it, even where the instruction is empty.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!($x86_64, options(nostack, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                asm!($aarch64, options(nostack, preserves_flags));
            }
        }
    };
}

barrier!(
    /// Between writing a WQE or its payload and the doorbell record. The device reads the record
    /// first, then the WQE.
    to_device, x86_64: "", aarch64: "dmb oshst"
);

barrier!(
    /// Between reading a CQE's `op_own` and the rest of it or its payload. The device writes
    /// `op_own` last. x86 does not reorder loads from ordinary memory, so it needs no `lfence`.
    from_device, x86_64: "", aarch64: "dmb oshld"
);

barrier!(
    /// Between reading or rewriting CQEs and the consumer index, on which the device reuses them.
    release_to_device, x86_64: "", aarch64: "dmb osh"
);

barrier!(
    /// On both sides of a write to the doorbell register: before, so that the record is out first;
    /// after, so that the write does not linger in this core's write-combining buffer.
    flush_write_combining, x86_64: "sfence", aarch64: "dsb st"
);
