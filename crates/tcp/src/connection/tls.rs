//! A connection's system calls when it uses TLS. Data is copied, so leases are safe to send.

use std::io;

use longbus_target::transport::Cx;

use super::{Connection, RECEIVES_PER_TURN, is_transient};
use crate::group::Counters;

impl Connection {
    #[inline(never)]
    pub(super) fn receive_records(
        &mut self,
        cx: &mut Cx<'_>,
        buffer: &mut [u8],
        counters: &mut Counters,
    ) {
        for _ in 0..RECEIVES_PER_TURN {
            let Some(session) = &mut self.tls else { return };
            let (carried, rest) = buffer.split_at_mut(self.receiver.carried().len());
            carried.copy_from_slice(self.receiver.carried());
            let carried = carried.len();
            counters.receives += 1;
            let received = session.receive(&self.socket, rest).and_then(|received| {
                counters.received_bytes += received.len as u64;
                self.consume(cx, 0, &buffer[..carried + received.len]).map(|()| received)
            });
            match received {
                Ok(received) if received.closed => return self.lost(cx, None),
                Ok(received) if received.more => {}
                Err(error) if !is_transient(&error) => return self.lost(cx, Some(error)),
                _ => return,
            }
        }
    }

    /// Packs the outbox into full records. Returns whether everything has been sent.
    #[inline(never)]
    pub(super) fn send_records(
        &mut self,
        cx: &mut Cx<'_>,
        counters: &mut Counters,
    ) -> io::Result<bool> {
        let Self { tls: Some(session), socket, outbox, .. } = self else { return Ok(true) };
        counters.sends += session.send(socket, |record| {
            let len = outbox.copy(cx, record);
            outbox.advance(cx, len);
            counters.sent_bytes += len as u64;
            len
        })?;
        Ok(!session.has_unsent())
    }
}
