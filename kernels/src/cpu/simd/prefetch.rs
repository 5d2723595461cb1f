//! Software prefetches.

/// Prefetches a line into the L2 cache. Any address will do.
#[inline(always)]
pub(crate) fn prefetch_far(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Prefetches a line into the L1 cache. Any address will do.
#[inline(always)]
pub(crate) fn prefetch_near(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Prefetches all of `values` into the L2 cache.
#[inline(always)]
pub(crate) fn prefetch_values(values: &[f32]) {
    const LINE: usize = 16;
    values.chunks(LINE).for_each(|line| prefetch_far(line.as_ptr().cast()));
}

/// Returns `offset` some 15 cycles later. Prefetches at offsets that are chained through it stay that far apart, while
/// other work goes on.
#[inline(always)]
pub(crate) fn paced(offset: usize) -> usize {
    #[cfg(target_arch = "x86_64")]
    let mut offset = offset;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it multiplies a register by one.
    unsafe {
        std::arch::asm!(".rept 5", "imul {0}, {0}, 1", ".endr", inout(reg) offset, options(nomem, nostack));
    }
    offset
}
