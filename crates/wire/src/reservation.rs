//! Reservations.

use zerocopy::little_endian::{U16, U32, U64};

/// Who may read and write while a reservation is held.
pub mod rtype {
    /// Only the holder writes.
    pub const WRITE_EXCLUSIVE: u8 = 1;
    /// Only the holder reads or writes.
    pub const EXCLUSIVE_ACCESS: u8 = 2;
    /// Only registrants write.
    pub const WRITE_EXCLUSIVE_REGISTRANTS_ONLY: u8 = 3;
    /// Only registrants read or write.
    pub const EXCLUSIVE_ACCESS_REGISTRANTS_ONLY: u8 = 4;
    /// Only registrants write, and all of them hold it.
    pub const WRITE_EXCLUSIVE_ALL_REGISTRANTS: u8 = 5;
    /// Only registrants read or write, and all of them hold it.
    pub const EXCLUSIVE_ACCESS_ALL_REGISTRANTS: u8 = 6;
}

/// Bits 2:0 of `cdw10`. Bits 15:8 are the [`rtype`] for Acquire and Release.
pub mod action {
    /// Of Register: becomes a registrant.
    pub const REGISTER: u8 = 0;
    /// Of Register: stops being one.
    pub const UNREGISTER: u8 = 1;
    /// Of Register: changes the key.
    pub const REPLACE: u8 = 2;
    /// Of Acquire: takes a reservation that nobody holds.
    pub const ACQUIRE: u8 = 0;
    /// Of Acquire: removes other registrants, and takes their reservation.
    pub const PREEMPT: u8 = 1;
    /// Of Acquire: preempts, and aborts the commands of those removed.
    pub const PREEMPT_AND_ABORT: u8 = 2;
    /// Of Release: gives the reservation up.
    pub const RELEASE: u8 = 0;
    /// Of Release: removes the reservation and every registrant.
    pub const CLEAR: u8 = 1;
}

/// In `cdw10`: do not check the current key.
pub const IGNORE_EXISTING_KEY: u32 = 1 << 3;
/// In `cdw10` of Register: reservations are lost with power.
pub const STOP_PERSISTING: u32 = 2 << 30;
/// In `cdw10` of Register: reservations persist through a loss of power.
pub const PERSIST: u32 = 3 << 30;
/// In `cdw11` of Report: the form with 128-bit host identifiers, the only one on Fabrics.
pub const EXTENDED: u32 = 1;

layout! {
    /// The data of Register and Acquire. Release has only the first field.
    pub struct Keys[16] {
        /// The host's current key.
        pub current: U64,
        /// Its new key, or the key to preempt.
        pub other: U64,
    }
}

layout! {
    /// The start of what Report returns. Its registrants follow.
    pub struct Report[64] {
        /// Counts changes to the registrants.
        pub generation: U32,
        /// The [`rtype`], or zero if there is no reservation.
        pub rtype: u8,
        /// How many registrants follow.
        pub regctl: U16,
        reserved7: [u8; 2],
        /// 1 if reservations persist through a loss of power.
        pub ptpls: u8,
        reserved10: [u8; 54],
    }
}

layout! {
    /// One registrant of a [`Report`].
    pub struct Registrant[64] {
        /// One of its controllers, or all ones.
        pub cntlid: U16,
        /// Bit 0: it holds the reservation.
        pub rcsts: u8,
        reserved3: [u8; 5],
        /// Its key.
        pub rkey: U64,
        /// Its host identifier.
        pub hostid: [u8; 16],
        reserved32: [u8; 32],
    }
}

layout! {
    /// The Reservation Notification log.
    pub struct Notification[64] {
        /// Counts notifications from one; zero if there is none.
        pub count: U64,
        /// See [`notification`].
        pub kind: u8,
        /// How many more wait to be read.
        pub available: u8,
        reserved10: [u8; 2],
        /// The namespace.
        pub nsid: U32,
        reserved16: [u8; 48],
    }
}

/// Kinds of [`Notification`]. Each is also the number of its bit in the notification mask.
pub mod notification {
    /// Another host removed this one's registration.
    pub const REGISTRATION_PREEMPTED: u8 = 1;
    /// A reservation that this host shared in was released.
    pub const RESERVATION_RELEASED: u8 = 2;
    /// Another host cleared the reservation and the registrants.
    pub const RESERVATION_PREEMPTED: u8 = 3;
}
