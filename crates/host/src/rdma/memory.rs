//! The memory that the target reads and writes. It never sees the caller's own: data is copied.

use longbus_verbs::{Access, Buffer, Domain, ExposedMemory};
use longbus_wire::rdma::Keyed;

use crate::slots::Slot;
use crate::{Data, Error, Payload, Result};

const LEAST_BYTES: usize = 4096;
/// How many payloads stay exposed for later commands.
const SHARED_PAYLOADS: usize = 4;

#[derive(Default)]
struct Place {
    /// Grows to the largest data that this identifier has had.
    own: Option<ExposedMemory>,
    /// Keeps memory that several commands use alive for this one.
    shared: Option<ExposedMemory>,
    sent: bool,
}

pub struct Memory {
    domain: Domain,
    /// By command identifier.
    places: Vec<Place>,
    /// Where all discarded data goes.
    sink: Option<ExposedMemory>,
    payloads: Vec<(Payload, ExposedMemory)>,
}

impl Memory {
    pub fn new(domain: Domain, entries: usize) -> Self {
        let places = (0..entries).map(|_| Place::default()).collect();
        Self { domain, places, sink: None, payloads: Vec::new() }
    }

    /// Exposes a command's data. With `prefill`, what the target does not write stays as it is.
    #[inline]
    pub fn describe(&mut self, cid: u16, slot: &Slot, prefill: bool) -> Result<Keyed> {
        let too_long = || Error::Argument("over RDMA a command can move less than 16 MiB");
        let mut keyed = Keyed::new(0, slot.len_bytes, 0).ok_or_else(too_long)?;
        let (domain, place) = (&self.domain, &mut self.places[usize::from(cid)]);
        place.sent = true;
        let memory = match &slot.data {
            data if data.len() == 0 => return Ok(keyed),
            Data::Discard(len) => {
                place.shared.insert(grown(domain, &mut self.sink, *len as usize)?.clone())
            }
            Data::Shared(payload) => {
                place.shared.insert(exposed(domain, &mut self.payloads, payload)?.clone())
            }
            data => {
                let own = grown(domain, &mut place.own, data.len())?;
                if prefill || data.is_outgoing() {
                    own.write_at(0, data.bytes());
                }
                own
            }
        };
        keyed.address = memory.remote().address.into();
        keyed.key = memory.remote().key.into();
        Ok(keyed)
    }

    /// Notes a command whose data goes in its capsule.
    #[inline]
    pub fn skip(&mut self, cid: u16) {
        self.places[usize::from(cid)].sent = true;
    }

    #[inline]
    pub fn was_sent(&self, cid: u16) -> bool {
        self.places.get(usize::from(cid)).is_some_and(|place| place.sent)
    }

    /// RDMA does not tell a host how much has moved: all of it, if the command succeeded.
    #[inline]
    pub fn finish(&mut self, cid: u16, slot: &mut Slot, succeeded: bool) {
        let place = &mut self.places[usize::from(cid)];
        place.sent = false;
        place.shared = None;
        if succeeded {
            slot.moved_bytes = slot.len_bytes;
            if let (Data::In(bytes), Some(own)) = (&mut slot.data, &place.own) {
                own.read_at(0, bytes);
            }
        }
    }
}

#[inline]
fn grown<'a>(
    domain: &Domain,
    memory: &'a mut Option<ExposedMemory>,
    len: usize,
) -> Result<&'a ExposedMemory> {
    let kept = match memory.take().filter(|memory| memory.len() >= len) {
        Some(kept) => kept,
        None => {
            let buffer = Buffer::new(len.next_power_of_two().max(LEAST_BYTES))?;
            domain.expose(buffer, Access::REMOTE_READ | Access::REMOTE_WRITE)?
        }
    };
    Ok(memory.insert(kept))
}

#[inline]
fn exposed<'a>(
    domain: &Domain,
    known: &'a mut Vec<(Payload, ExposedMemory)>,
    payload: &Payload,
) -> Result<&'a ExposedMemory> {
    if let Some(at) = known.iter().position(|(other, _)| other.is(payload)) {
        return Ok(&known[at].1);
    }
    let bytes = Data::Shared(payload.clone());
    let memory = domain.expose(Buffer::new(bytes.len())?, Access::REMOTE_READ)?;
    memory.write_at(0, bytes.bytes());
    known.truncate(SHARED_PAYLOADS - 1);
    known.insert(0, (payload.clone(), memory));
    Ok(&known[0].1)
}
