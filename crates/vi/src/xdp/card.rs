//! A domain's claim on a card: its queues, and the program attached to it.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use super::custody::Custody;
use super::program::Program;
use super::ring::{Consumer, Producer};
use super::socket::{Binding, Socket};
use crate::interface::Interface;
use crate::memory::{Chunk, PREFIX_BYTES, lock};
use crate::{Buffer, Error, Memory, Mode};

/// Buffers for each queue of a zero-copy driver, which receives the kernel's frames into ours too.
pub(crate) const DRIVER_STOCK: usize = 512;
/// The most that the receive rings of one domain hold together.
const MAX_RECEIVE_TOTAL: usize = 16384;
const FILL_ENTRIES: usize = 2 * MAX_RECEIVE_TOTAL;
/// When this ring is full, sending pauses until the next poll.
const COMPLETION_ENTRIES: usize = 8192;
/// How long the kernel is given to free a queue whose socket was closed.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Card {
    // Fields drop in order: the program stops, the sockets close, then the buffers are freed.
    _link: OwnedFd,
    program: Program,
    pub(super) queues: Vec<Queue>,
    pub(super) lent: Lent,
    kept: Mutex<Vec<Buffer>>,
    demand: Mutex<Demand>,
    pub(super) interface: Interface,
    mode: Mode,
    scatters: bool,
}

#[derive(Default)]
struct Demand {
    /// The sum of the receive rings' sizes.
    total: usize,
    /// Whether a lone receiver fills the only fill ring itself.
    unstocked: bool,
}

/// Frees the buffers that the kernel still had, once the sockets are closed.
pub(super) struct Lent {
    pub(super) custody: Custody,
    zero_copy: bool,
}

impl Drop for Lent {
    fn drop(&mut self) {
        // A zero-copy driver lets go at some later time, so what it had is never used again.
        if !self.zero_copy {
            // SAFETY: in the copying modes the kernel writes only for a socket in the program's
            // map. Each port left the map, and waited for frames under way, before the card.
            unsafe { self.custody.reclaim_all() };
        }
    }
}

pub(super) struct Queue {
    pub(super) id: u32,
    /// Owns the two rings, and outlives the virtual interfaces' sockets.
    pub(super) anchor: Socket,
    fill: Mutex<Fill>,
    completions: Mutex<Consumer<u64>>,
}

struct Fill {
    ring: Producer<u64>,
    /// Buffers put in the ring that no virtual interface has taken out yet.
    level: usize,
    /// The level at which no receiver can starve another.
    target: usize,
}

impl Fill {
    fn raise(
        &mut self,
        level: usize,
        custody: &Custody,
        from: &mut VecDeque<Chunk>,
        anchor: &Socket,
    ) {
        while self.level < level
            && self.ring.has_space(1)
            && let Some(chunk) = from.pop_front()
        {
            self.ring.push(custody.lend(chunk));
            self.level += 1;
        }
        self.ring.submit();
        if self.ring.needs_wakeup() {
            anchor.wake_receiver();
        }
    }
}

impl Queue {
    fn bind(
        interface: &Interface,
        id: u32,
        anchor: Socket,
        how: Binding<'_>,
    ) -> Result<Self, Error> {
        let fill = Fill { ring: anchor.fill_ring(FILL_ENTRIES)?, level: 0, target: 0 };
        let completions = Mutex::new(anchor.completion_ring(COMPLETION_ENTRIES)?);
        // A socket binds only if it has a ring of its own.
        anchor.receive_ring(1)?;
        anchor.bind(interface, id, how)?;
        Ok(Self { id, anchor, fill: Mutex::new(fill), completions })
    }

    /// Notes that `taken` buffers came out, and puts in from `spare` up to the target. Returns
    /// whether more are wanted.
    pub(super) fn refill(
        &self,
        custody: &Custody,
        taken: usize,
        spare: &mut VecDeque<Chunk>,
    ) -> bool {
        let mut fill = lock(&self.fill);
        fill.level -= taken;
        let target = fill.target;
        fill.raise(target, custody, spare, &self.anchor);
        fill.level < fill.target
    }

    /// Takes note of every finished send on this queue, whoever made it.
    pub(super) fn collect_completions(&self, custody: &Custody) {
        let mut completions = lock(&self.completions);
        if completions.refresh() {
            while let Some(address) = completions.pop() {
                custody.finish_sending(address);
            }
            completions.release();
        }
    }
}

/// Repeats a step for as long as something is in its way, until the deadline.
fn retry_while_busy<T>(deadline: Instant, step: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
    loop {
        match step() {
            Err(Error::InUse(_)) if Instant::now() < deadline => {
                thread::sleep(Duration::from_millis(10))
            }
            outcome => return outcome,
        }
    }
}

impl Card {
    /// Claims the card in `mode`, or in the best mode that works.
    pub(crate) fn claim(
        interface: &Interface,
        memory: &Memory,
        queues: Range<u32>,
        mode: Option<Mode>,
    ) -> Result<Self, Error> {
        let must_scatter = interface.frame_bytes() > memory.buffer_bytes() - PREFIX_BYTES;
        // Linux before 6.6, and some zero-copy drivers, refuse frames of several buffers.
        let mut attempts = [(true, true), (true, false), (false, true), (false, false)]
            .into_iter()
            .filter(|&(zero_copy, _)| mode.is_none_or(|mode| zero_copy == (mode == Mode::ZeroCopy)))
            .filter(|&(_, scatters)| scatters || !must_scatter);
        let mut attempt = attempts.next().expect("every mode has an attempt that scatters");
        loop {
            match Self::attempt(interface, memory, queues.clone(), mode, attempt) {
                Ok(card) => return card.resize(|total| total).map(|()| card),
                Err(error @ Error::System { .. }) => attempt = attempts.next().ok_or(error)?,
                Err(error) => return Err(error),
            }
        }
    }

    fn attempt(
        interface: &Interface,
        memory: &Memory,
        ids: Range<u32>,
        mode: Option<Mode>,
        (zero_copy, scatters): (bool, bool),
    ) -> Result<Self, Error> {
        let deadline = Instant::now() + RELEASE_TIMEOUT;
        let end = ids.end;
        let mut queues: Vec<Queue> = Vec::new();
        for id in ids {
            let queue = retry_while_busy(deadline, || {
                let anchor = Socket::new()?;
                let how = match queues.first() {
                    Some(first) => Binding::Beside(&first.anchor),
                    None => {
                        anchor.register(memory).map(|()| Binding::First { zero_copy, scatters })?
                    }
                };
                Queue::bind(interface, id, anchor, how)
            })?;
            queues.push(queue);
        }
        let program = Program::load(end, scatters)?;
        let attach = |mode| {
            let link =
                retry_while_busy(deadline, || program.attach(interface, mode != Mode::Generic))?;
            Ok((link, mode))
        };
        let (link, mode) = match mode {
            _ if zero_copy => attach(Mode::ZeroCopy),
            Some(mode) => attach(mode),
            None => attach(Mode::Native).or_else(|error| match error {
                Error::System { .. } => attach(Mode::Generic),
                _ => Err(error),
            }),
        }?;
        Ok(Self {
            _link: link,
            program,
            queues,
            lent: Lent { custody: Custody::new(memory), zero_copy },
            kept: Mutex::default(),
            demand: Mutex::default(),
            interface: interface.clone(),
            mode,
            scatters,
        })
    }

    pub(crate) fn mode(&self) -> Mode {
        self.mode
    }

    /// Whether a frame may have several buffers.
    pub(crate) fn scatters(&self) -> bool {
        self.scatters
    }

    pub(crate) fn program(&self) -> &Program {
        &self.program
    }

    /// Keeps buffers out of use until the card is let go.
    pub(crate) fn keep(&self, buffers: impl Iterator<Item = Buffer>) {
        lock(&self.kept).extend(buffers);
    }

    /// Changes the sum of the receive rings' sizes, and stocks the queues for it. Shrinking
    /// cannot fail.
    pub(super) fn resize(&self, change: impl FnOnce(usize) -> usize) -> Result<(), Error> {
        let mut demand = lock(&self.demand);
        let old = demand.total;
        let new = change(demand.total);
        if new > MAX_RECEIVE_TOTAL {
            return Err(Error::Invalid(format!(
                "a domain's receive rings, each rounded up to a power of two, hold up to \
                 {MAX_RECEIVE_TOTAL} buffers together"
            )));
        }
        let zero_copy = self.mode == Mode::ZeroCopy;
        let target = new + if zero_copy { DRIVER_STOCK } else { 0 };
        let alone = old == 0 && !zero_copy && self.queues.len() == 1;
        let stocking = new >= old && !alone;
        // What a lone receiver has posted is no stock: it need not post it again.
        let level = target + if stocking && demand.unstocked { old } else { 0 };
        let custody = &self.lent.custody;
        let lack = |queue: &Queue| level.saturating_sub(lock(&queue.fill).level);
        let wanted = if stocking { self.queues.iter().map(lack).sum() } else { 0 };
        let mut stock = custody.memory().take(wanted)?.into();
        for queue in &self.queues {
            let mut fill = lock(&queue.fill);
            fill.target = target;
            fill.raise(level, custody, &mut stock, &queue.anchor);
        }
        custody.memory().give(stock);
        *demand = Demand { total: new, unstocked: alone };
        Ok(())
    }
}
