//! A segment in a vector register.

use super::wqe::Segment;

#[cfg(target_arch = "x86_64")]
pub type Lane = std::arch::x86_64::__m128i;
#[cfg(target_arch = "aarch64")]
pub type Lane = std::arch::aarch64::uint64x2_t;

#[inline(always)]
pub fn lane(segment: Segment) -> Lane {
    zerocopy::transmute!(segment)
}

#[inline(always)]
pub fn or(first: Lane, second: Lane) -> Lane {
    // SAFETY: SSE2 and NEON are part of their targets' baselines.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        return std::arch::x86_64::_mm_or_si128(first, second);
        #[cfg(target_arch = "aarch64")]
        return std::arch::aarch64::vorrq_u64(first, second);
    }
}
