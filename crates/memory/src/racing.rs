//! A copy that may race.
//!
//! To the compiler, `ptr::copy` beside another thread's write is undefined behaviour, and Rust has no
//! atomic `memcpy`. What inline assembly does is the machine's affair, so the C library's copy is
//! called from there. It then stands for relaxed atomic accesses, which is how the machine behaves.

/// Copies `len` bytes while other threads, the kernel or a device may read or write either range.
///
/// Each byte that arrives is one that the source held at some time during the call. Nothing is
/// ordered: use fences or locks for that.
///
/// # Safety
/// `from` must be readable and initialised and `to` writable for `len` bytes, and the two must not
/// overlap. Whoever races must do so through this function, with atomics or from outside Rust, and
/// must hold no reference to the bytes.
#[inline]
pub unsafe fn copy_racing(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: this is a call by the C convention, for whose arguments the caller vouches.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!(
            "call {}", in(reg) libc::memcpy as *const (),
            in("rdi") to, in("rsi") from, in("rdx") len, clobber_abi("C"),
        );
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!(
            "blr {}", in(reg) libc::memcpy as *const (),
            in("x0") to, in("x1") from, in("x2") len, clobber_abi("C"),
        );
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    for at in 0..len {
        use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
        // SAFETY: the byte is valid, and the caller vouches for those who share it.
        let byte = |start: *mut u8| unsafe { AtomicU8::from_ptr(start.wrapping_add(at)) };
        byte(to).store(byte(from.cast_mut()).load(Relaxed), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::thread;
    use std::time::{Duration, Instant};

    use crate::SharedMemory;

    #[test]
    fn a_reader_that_spins_sees_a_racing_write_and_only_bytes_that_were_written() {
        let memory = SharedMemory::new("test", 4096).unwrap();
        let deadline = Instant::now() + Duration::from_secs(60);
        thread::scope(|scope| {
            scope.spawn(|| {
                [0x0f, 0xf0].repeat(500).iter().for_each(|&it| memory.write(0, &[it; 4096]))
            });
            let mut seen = [0; 4096];
            while seen != [0xf0; 4096] {
                memory.read(0, &mut seen);
                assert!(seen.iter().all(|byte| matches!(byte, 0 | 0x0f | 0xf0)));
                assert!(Instant::now() < deadline);
            }
        });
    }
}
