//! One end of a connection, and short ways to use it.

use std::time::Duration;

use longbus_verbs::*;

pub const TIMEOUT: Duration = Duration::from_secs(20);

pub fn options(change: impl Fn(&mut EngineOptions)) -> Options {
    let mut options = Options::default();
    options.provider = Some(Provider::Engine);
    change(&mut options.engine);
    options
}

pub fn counter(device: &Device, name: &str) -> u64 {
    device.counters().into_iter().find(|(found, _)| found == name).unwrap().1
}

pub struct End {
    pub device: Device,
    pub pair: QueuePair,
    pub queue: CompletionQueue<ExposedMemory>,
    pub memory: ExposedMemory,
    pub done: Vec<Completion<ExposedMemory>>,
}

impl End {
    pub fn new(device: &Device, len: usize) -> Self {
        let domain = Domain::new(device).unwrap();
        let mut queue = CompletionQueue::new(device, 4096).unwrap();
        let builder = domain.queue_pair(Transport::Rc).access(Access::REMOTE);
        let pair = builder.build(&mut queue).unwrap();
        let memory = domain.expose(Buffer::new(len).unwrap(), Access::REMOTE).unwrap();
        Self { device: device.clone(), pair, queue, memory, done: Vec::new() }
    }

    pub fn connect(&self, gid: Gid, number: u32, traffic_class: u8) {
        let mut peer = self.device.peer(gid, number).unwrap();
        peer.ack_timeout = 20;
        peer.path.traffic_class = traffic_class;
        self.pair.connect(&peer).unwrap();
    }

    pub fn join(&self, other: &Self) {
        self.connect(other.device.gid(), other.pair.number(), 0);
        other.connect(self.device.gid(), self.pair.number(), 0);
    }

    pub fn post_write(&mut self, to: RemoteSlice) {
        self.pair.post(&mut self.queue, Request::write(self.memory.clone(), to)).unwrap();
    }

    pub fn finish(&mut self) {
        self.queue.wait(&mut self.done, TIMEOUT).unwrap();
        self.done.pop().unwrap().status.unwrap();
    }

    /// Writes a pattern to the peer and reads it back.
    pub fn round_trip(&mut self, there: RemoteSlice) {
        let pattern: Vec<u8> = (1..=251).cycle().take(self.memory.len()).collect();
        self.memory.write_at(0, &pattern);
        self.post_write(there);
        self.finish();
        let mut bytes = vec![0; pattern.len()];
        self.memory.write_at(0, &bytes);
        self.pair.post(&mut self.queue, Request::read(self.memory.clone(), there)).unwrap();
        self.finish();
        self.memory.read_at(0, &mut bytes);
        assert!(bytes == pattern);
    }
}
