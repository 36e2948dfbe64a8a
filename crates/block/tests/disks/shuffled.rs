//! A disk in memory that makes life hard for the layer above it.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::{io, thread};

use longbus_block::{Backend, Channel, Completer, Error, Info, Io, Op, OpKind, Submitted};
use uuid::Uuid;

/// By its seed, it turns an operation away, does it at once, or leaves it to a thread that takes
/// those that wait in a random order.
#[derive(Debug)]
pub struct Shuffled {
    info: Info,
    pub state: Arc<Mutex<State>>,
    later: Sender<(Op, Completer)>,
}

#[derive(Debug)]
pub struct State {
    pub bytes: Vec<u8>,
    pub flushes: usize,
    pub fault: Option<Error>,
    /// So many operations are turned away before any is taken.
    pub refusals: usize,
    random: fastrand::Rng,
}

impl Shuffled {
    pub fn new(size_bytes: u64, seed: u64) -> Arc<Self> {
        let mut random = fastrand::Rng::with_seed(seed);
        let bytes = vec![0; usize::try_from(size_bytes).unwrap()];
        let state = State { bytes, flushes: 0, fault: None, refusals: 0, random: random.fork() };
        let state = Arc::new(Mutex::new(state));
        let (later, waiting) = mpsc::channel();
        let shared = Arc::clone(&state);
        thread::spawn(move || complete_in_any_order(&waiting, &shared, random));
        let mut info = Info::new("shuffled".to_owned(), Uuid::new_v4(), size_bytes, 512);
        info.byte_addressable = true;
        Arc::new(Self { info, state, later })
    }
}

fn complete_in_any_order(
    waiting: &Receiver<(Op, Completer)>,
    state: &Mutex<State>,
    mut random: fastrand::Rng,
) {
    let mut held = Vec::new();
    while let Ok(first) = waiting.recv() {
        held.push(first);
        while !held.is_empty() {
            held.extend(waiting.try_iter());
            let (mut op, completer) = held.swap_remove(random.usize(..held.len()));
            let result = state.lock().unwrap().execute(&mut op);
            completer.complete(op.complete(result));
        }
    }
}

impl State {
    fn execute(&mut self, op: &mut Op) -> Result<(), Error> {
        self.fault.map_or(Ok(()), Err)?;
        let start = usize::try_from(op.offset_bytes).unwrap();
        let range = start..start + usize::try_from(op.len_bytes).unwrap();
        let bytes = self.bytes.get_mut(range).ok_or(Error::INVALID)?;
        match op.kind {
            OpKind::Read => op.data.write_at(0, bytes),
            OpKind::Write => op.data.read_at(0, bytes),
            OpKind::Flush => self.flushes += 1,
            OpKind::Discard => bytes.fill(0xdd),
            _ => bytes.fill(0),
        }
        Ok(())
    }
}

impl Backend for Shuffled {
    fn info(&self) -> Info {
        self.info.clone()
    }

    fn open(self: Arc<Self>, _io: &mut Io) -> io::Result<Box<dyn Channel>> {
        Ok(Box::new(ShuffledChannel(self)))
    }
}

struct ShuffledChannel(Arc<Shuffled>);

impl Channel for ShuffledChannel {
    fn submit(&mut self, io: &mut Io, mut op: Op) -> Submitted {
        let mut state = self.0.state.lock().unwrap();
        if state.refusals > 0 {
            state.refusals -= 1;
            return Submitted::Full(op);
        }
        match state.random.u8(..8) {
            0 => Submitted::Full(op),
            1 | 2 => {
                let result = state.execute(&mut op);
                Submitted::Done(op.complete(result))
            }
            _ => {
                self.0.later.send((op, io.completer().clone())).unwrap();
                Submitted::Pending
            }
        }
    }
}
