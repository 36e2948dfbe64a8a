//! Completion queue entries and their statuses.

use std::fmt;

use zerocopy::little_endian::{U16, U64};

layout! {
    /// A completion queue entry.
    pub struct Completion[16] {
        /// Dwords 0 and 1, whose meaning depends on the command.
        pub result: U64,
        /// The submission queue's head.
        pub sqhd: U16,
        /// The submission queue's identifier.
        pub sqid: U16,
        /// The identifier of the command.
        pub cid: U16,
        field: U16,
    }
}

/// In the status field: the same command would fail again.
const DO_NOT_RETRY: u16 = 1 << 15;
/// In the status field: where the two bits of the command retry delay start.
const RETRY_DELAY_SHIFT: u16 = 12;

impl Completion {
    /// How the command ended.
    #[inline]
    pub fn status(&self) -> Status {
        Status(self.field.get() >> 1 & 0x7ff)
    }

    /// Whether the controller says that a retry would fail too.
    #[inline]
    pub fn do_not_retry(&self) -> bool {
        self.field.get() & DO_NOT_RETRY != 0
    }

    /// Sets the status, and Do Not Retry unless it [may pass](Status::may_pass).
    #[inline]
    pub fn set_status(&mut self, status: Status) {
        let lasting = !status.is_success() && !status.may_pass();
        self.field.set(status.0 << 1 | if lasting { DO_NOT_RETRY } else { 0 });
    }

    /// Which of the controller's three delays should pass before a retry, or zero for none.
    pub fn retry_delay(&self) -> u8 {
        (self.field.get() >> RETRY_DELAY_SHIFT).to_le_bytes()[0] & 3
    }

    /// Sets the [retry delay](Self::retry_delay). Setting the status clears it.
    pub fn set_retry_delay(&mut self, crd: u8) {
        let others = self.field.get() & !(3 << RETRY_DELAY_SHIFT);
        self.field.set(others | u16::from(crd & 3) << RETRY_DELAY_SHIFT);
    }

    /// Clears Do Not Retry.
    pub fn allow_retry(&mut self) {
        self.field.set(self.field.get() & !DO_NOT_RETRY);
    }

    /// The whole status field, as the error log repeats it.
    pub fn status_field(&self) -> u16 {
        self.field.get()
    }
}

/// A status code type and status code.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Status(u16);

macro_rules! statuses {
    ($($name:ident = $code:literal, $text:literal;)*) => {
        impl Status {
            $(#[doc = concat!("Means: ", $text, ".")] pub const $name: Self = Self($code);)*

            fn meaning(self) -> &'static str {
                match self.0 {
                    $($code => $text,)*
                    _ => "unknown status",
                }
            }
        }
    };
}

statuses! {
    SUCCESS = 0x000, "success";
    INVALID_OPCODE = 0x001, "invalid command opcode";
    INVALID_FIELD = 0x002, "invalid field in command";
    COMMAND_ID_CONFLICT = 0x003, "command ID conflict";
    DATA_TRANSFER_ERROR = 0x004, "data transfer error";
    INTERNAL_ERROR = 0x006, "internal error";
    ABORT_REQUESTED = 0x007, "command abort requested";
    ABORTED_SQ_DELETION = 0x008, "command aborted because its queue was deleted";
    FUSED_PARTNER_FAILED = 0x009, "command aborted because the other of its fused pair failed";
    FUSED_PARTNER_MISSING = 0x00a, "command aborted because the other of its fused pair is missing";
    INVALID_NAMESPACE = 0x00b, "invalid namespace or format";
    COMMAND_SEQUENCE_ERROR = 0x00c, "command sequence error";
    INVALID_SGL_SEGMENT = 0x00d, "invalid SGL segment descriptor";
    INVALID_SGL_DESCRIPTOR_COUNT = 0x00e, "invalid number of SGL descriptors";
    DATA_SGL_LENGTH_INVALID = 0x00f, "data SGL length invalid";
    SGL_DESCRIPTOR_TYPE_INVALID = 0x011, "SGL descriptor type invalid";
    ATOMIC_WRITE_UNIT_EXCEEDED = 0x014, "atomic write unit exceeded";
    SGL_OFFSET_INVALID = 0x016, "SGL offset invalid";
    HOST_ID_INCONSISTENT_FORMAT = 0x018, "host identifier has an inconsistent format";
    PREEMPTED_AND_ABORTED = 0x01b, "command aborted because its host was preempted";
    NAMESPACE_WRITE_PROTECTED = 0x020, "namespace is write protected";
    TRANSIENT_TRANSPORT_ERROR = 0x022, "transient transport error";
    LBA_OUT_OF_RANGE = 0x080, "LBA out of range";
    CAPACITY_EXCEEDED = 0x081, "capacity exceeded";
    NAMESPACE_NOT_READY = 0x082, "namespace not ready";
    RESERVATION_CONFLICT = 0x083, "reservation conflict";
    ASYNC_EVENT_LIMIT_EXCEEDED = 0x105, "asynchronous event request limit exceeded";
    INVALID_LOG_PAGE = 0x109, "invalid log page";
    FEATURE_NOT_SAVEABLE = 0x10d, "feature not saveable";
    FEATURE_NOT_CHANGEABLE = 0x10e, "feature not changeable";
    CONNECT_INCOMPATIBLE_FORMAT = 0x180, "connect: incompatible format";
    CONNECT_CONTROLLER_BUSY = 0x181, "controller busy (for Connect), or invalid protection information";
    CONNECT_INVALID_PARAMETERS = 0x182, "connect: invalid parameters";
    CONNECT_INVALID_HOST = 0x184, "connect: host not allowed";
    AUTHENTICATION_REQUIRED = 0x191, "authentication required";
    COMMAND_SIZE_LIMIT_EXCEEDED = 0x183, "command size limit exceeded";
    OVERLAPPING_RANGE = 0x187, "overlapping I/O range";
    WRITE_FAULT = 0x280, "write fault";
    UNRECOVERED_READ_ERROR = 0x281, "unrecovered read error";
    GUARD_CHECK_ERROR = 0x282, "end-to-end guard check error";
    APPLICATION_TAG_CHECK_ERROR = 0x283, "end-to-end application tag check error";
    REFERENCE_TAG_CHECK_ERROR = 0x284, "end-to-end reference tag check error";
    COMPARE_FAILURE = 0x285, "compare failure";
    INTERNAL_PATH_ERROR = 0x300, "internal path error";
    PATH_INACCESSIBLE = 0x302, "the namespace is inaccessible on this path";
}

impl Status {
    /// Means, for a block command: invalid protection information.
    pub const INVALID_PROTECTION_INFORMATION: Self = Self::CONNECT_CONTROLLER_BUSY;

    /// The status with type `sct` (three bits) and code `sc`.
    pub fn new(sct: u8, sc: u8) -> Self {
        Self(u16::from_be_bytes([sct & 7, sc]))
    }

    /// The type in the high byte, the code in the low.
    pub fn code(self) -> u16 {
        self.0
    }

    /// Whether the command succeeded.
    #[inline]
    pub fn is_success(self) -> bool {
        self == Self::SUCCESS
    }

    /// Whether the same command might succeed if sent again.
    pub fn may_pass(self) -> bool {
        matches!(
            self,
            Self::DATA_TRANSFER_ERROR
                | Self::INTERNAL_ERROR
                | Self::ABORT_REQUESTED
                | Self::ABORTED_SQ_DELETION
                | Self::TRANSIENT_TRANSPORT_ERROR
                | Self::NAMESPACE_NOT_READY
                | Self::INTERNAL_PATH_ERROR
                | Self::PATH_INACCESSIBLE
        )
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:#05x})", self.meaning(), self.0)
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Status {}
