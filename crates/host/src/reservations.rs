//! Reservations. They belong to a host identifier, which all of a host's controllers must share.

use longbus_wire::Command;
use longbus_wire::log::{GetLogPage, lid};
use longbus_wire::opcode::nvm::{
    RESERVATION_ACQUIRE, RESERVATION_REGISTER, RESERVATION_RELEASE, RESERVATION_REPORT,
};
use longbus_wire::reservation::{self as wire, Notification, action};
use longbus_wire::zerocopy::FromBytes;

use crate::{Controller, Data, Error, Namespace, Queue, Result};

/// A change to a namespace's reservations. `key` is always this host's own, and `rtype` is one of
/// [`wire::reservation::rtype`](wire::rtype).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Reserve {
    /// Becomes a registrant. `persist` sets whether the reservations outlast a loss of power.
    Register { key: u64, persist: Option<bool> },
    /// Takes the key `new`. Without `key`, it does so whether or not the host was registered.
    Replace { key: Option<u64>, new: u64 },
    /// Stops being a registrant.
    Unregister { key: u64 },
    /// Takes the reservation if nobody has it.
    Acquire { key: u64, rtype: u8 },
    /// Removes the registrants whose key is `victim`, takes a reservation that they held, and
    /// with `abort` ends their commands.
    Preempt { key: u64, victim: u64, rtype: u8, abort: bool },
    /// Gives the reservation up.
    Release { key: u64, rtype: u8 },
    /// Removes the reservation and every registrant.
    Clear { key: u64 },
}

/// A namespace's reservation and registrants.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reservation {
    /// Counts changes to the registrants.
    pub generation: u32,
    /// The type, if anybody holds it.
    pub rtype: Option<u8>,
    /// Whether this outlasts a loss of power.
    pub persists: bool,
    /// Every registered host.
    pub registrants: Vec<Registrant>,
}

/// A host that is registered with a namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Registrant {
    /// Its [`Options::host_id`](field@crate::Options::host_id).
    pub host_id: [u8; 16],
    /// Its key.
    pub key: u64,
    /// Whether it holds the reservation.
    pub holds: bool,
}

impl Reserve {
    /// The opcode, action, type and keys.
    fn parts(self) -> (u8, u8, u8, Vec<u64>) {
        match self {
            Self::Register { key, .. } => (RESERVATION_REGISTER, action::REGISTER, 0, vec![0, key]),
            Self::Replace { key, new } => {
                (RESERVATION_REGISTER, action::REPLACE, 0, vec![key.unwrap_or(0), new])
            }
            Self::Unregister { key } => (RESERVATION_REGISTER, action::UNREGISTER, 0, vec![key, 0]),
            Self::Acquire { key, rtype } => {
                (RESERVATION_ACQUIRE, action::ACQUIRE, rtype, vec![key, 0])
            }
            Self::Preempt { key, victim, rtype, abort } => {
                let action = if abort { action::PREEMPT_AND_ABORT } else { action::PREEMPT };
                (RESERVATION_ACQUIRE, action, rtype, vec![key, victim])
            }
            Self::Release { key, rtype } => {
                (RESERVATION_RELEASE, action::RELEASE, rtype, vec![key])
            }
            Self::Clear { key } => (RESERVATION_RELEASE, action::CLEAR, 0, vec![key]),
        }
    }

    fn flags(self) -> u32 {
        match self {
            Self::Register { persist: Some(true), .. } => wire::PERSIST,
            Self::Register { persist: Some(false), .. } => wire::STOP_PERSISTING,
            Self::Replace { key: None, .. } => wire::IGNORE_EXISTING_KEY,
            _ => 0,
        }
    }
}

impl Queue {
    /// Changes a namespace's reservations. A refusal is [`Error::Status`].
    pub fn reserve(&mut self, namespace: &Namespace, change: Reserve) -> Result<()> {
        let (opcode, action, rtype, keys) = change.parts();
        let mut command = Command::new(opcode, namespace.id);
        command.cdw10.set(u32::from_le_bytes([action, rtype, 0, 0]) | change.flags());
        let keys = keys.into_iter().flat_map(u64::to_le_bytes).collect();
        self.execute(command, Data::Out(keys))?.success().map(drop)
    }

    /// Reports a namespace's reservation and registrants, if they fit one transfer.
    pub fn reservation(&mut self, namespace: &Namespace) -> Result<Reservation> {
        let mut len_bytes = 4096;
        while len_bytes <= namespace.max_transfer_bytes {
            let mut command = Command::new(RESERVATION_REPORT, namespace.id);
            command.cdw10 = (len_bytes / 4 - 1).into();
            command.cdw11 = wire::EXTENDED.into();
            let done = self.execute(command, Data::In(vec![0; len_bytes as usize]))?.success()?;
            if let Some(whole) = parse(done.data.bytes()) {
                return Ok(whole);
            }
            len_bytes *= 2;
        }
        Err(Error::Reply("has more registrants than fit its largest transfer"))
    }
}

impl Controller {
    /// Takes the oldest unread reservation notification.
    pub fn reservation_notification(&self) -> Result<Option<Notification>> {
        let page = GetLogPage::new(lid::RESERVATION_NOTIFICATION, 0, 64);
        let entry: Notification = self.fetch(page.command(0))?;
        Ok((entry.kind != 0).then_some(entry))
    }
}

/// `None` if the report is cut short.
fn parse(report: &[u8]) -> Option<Reservation> {
    let (header, rest) = wire::Report::read_from_prefix(report).ok()?;
    let count = header.regctl.get().into();
    let (entries, _) = <[wire::Registrant]>::ref_from_prefix_with_elems(rest, count).ok()?;
    let registrant = |entry: &wire::Registrant| Registrant {
        host_id: entry.hostid,
        key: entry.rkey.get(),
        holds: entry.rcsts & 1 != 0,
    };
    Some(Reservation {
        generation: header.generation.get(),
        rtype: (header.rtype != 0).then_some(header.rtype),
        persists: header.ptpls != 0,
        registrants: entries.iter().map(registrant).collect(),
    })
}
