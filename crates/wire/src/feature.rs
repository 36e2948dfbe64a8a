//! Get Features and Set Features.

use crate::Command;
use crate::opcode::admin;

/// Feature identifiers.
pub mod fid {
    #![expect(missing_docs, reason = "the names are the specification's")]
    pub const ARBITRATION: u8 = 0x01;
    pub const POWER_MANAGEMENT: u8 = 0x02;
    pub const TEMPERATURE_THRESHOLD: u8 = 0x04;
    pub const ERROR_RECOVERY: u8 = 0x05;
    pub const VOLATILE_WRITE_CACHE: u8 = 0x06;
    pub const NUMBER_OF_QUEUES: u8 = 0x07;
    pub const INTERRUPT_COALESCING: u8 = 0x08;
    pub const INTERRUPT_VECTOR: u8 = 0x09;
    pub const WRITE_ATOMICITY: u8 = 0x0a;
    pub const ASYNC_EVENTS: u8 = 0x0b;
    pub const KEEP_ALIVE_TIMER: u8 = 0x0f;
    pub const HOST_BEHAVIOR: u8 = 0x16;
    pub const HOST_IDENTIFIER: u8 = 0x81;
    pub const RESERVATION_NOTIFICATION_MASK: u8 = 0x82;
    pub const RESERVATION_PERSISTENCE: u8 = 0x83;
}

/// Bits of [`fid::ASYNC_EVENTS`], and of `oaes` in Identify Controller.
pub mod notice {
    /// A namespace came, went or changed.
    pub const NAMESPACES_CHANGED: u32 = 1 << 8;
    /// The state of a path changed.
    pub const ANA_CHANGED: u32 = 1 << 11;
    /// The discovery log changed.
    pub const DISCOVERY_CHANGED: u32 = 1 << 31;
}

/// Asks for a feature's current value.
pub fn get(fid: u8) -> Command {
    Command { cdw10: u32::from(fid).into(), ..Command::new(admin::GET_FEATURES, 0) }
}

/// Sets a feature.
pub fn set(fid: u8, value: u32) -> Command {
    Command { opcode: admin::SET_FEATURES, cdw11: value.into(), ..get(fid) }
}
