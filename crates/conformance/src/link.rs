//! What a transport supplies to be tested.

use std::any::Any;

use longbus_target::Target;
use longbus_wire::{Address, Command, Completion, Status};

/// A transport under test, with the means to reach it.
pub trait Fabric: 'static {
    /// Registers and creates the transport, and listens somewhere.
    fn listen(&mut self, target: &Target) -> Address;

    /// For a transport whose connections move: does as `listen` did, at the address it returned.
    fn listen_again(&mut self, _target: &Target, _address: &Address) {
        panic!("this transport has no hand-over");
    }

    /// Asked after each step: whether the rig is to [hand over](crate::Rig::hand_over) now.
    fn wants_hand_over(&mut self) -> bool {
        false
    }

    /// Starts a connection for a queue of up to `depth` entries. It must not wait for the target,
    /// which runs on the same thread. `seed` is for any random choices that the link makes.
    fn dial(&mut self, address: &Address, depth: u16, seed: u64) -> Box<dyn Link>;
}

/// The host's end of one queue. No method waits. Dropping it hangs up.
pub trait Link: Any {
    /// Queues a command, whose identifier is set, and fills in its SGL.
    fn submit(&mut self, command: Command, data: Data);

    /// Sends some of what is queued. Returns whether anything moved.
    fn send(&mut self) -> bool;

    /// Takes in some of what has come: queues data that the target asks for, and appends finished
    /// commands to `replies`. Returns whether anything moved. It is not called for a stalled host.
    fn receive(&mut self, replies: &mut Vec<Reply>) -> bool;

    /// Whether the target has ended the connection.
    fn is_closed(&self) -> bool;
}

/// A command's data.
#[derive(Clone, Debug)]
pub enum Data {
    /// There is none.
    None,
    /// Room for this many bytes from the target.
    In(usize),
    /// Bytes that the target must fetch.
    Out(Vec<u8>),
    /// Up to 4 KiB that travel with the command, if the transport can do that.
    InCapsule(Vec<u8>),
}

impl Data {
    /// The length that goes in the SGL.
    pub fn sgl_bytes(&self) -> u32 {
        let len = match self {
            Self::None => 0,
            Self::In(len) => *len,
            Self::Out(bytes) | Self::InCapsule(bytes) => bytes.len(),
        };
        len.try_into().unwrap()
    }
}

/// How a command ended.
#[derive(Clone, Debug)]
pub struct Reply {
    /// The completion.
    pub completion: Completion,
    /// What the target sent. It may be empty if the command failed.
    pub data: Vec<u8>,
}

impl Reply {
    /// The completion's status.
    pub fn status(&self) -> Status {
        self.completion.status()
    }

    /// The completion's result dwords.
    pub fn result(&self) -> u64 {
        self.completion.result.get()
    }

    /// Checks that the command succeeded.
    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.status(), Status::SUCCESS);
        self
    }
}
