//! Reading a socket so that data is copied as little as possible, and while it is in the cache.

use std::io::{self, IoSliceMut, Read};
use std::net::TcpStream;

use longbus_target::transport::{Cx, QueueState};
use rustix::io::ioctl_fionread;

use super::{Connection, is_transient};
use crate::group::Counters;
use crate::receive::{Awaited, Ending, Inflow};

/// How many times one connection may fill the buffer before the others have their turn.
pub(super) const RECEIVES_PER_TURN: usize = 16;
/// The most buffers of a transfer that one call fills.
const PIECES_PER_RECEIVE: usize = 16;
/// From this size, a system call for each PDU costs less than copying part of it once more.
const LARGE_PDU_BYTES: usize = 64 << 10;
/// Room for a digest and the next few headers.
const LOOKAHEAD_BYTES: usize = 512;

/// Why a socket is read no further.
pub(super) enum Stop {
    /// It has ended, or failed so.
    Lost(Option<io::Error>),
    Ending(Ending),
}

impl From<Ending> for Stop {
    fn from(ending: Ending) -> Self {
        Self::Ending(ending)
    }
}

impl Connection {
    /// Reads and handles all that the socket has now, however many turns that is worth.
    pub fn receive_all(&mut self, cx: &mut Cx<'_>, buffer: &mut [u8], counters: &mut Counters) {
        let unread = ioctl_fionread(&self.socket).unwrap_or(0);
        let goal = counters.received_bytes + unread;
        while counters.received_bytes < goal {
            let before = counters.received_bytes;
            self.receive(cx, buffer, counters);
            if counters.received_bytes == before
                || cx.queue(self.queue).state() != QueueState::Active
            {
                break;
            }
        }
    }

    /// Reads and handles what the socket has. Returns false if that was nothing.
    pub fn receive(&mut self, cx: &mut Cx<'_>, buffer: &mut [u8], counters: &mut Counters) -> bool {
        let before = counters.received_bytes;
        let result = match self.tls {
            _ if self.lingering => counters.read(|| self.socket.read(buffer)).map(drop),
            Some(_) => self.receive_records(cx, buffer, counters),
            None => self.receive_plain(cx, buffer, counters),
        };
        self.turn.received(counters.received_bytes - before);
        match result {
            Ok(()) => return counters.received_bytes > before,
            Err(Stop::Lost(error)) => self.lost(cx, error),
            Err(Stop::Ending(Ending::Terminate(fatal))) => {
                self.lingering = true;
                cx.disconnect_with_error(self.queue, &fatal);
            }
            Err(Stop::Ending(Ending::Terminated(fatal))) => {
                cx.disconnect_with_error(
                    self.queue,
                    &format_args!("the host ended it for: {fatal}"),
                );
            }
        }
        true
    }

    fn receive_plain(
        &mut self,
        cx: &mut Cx<'_>,
        buffer: &mut [u8],
        counters: &mut Counters,
    ) -> Result<(), Stop> {
        // The start of `buffer` holds this much of an unfinished PDU.
        let mut kept = self.receiver.carried().len();
        buffer[..kept].copy_from_slice(self.receiver.carried());
        let turn_ends_at = counters.received_bytes + self.turn.receive_limit();
        for rounds_left in (0..RECEIVES_PER_TURN).rev() {
            let (direct, filled, more) = if let Some(inflow) = self.receiver.inflow(cx) {
                let end = read_limit(buffer, 0, inflow.pdu_bytes);
                read_direct(&self.socket, inflow, &mut buffer[..end], counters)?
            } else if let Some(read) = self.read_in_place(cx, buffer, kept, counters) {
                read?
            } else {
                let end = match self.receiver.awaited() {
                    Some(Awaited { pdu_bytes, .. }) => read_limit(buffer, pdu_bytes, pdu_bytes),
                    None if rounds_left + 1 < RECEIVES_PER_TURN => buffer.len(),
                    None => read_limit(buffer, kept, self.receiver.expected_bytes()),
                };
                let filled = kept + counters.read(|| self.socket.read(&mut buffer[kept..end]))?;
                (0, filled, filled == end)
            };
            // While more is coming, a PDU that fits is finished here rather than copied out in part.
            let more = more && rounds_left > 0;
            let room = if more { buffer.len() } else { 0 };
            let rest =
                self.receiver.consume(cx, &mut self.outbox, direct, &buffer[..filled], room)?;
            // In the middle of a large PDU, it is cheaper to finish that.
            let has_had_turn =
                counters.received_bytes >= turn_ends_at && rest.len() <= LARGE_PDU_BYTES / 2;
            if !more || has_had_turn {
                self.receiver.carry(rest);
                break;
            }
            kept = rest.len();
            buffer.copy_within(filled - kept..filled, 0);
        }
        Ok(())
    }

    /// Has the kernel copy a large write straight to the disk's memory, if the socket has all of it.
    /// Its PDU starts with the `kept` bytes of `buffer`. Returns what [`read_direct`] does.
    fn read_in_place(
        &mut self,
        cx: &mut Cx<'_>,
        buffer: &mut [u8],
        kept: usize,
        counters: &mut Counters,
    ) -> Option<Result<(usize, usize, bool), Stop>> {
        let Awaited { data_offset, pdu_bytes, .. } = self.receiver.awaited()?;
        let start = buffer.get(data_offset..kept)?;
        let missing = pdu_bytes.checked_sub(kept)?;
        let is_complete = || ioctl_fionread(&self.socket).is_ok_and(|has| has >= missing as u64);
        let lease =
            (missing >= LARGE_PDU_BYTES / 2).then(|| self.receiver.divert(cx, is_complete))??;
        lease.write_at(0, start);
        let done = start.len();
        let after = &mut buffer[..LOOKAHEAD_BYTES];
        Some(counters.read(|| lease.receive(done, &self.socket, after)).and_then(|got| {
            // Only urgent data cuts it short. The lease must not outlast this turn.
            let cut_short = || Stop::Lost(Some(io::ErrorKind::UnexpectedEof.into()));
            let beyond = got.checked_sub(missing).ok_or_else(cut_short)?;
            Ok((done + missing, beyond, beyond == LOOKAHEAD_BYTES))
        }))
    }
}

impl Counters {
    /// Makes a system call that reads. Zero means that nothing has come.
    #[inline]
    fn read(&mut self, call: impl FnOnce() -> io::Result<usize>) -> Result<usize, Stop> {
        self.receives += 1;
        match call() {
            Ok(0) => Err(Stop::Lost(None)),
            Ok(got) => {
                self.received_bytes += got as u64;
                Ok(got)
            }
            Err(error) if is_transient(&error) => Ok(0),
            Err(error) => Err(Stop::Lost(Some(error))),
        }
    }
}

/// How far to fill `buffer`, where the present PDU of `pdu_bytes` will end at `pdu_end`.
///
/// A large PDU is likely to be followed by another. That one should start near the front again,
/// so little is read past the end of this one.
#[inline]
fn read_limit(buffer: &[u8], pdu_end: usize, pdu_bytes: usize) -> usize {
    match pdu_bytes {
        LARGE_PDU_BYTES.. => buffer.len().min(pdu_end + LOOKAHEAD_BYTES),
        _ => buffer.len(),
    }
}

/// Reads the rest of a PDU's data straight into its buffers, and what follows into `buffer`.
/// Returns how much went to each, and whether the socket may have more.
fn read_direct(
    mut socket: &TcpStream,
    inflow: Inflow<'_>,
    buffer: &mut [u8],
    counters: &mut Counters,
) -> Result<(usize, usize, bool), Stop> {
    let mut pieces: [_; PIECES_PER_RECEIVE + 1] = std::array::from_fn(|_| IoSliceMut::new(&mut []));
    let mut count = 0;
    let mut direct = 0;
    for piece in inflow.buffers.slices_mut(inflow.missing.clone()).take(PIECES_PER_RECEIVE) {
        direct += piece.len();
        pieces[count] = IoSliceMut::new(piece);
        count += 1;
    }
    let after = if direct < inflow.missing.len() { 0 } else { buffer.len() };
    pieces[count] = IoSliceMut::new(&mut buffer[..after]);
    let got = counters.read(|| socket.read_vectored(&mut pieces[..=count]))?;
    Ok((got.min(direct), got.saturating_sub(direct), got == direct + after))
}
