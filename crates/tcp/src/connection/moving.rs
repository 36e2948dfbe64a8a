//! Handing a connection to another target, and taking one over.

use std::io;
use std::net::TcpStream;

use longbus_reactor::Interest;
use longbus_target::transport::{Cx, Leaving, Moved, QueueId, Request};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::Connection;
use crate::options::Options;
use crate::receive;
use crate::send::Rest;

/// A stored format, under the version of the core's parcel.
#[derive(Deserialize, Serialize)]
struct Saved {
    receiver: receive::Saved,
    unsent: ByteBuf,
    /// The reads to be run again whose start the host gets anyway: identifiers and lengths.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    delivered: Vec<(u16, usize)>,
}

impl Connection {
    /// `None` for TLS, whose keys and sequence numbers stay inside OpenSSL.
    pub fn save(&self, cx: &Cx<'_>) -> io::Result<Option<Leaving>> {
        if self.tls.is_some() {
            return Ok(None);
        }
        let (receiver, fetching) = self.receiver.save();
        let (Rest { unsent, delivered }, mut repeated) = self.outbox.save(cx);
        repeated.extend(self.backpressure.aside.iter().flatten().map(Request::id));
        let mut leaving =
            Leaving::new(&self.socket, &Saved { receiver, unsent: unsent.into(), delivered })?;
        leaving.fetching = fetching;
        leaving.repeated = repeated;
        Ok(Some(leaving))
    }

    pub fn restore(
        cx: &Cx<'_>,
        queue: QueueId,
        moved: Moved,
        options: Options,
    ) -> io::Result<Self> {
        let Saved { receiver, unsent, delivered } = moved.state()?;
        let mut connection = Self::new(TcpStream::from(moved.descriptor), None, queue, options);
        let framing = connection.receiver.restore(cx, receiver, moved.fetching)?;
        connection.blocked = !unsent.is_empty();
        connection.inherited_bytes = unsent.len();
        connection
            .outbox
            .restore(framing.unwrap_or_default(), Rest { unsent: unsent.into_vec(), delivered });
        let interest = if connection.blocked { Interest::BOTH } else { Interest::READ };
        cx.register(&connection.socket, queue.index(), interest)?;
        Ok(connection)
    }

    /// Gives back the room that another target's bytes or a copied PDU took, once they are out.
    pub fn forget_inherited(&mut self) {
        if self.inherited_bytes > 0 && self.outbox.is_empty() {
            self.inherited_bytes = 0;
            self.outbox.shrink();
        }
    }
}
