//! A connection's system calls when it uses TLS.

use std::io;

use longbus_target::transport::Cx;

use super::read::{RECEIVES_PER_TURN, Stop};
use super::{Connection, is_transient};
use crate::group::Counters;

impl Connection {
    #[inline(never)]
    pub(super) fn receive_records(
        &mut self,
        cx: &mut Cx<'_>,
        buffer: &mut [u8],
        counters: &mut Counters,
    ) -> Result<(), Stop> {
        let Some(session) = &mut self.tls else { return Ok(()) };
        let turn_ends_at = counters.received_bytes + self.turn.receive_limit();
        for _ in 0..RECEIVES_PER_TURN {
            let (carried, rest) = buffer.split_at_mut(self.receiver.carried().len());
            carried.copy_from_slice(self.receiver.carried());
            counters.receives += 1;
            let received = match session.receive(&self.socket, rest) {
                Ok(received) => received,
                Err(error) if is_transient(&error) => break,
                Err(error) => return Err(Stop::Lost(Some(error))),
            };
            counters.received_bytes += received.len as u64;
            let filled = carried.len() + received.len;
            let rest = self.receiver.consume(cx, &mut self.outbox, 0, &buffer[..filled], 0)?;
            self.receiver.carry(rest);
            if received.closed {
                return Err(Stop::Lost(None));
            }
            if !received.more || counters.received_bytes >= turn_ends_at {
                break;
            }
        }
        Ok(())
    }

    /// Packs the outbox into full records. Returns whether the socket took all that could be sent.
    #[inline(never)]
    pub(super) fn send_records(
        &mut self,
        cx: &mut Cx<'_>,
        counters: &mut Counters,
    ) -> io::Result<bool> {
        let turn_ends_at = counters.sent_bytes + self.turn.send_limit();
        let Self { tls: Some(session), socket, outbox, .. } = self else { return Ok(true) };
        counters.sends += session.send(socket, |record| {
            if counters.sent_bytes >= turn_ends_at {
                return 0;
            }
            outbox.lock(cx, record.len());
            let len = outbox.copy(cx, record);
            outbox.unlock(cx, len);
            counters.sent_bytes += len as u64;
            len
        })?;
        Ok(!session.has_unsent() && (outbox.is_empty() || outbox.waits_for_write()))
    }
}
