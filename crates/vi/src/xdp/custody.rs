//! Which buffers the kernel has.

use std::sync::atomic::{AtomicU8, Ordering};

use crate::memory::Chunk;
use crate::{Buffer, Memory};

const OURS: u8 = 0;
/// In a fill ring, a driver or a receive ring. No [`Chunk`] exists for it.
const FILLING: u8 = 1;
/// In a transmit ring or a driver. Its [`Buffer`] waits in a virtual interface.
const SENDING: u8 = 2;

/// The state of each buffer with respect to one card. Any virtual interface may find another's
/// buffers in the shared rings, so this is where they tell each other.
pub(super) struct Custody {
    memory: Memory,
    states: Box<[AtomicU8]>,
}

impl Custody {
    pub(super) fn new(memory: &Memory) -> Self {
        let states = (0..memory.capacity()).map(|_| AtomicU8::new(OURS)).collect();
        Self { memory: memory.clone(), states }
    }

    #[inline]
    pub(super) fn memory(&self) -> &Memory {
        &self.memory
    }

    /// Gives up a chunk, and returns its address for a fill ring.
    #[inline]
    pub(super) fn lend(&self, chunk: Chunk) -> u64 {
        let index = chunk.into_index();
        self.states[index].store(FILLING, Ordering::Release);
        (index * self.memory.buffer_bytes()) as u64
    }

    /// Takes back the chunk at an address, and returns it with the address's offset in it.
    ///
    /// # Safety
    /// The address must have been taken from a receive ring of this card, and used only here.
    #[inline]
    pub(super) unsafe fn reclaim(&self, address: u64) -> (Chunk, usize) {
        let offset = usize::try_from(address).expect("the kernel returns our addresses");
        let index = self.memory.index_of(offset);
        assert_eq!(self.states[index].load(Ordering::Acquire), FILLING, "a buffer was not lent");
        self.states[index].store(OURS, Ordering::Relaxed);
        // SAFETY: `lend` gave it up, and the kernel puts it in one receive ring, once, when done.
        (unsafe { Chunk::from_index(index) }, offset & (self.memory.buffer_bytes() - 1))
    }

    /// Frees every chunk that is still lent.
    ///
    /// # Safety
    /// The kernel must be unable to receive into any of them, now or later.
    pub(super) unsafe fn reclaim_all(&mut self) {
        let lent = self.states.iter_mut().enumerate().filter_map(|(index, state)| {
            let lent = std::mem::replace(state.get_mut(), OURS) == FILLING;
            // SAFETY: `lend` gave it up, and the caller vouches for the kernel.
            lent.then(|| unsafe { Chunk::from_index(index) })
        });
        self.memory.give(lent);
    }

    #[inline]
    pub(super) fn start_sending(&self, buffer: &Buffer) {
        self.state_of(buffer).store(SENDING, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn is_sending(&self, buffer: &Buffer) -> bool {
        self.state_of(buffer).load(Ordering::Acquire) == SENDING
    }

    /// Takes note of an address from a completion ring.
    #[inline]
    pub(super) fn finish_sending(&self, address: u64) {
        let state =
            usize::try_from(address).ok().and_then(|at| self.states.get(self.memory.index_of(at)));
        if let Some(state) = state.filter(|state| state.load(Ordering::Relaxed) == SENDING) {
            state.store(OURS, Ordering::Release);
        }
    }

    #[inline]
    fn state_of(&self, buffer: &Buffer) -> &AtomicU8 {
        &self.states[self.memory.index_of(buffer.offset())]
    }
}
