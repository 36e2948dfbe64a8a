//! A copy that goes around the CPU's caches, and so never reads its destination.

/// Orders this thread's writes to [`SharedMemory`](crate::SharedMemory) before its later stores.
#[inline]
pub fn publish_writes() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

/// Copies `from` to `to`. Other threads may not see it before [`publish_writes`].
///
/// # Safety
/// As for [`copy_racing`](crate::copy_racing).
#[inline]
pub(crate) unsafe fn copy(from: &[u8], to: *mut u8) {
    #[cfg(target_arch = "x86_64")]
    if (to.addr() | from.len()).is_multiple_of(64) && is_x86_feature_detected!("avx") {
        // SAFETY: the CPU has AVX, the alignment was just checked, and the caller vouches for `to`.
        return unsafe { stream_lines(from, to) };
    }
    // SAFETY: the caller vouches for `to`.
    unsafe { crate::copy_racing(from.as_ptr(), to, from.len()) };
}

/// # Safety
/// As for [`copy`]; also, `to` and the length must be multiples of 64.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream_lines(from: &[u8], to: *mut u8) {
    use std::arch::x86_64::_mm256_loadu_si256;

    for (index, piece) in from.as_chunks::<32>().0.iter().enumerate() {
        // SAFETY: `piece` is 32 readable bytes, and this load needs no alignment.
        let value = unsafe { _mm256_loadu_si256(piece.as_ptr().cast()) };
        // SAFETY: `to` is aligned and has room for as many pieces as `from`. The intrinsic would
        // forbid any other access before the fence; the instruction only lets it see older bytes.
        unsafe {
            std::arch::asm!(
                "vmovntdq [{}], {}", in(reg) to.wrapping_add(32 * index), in(ymm_reg) value,
                options(nostack, preserves_flags),
            );
        }
    }
}
