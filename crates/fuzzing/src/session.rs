//! A live target that takes one input after another.
//!
//! Making a target or a connection costs far more than most inputs do. So a connection is made when
//! an input first uses it, and the controller's two stay until an input has spoiled them.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::{fs, io};

use longbus_block::MemoryDisk;
use longbus_conformance::{Data, Fabric, Identity, NQN, Queue, Rig};
use longbus_target::{NamespaceOptions, Protection};
use longbus_wire::fabrics::ConnectData;
use longbus_wire::identify;
use longbus_wire::opcode::{FABRICS, admin};
use longbus_wire::protection::{Format, Guard, Type};
use longbus_wire::zerocopy::{FromBytes, IntoBytes};

/// The connections of the controller. Any other lasts for one input.
pub const ADMIN: u8 = 0;
pub const IO: u8 = 1;
/// In a Connect's data, this stands for the controller's identifier.
pub const OWN_CONTROLLER: u16 = 0x1234;
/// After this many the target is replaced, and with it the reservations that inputs have left.
const INPUTS: usize = 1000;

/// Where a thread keeps a session between inputs. Its checks cannot run as the thread ends.
pub type Kept<T> = Cell<ManuallyDrop<Option<Session<T>>>>;

/// The inputs that one target has taken.
type History = Rc<RefCell<Vec<Vec<u8>>>>;

thread_local! {
    static LATEST: RefCell<History> = RefCell::default();
}

/// If this thread's harness keeps its target, writes each input that the target has taken into
/// `folder`. A finding may need them all, in the order of their names.
pub fn save_history(folder: &Path) -> io::Result<()> {
    let history = LATEST.with_borrow(Rc::clone);
    history.borrow().iter().enumerate().try_for_each(|(number, input)| {
        fs::create_dir_all(folder)?;
        fs::write(folder.join(format!("{number:04}")), input)
    })
}

/// `T` is what the harness keeps for each connection.
pub struct Session<T> {
    pub rig: Rig,
    bystander: Queue,
    identity: Identity,
    ends: [Option<(Queue, T)>; 4],
    spoiled: [bool; 4],
    history: History,
}

impl<T> Session<T> {
    /// Takes the session that was kept, or else makes one, to run `input`.
    pub fn take<F: Fabric>(kept: &Kept<T>, input: &[u8], fabric: impl FnOnce() -> F) -> Self {
        let session = ManuallyDrop::into_inner(kept.take()).unwrap_or_else(|| {
            let mut rig = Rig::new(fabric());
            add_memory_disks(&rig);
            // With a queue in each poll group, no group lets go of what its transport has set up.
            let bystander = rig.host_as(Identity::numbered(1));
            rig.settle();
            rig.stall(bystander.io, true);
            Self {
                rig,
                bystander: bystander.admin,
                identity: Identity::default(),
                ends: [const { None }; 4],
                spoiled: [false; 4],
                history: History::default(),
            }
        });
        session.history.borrow_mut().push(input.to_vec());
        LATEST.set(session.history.clone());
        session
    }

    /// Makes a connection unless it is there. `prepare` sees each new one.
    pub fn open(&mut self, which: u8, prepare: fn(&mut Rig, Queue, u8) -> T) -> Queue {
        if let Some((queue, _)) = self.end(which) {
            return *queue;
        }
        let queue = match which {
            ADMIN => {
                self.identity = Identity::default();
                self.rig.controller(&mut self.identity)
            }
            IO if self.end(ADMIN).is_some() => self.join_used_controller(),
            IO => {
                self.open(ADMIN, prepare);
                self.rig.io_queue(self.identity, 1)
            }
            _ => self.rig.dial(),
        };
        self.ends[usize::from(which)] = Some((queue, prepare(&mut self.rig, queue, which)));
        queue
    }

    /// An input may have ended or reset it, or taken its queue. The connection is then refused.
    fn join_used_controller(&mut self) -> Queue {
        let Identity { connect, data } = self.identity.queue(1);
        let queue = self.rig.dial();
        let ticket =
            self.rig.submit(queue, connect.into(), Data::InCapsule(data.as_bytes().into()));
        self.rig.until(|rig| rig.is_answered(ticket) || rig.is_closed(queue));
        if !self.rig.is_answered(ticket) || !self.rig.wait(ticket).status().is_success() {
            self.spoil(ADMIN);
        }
        queue
    }

    pub fn end(&self, which: u8) -> Option<&(Queue, T)> {
        self.ends[usize::from(which)].as_ref()
    }

    /// Has a connection closed after this input.
    pub fn spoil(&mut self, which: u8) {
        self.spoiled[usize::from(which)] = true;
    }

    /// Spoils the controller if `capsule` may change its settings.
    pub fn note(&mut self, which: u8, capsule: &[u8]) {
        if which == ADMIN && matches!(capsule, [FABRICS | admin::SET_FEATURES, ..]) {
            self.spoil(ADMIN);
        }
    }

    /// If `data` is that of a Connect to [`OWN_CONTROLLER`], puts the real identifier there.
    pub fn aim(&mut self, data: &mut [u8], prepare: fn(&mut Rig, Queue, u8) -> T) {
        if let Ok((data, _)) = ConnectData::mut_from_prefix(data)
            && data.cntlid == OWN_CONTROLLER
        {
            self.open(ADMIN, prepare);
            data.cntlid = self.identity.data.cntlid;
        }
    }

    /// Gives each link and each poll group `count` turns, and never sleeps.
    pub fn step(&mut self, count: u32) {
        let mut steps = 0..count;
        self.rig.until(|_| steps.next().is_none());
    }

    /// Ends an input. Another host must still be served, and every request and buffer come back.
    pub fn finish(mut self, kept: &Kept<T>) {
        self.rig.stall(self.bystander, false);
        let _: identify::Controller =
            self.rig.identify(self.bystander, identify::cns::CONTROLLER, 0);
        let spoiled = std::mem::take(&mut self.spoiled);
        self.hang_up_from(spoiled[..2].iter().position(|&it| it).unwrap_or(2));
        // A command that waits, for its data or for an event, goes with its queue.
        for next in [IO, ADMIN] {
            if self.comes_to_rest() {
                break;
            }
            self.hang_up_from(next.into());
        }
        if self.end(ADMIN).is_none() {
            self.rig.until(is_idle);
        }
        self.rig.stall(self.bystander, true);
        if self.history.borrow().len() < INPUTS {
            kept.set(ManuallyDrop::new(Some(self)));
        }
    }

    fn comes_to_rest(&mut self) -> bool {
        is_idle(&mut self.rig) || {
            self.step(3);
            is_idle(&mut self.rig)
        }
    }

    fn hang_up_from(&mut self, first: usize) {
        for (queue, _) in self.ends[first..].iter_mut().rev().filter_map(Option::take) {
            self.rig.hang_up(queue);
        }
    }
}

fn is_idle(rig: &mut Rig) -> bool {
    rig.total(|group| group.requests + group.buffers_held) == 0 && rig.disk.leases() == 0
}

/// Namespace 2 lends its memory, and namespace 3 has protection information.
pub fn add_memory_disks(rig: &Rig) {
    let format = Format::new(Type::One, Guard::Crc16);
    for protection in [None, Some(Protection::new(format, false))] {
        let mut options = NamespaceOptions::default();
        options.protection = protection;
        let disk = Arc::new(MemoryDisk::new(1 << 20, 512).unwrap());
        rig.target.add_namespace(NQN, disk, &options).unwrap();
    }
}

/// Each seed whole, and then in pieces of a few messages, which run many times as fast.
pub fn with_pieces(seeds: Vec<Vec<Vec<u8>>>) -> Vec<Vec<Vec<u8>>> {
    let pieces = seeds.iter().flat_map(|seed| {
        let (first, rest) = seed.split_at(1);
        rest.chunks(1).chain(rest.windows(2)).map(move |piece| [first, piece].concat())
    });
    seeds.iter().cloned().chain(pieces).collect()
}
