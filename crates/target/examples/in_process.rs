//! A whole transport, whose hosts are in the target's own process and talk to it over channels.
//!
//! `cargo run --example in_process` writes and reads a disk through it, and `cargo test` puts it
//! through the same conformance suite as NVMe/TCP.

use std::collections::{BTreeSet, HashMap};
use std::error::Error;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender, SyncSender, TryRecvError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use longbus_block::{Info, MemoryDisk};
use longbus_conformance::{Data, Fabric, Identity, Link, NQN, Reply, blocks};
use longbus_reactor::{Event, Interest};
use longbus_target::transport::{
    Connection, Cx, Factory, Group, Leases, Limits, Listener, Payload, Queue, QueueId, QueueState,
    Request, RequestId, Transport,
};
use longbus_target::{NamespaceOptions, Options, SubsystemOptions, Target};
use longbus_wire::fabrics::{cc, property, property_set};
use longbus_wire::log::{DiscoveryEntry, trtype};
use longbus_wire::opcode::nvm;
use longbus_wire::protection::Tags;
use longbus_wire::zerocopy::IntoBytes;
use longbus_wire::{Address, Command, Completion, Status, identify};
use rustix::event::{EventfdFlags, eventfd};
use serde_json::{Value, json};

const DEPTH: u16 = 64;
const IN_CAPSULE_BYTES: u32 = 4096;

enum ToTarget {
    /// With the data that is in its capsule.
    Command(Command, Vec<u8>),
    Data(RequestId, Vec<u8>),
}

enum ToHost {
    /// Asks for the data of the command with this identifier.
    Fetch(RequestId, u16),
    Reply(Reply),
}

/// Wakes an I/O thread, at the cost of a system call only if it has gone to sleep.
struct Doorbell {
    fd: OwnedFd,
    armed: AtomicBool,
}

impl Doorbell {
    fn new() -> io::Result<Arc<Self>> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Arc::new(Self { fd, armed: AtomicBool::new(false) }))
    }

    fn ring(&self) {
        // The write fails only after 2^64 others.
        let _ = rustix::io::write(&self.fd, &1_u64.to_ne_bytes());
    }

    fn ring_if_armed(&self) {
        if self.armed.swap(false, Ordering::SeqCst) {
            self.ring();
        }
    }

    fn silence(&self) {
        // The read fails if it has not rung.
        let _ = rustix::io::read(&self.fd, &mut [0; 8]);
    }
}

/// The target's end of a connection.
struct Wire {
    from_host: Receiver<ToTarget>,
    to_host: SyncSender<ToHost>,
    doorbell: Arc<Doorbell>,
}

/// What stands in for a network: the factory, its transport and the hosts share one.
#[derive(Clone, Default)]
struct Switch(Arc<Mutex<Board>>);

#[derive(Default)]
struct Board {
    listeners: HashMap<SocketAddr, (Sender<Wire>, Arc<Doorbell>)>,
    /// What its vetoes count: subsystems on listeners, and namespaces.
    offers: BTreeSet<(SocketAddr, String)>,
    namespaces: BTreeSet<(String, u32)>,
}

impl Factory for Switch {
    fn name(&self) -> &str {
        "inprocess"
    }

    fn default_options(&self) -> Value {
        json!({ "max_namespaces": 16 })
    }

    fn create(&self, options: &Value) -> io::Result<Box<dyn Transport>> {
        refuse_unknown(options, &["max_namespaces"])?;
        let defaults = self.default_options();
        let most = options.get("max_namespaces").unwrap_or(&defaults["max_namespaces"]).clone();
        let max_namespaces = serde_json::from_value(most)?;
        Ok(Box::new(InProcess { switch: self.clone(), max_namespaces }))
    }
}

fn refuse_unknown(options: &Value, known: &[&str]) -> io::Result<()> {
    let mut names = options.as_object().into_iter().flat_map(|object| object.keys());
    let unknown = names.find(|name| !known.contains(&name.as_str()));
    unknown.map_or(Ok(()), |name| Err(io::Error::other(format!("{name:?} is not an option"))))
}

struct InProcess {
    switch: Switch,
    max_namespaces: usize,
}

impl Transport for InProcess {
    fn options(&self) -> Value {
        json!({ "max_namespaces": self.max_namespaces })
    }

    fn limits(&self) -> Limits {
        Limits::new(DEPTH, 8)
    }

    fn listen(&self, at: SocketAddr, options: &Value) -> io::Result<Box<dyn Listener>> {
        refuse_unknown(options, &[])?;
        let ((sender, arrivals), doorbell) = (mpsc::channel(), Doorbell::new()?);
        self.switch.0.lock().unwrap().listeners.insert(at, (sender, doorbell.clone()));
        Ok(Box::new(Door { at, arrivals, doorbell, accepted: 0 }))
    }

    fn group(&self, _cx: &mut Cx<'_>) -> io::Result<Box<dyn Group>> {
        Ok(Box::<Wires>::default())
    }

    fn identify(&self, controller: &mut identify::Controller) {
        controller.ioccsz += IN_CAPSULE_BYTES / 16;
        controller.msdbd = 1;
    }

    fn discovery_entry(&self, _at: SocketAddr, entry: &mut DiscoveryEntry) {
        entry.trtype = trtype::INTRA_HOST;
    }

    /// Two connections in turn go to each group, which keeps a small host on one thread.
    fn best_group(&self, connection: &Connection, connections: &[usize]) -> Option<usize> {
        Some(usize::from(connection.peer.port() / 2) % connections.len())
    }

    fn check_listener(&self, nqn: &str, at: SocketAddr) -> Result<(), String> {
        if !at.ip().is_loopback() {
            return Err(format!("{at} is not in this machine"));
        }
        self.switch.0.lock().unwrap().offers.insert((at, nqn.to_owned()));
        Ok(())
    }

    fn listener_removed(&self, nqn: &str, at: SocketAddr) {
        self.switch.0.lock().unwrap().offers.remove(&(at, nqn.to_owned()));
    }

    fn check_namespace(&self, nqn: &str, nsid: u32, disk: &Info) -> Result<(), String> {
        let namespaces = &mut self.switch.0.lock().unwrap().namespaces;
        if namespaces.len() >= self.max_namespaces {
            return Err(format!("it has no room for {}", disk.description));
        }
        namespaces.insert((nqn.to_owned(), nsid));
        Ok(())
    }

    fn namespace_removed(&self, nqn: &str, nsid: u32) {
        self.switch.0.lock().unwrap().namespaces.remove(&(nqn.to_owned(), nsid));
    }
}

struct Door {
    at: SocketAddr,
    arrivals: Receiver<Wire>,
    doorbell: Arc<Doorbell>,
    accepted: u16,
}

impl AsFd for Door {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.doorbell.fd.as_fd()
    }
}

impl Listener for Door {
    fn address(&self) -> SocketAddr {
        self.at
    }

    fn options(&self) -> Value {
        json!({})
    }

    fn accept(&mut self) -> io::Result<Option<Connection>> {
        self.doorbell.silence();
        let Ok(wire) = self.arrivals.try_recv() else { return Ok(None) };
        // More may wait.
        self.doorbell.ring();
        self.accepted = self.accepted.wrapping_add(1);
        Ok(Some(Connection::new(SocketAddr::new(self.at.ip(), self.accepted), self.at, wire)))
    }
}

/// The connections of one I/O thread.
#[derive(Default)]
struct Wires {
    /// By queue index.
    wires: HashMap<u32, (QueueId, Wire)>,
    fetching: HashMap<RequestId, Request>,
    commands: u64,
    /// Blocks whose protection information it found right as it sent them.
    checked_blocks: usize,
    /// What the core knew of the queue that went last.
    last_removed: Value,
}

impl Wires {
    fn send(&self, cx: &mut Cx<'_>, queue: QueueId, message: ToHost) {
        match self.wires[&queue.index()].1.to_host.try_send(message) {
            Ok(()) => {}
            Err(mpsc::TrySendError::Full(_)) => {
                cx.disconnect_with_error(queue, &"it does not read")
            }
            Err(mpsc::TrySendError::Disconnected(_)) => cx.disconnect(queue),
        }
    }
}

fn describe(queue: &Queue) -> Value {
    let controller = queue.controller().map(|it| {
        json!({
            "id": it.id(),
            "subsystem": it.subsystem_nqn(),
            "host": it.host_nqn(),
            "enabled": it.registers().cc & cc::ENABLE != 0,
        })
    });
    json!({
        "qid": queue.qid(),
        "failed": queue.state() == QueueState::Error,
        "peer": queue.peer_address(),
        "local": queue.local_address(),
        "listener": queue.listen_address().to_string(),
        "controller": controller,
    })
}

impl Group for Wires {
    fn add(&mut self, cx: &mut Cx<'_>, queue: QueueId, connection: Connection) -> io::Result<()> {
        let wire = connection.state.downcast::<Wire>().map_err(|_| io::ErrorKind::InvalidInput)?;
        cx.register(&wire.doorbell.fd, queue.index(), Interest::READ)?;
        self.wires.insert(queue.index(), (queue, *wire));
        Ok(())
    }

    fn remove(&mut self, cx: &mut Cx<'_>, queue: QueueId) {
        self.last_removed = describe(cx.queue(queue));
        let held = self.fetching.extract_if(|_, request| request.queue() == queue);
        held.for_each(|(_, request)| cx.free(request));
        if let Some((_, wire)) = self.wires.remove(&queue.index()) {
            // The host keeps the descriptor open. Removing one that was added cannot fail.
            let _ = cx.deregister(&wire.doorbell.fd);
        }
        cx.removed(queue);
    }

    fn ready(&mut self, _cx: &mut Cx<'_>, token: u32, _event: Event) {
        self.wires.get(&token).inspect(|(_, wire)| wire.doorbell.silence());
    }

    fn poll(&mut self, cx: &mut Cx<'_>) -> bool {
        let mut worked = false;
        for (queue, wire) in self.wires.values() {
            // A bounded batch, so that one host cannot keep the thread.
            for _ in 0..DEPTH {
                match wire.from_host.try_recv() {
                    Ok(ToTarget::Command(command, bytes)) => {
                        let len = command.sgl.length.get();
                        let payload = match bytes.is_empty() {
                            true => Payload::Transferred(len, Leases::Reads),
                            false => Payload::InCapsule(&bytes),
                        };
                        self.commands += u64::from(cx.submit(*queue, &command, payload).is_some());
                    }
                    Ok(ToTarget::Data(id, bytes)) => match self.fetching.remove(&id) {
                        Some(request) if bytes.len() == cx.data(&request).len() => {
                            cx.fetch_in_place(&request, || true);
                            cx.data_mut(&request).write_at(0, &bytes);
                            cx.fetched(request);
                        }
                        Some(request) => cx.fail(request, Status::DATA_TRANSFER_ERROR),
                        // It was aborted.
                        None => {}
                    },
                    Err(TryRecvError::Empty) => break,
                    Err(TryRecvError::Disconnected) => {
                        cx.disconnect(*queue);
                        break;
                    }
                }
                worked = true;
            }
        }
        worked
    }

    fn prepare_sleep(&mut self, cx: &mut Cx<'_>) -> Option<Duration> {
        self.wires.values().for_each(|(_, wire)| wire.doorbell.armed.store(true, Ordering::SeqCst));
        // What came before the arming rang no bell.
        self.poll(cx).then_some(Duration::ZERO)
    }

    fn fetch_data(&mut self, cx: &mut Cx<'_>, request: Request) {
        self.send(cx, request.queue(), ToHost::Fetch(request.id(), cx.command(&request).cid.get()));
        self.fetching.insert(request.id(), request);
    }

    fn abort(&mut self, cx: &mut Cx<'_>, request: RequestId) {
        if let Some(request) = self.fetching.remove(&request) {
            cx.fail(request, Status::ABORT_REQUESTED);
        }
    }

    fn respond(&mut self, cx: &mut Cx<'_>, request: Request, completion: Completion) {
        let mut data = vec![0; cx.data(&request).len()];
        cx.data(&request).read_at(0, &mut data);
        if let Some((protection, tags, block_bytes)) = cx.protection(&request)
            && !tags.has(Tags::ACTION)
        {
            let blocks = data.chunks(block_bytes as usize + protection.format.bytes());
            let is_right = |(index, block): &(u32, &[u8])| {
                let (data, information) = block.split_at(block_bytes as usize);
                protection.format.check(tags, *index, data, information).is_ok()
            };
            self.checked_blocks += (0..).zip(blocks).filter(is_right).count();
        }
        self.send(cx, request.queue(), ToHost::Reply(Reply { completion, data }));
        cx.free(request);
    }

    /// Channels need no batching.
    fn flush(&mut self, _cx: &mut Cx<'_>) {}

    fn statistics(&self) -> Value {
        json!({
            "commands": self.commands,
            "checked_blocks": self.checked_blocks,
            "last_removed": self.last_removed,
        })
    }
}

/// The host's end of a connection.
struct HostEnd {
    to_target: Option<Sender<ToTarget>>,
    from_target: Receiver<ToHost>,
    doorbell: Arc<Doorbell>,
    unsent: Vec<ToTarget>,
    /// By command identifier.
    to_fetch: HashMap<u16, Vec<u8>>,
}

impl Fabric for Switch {
    fn listen(&mut self, target: &Target) -> Address {
        target.register_transport(self.clone()).unwrap();
        target.create_transport("inprocess", &Value::Null).unwrap();
        target.listen(&"inprocess://127.0.0.1:1".parse().unwrap(), &Value::Null).unwrap()
    }

    fn dial(&mut self, address: &Address, depth: u16, _seed: u64) -> Box<dyn Link> {
        let (to_target, from_host) = mpsc::channel();
        let (to_host, from_target) = mpsc::sync_channel(2 * usize::from(depth));
        let doorbell = Doorbell::new().unwrap();
        if let Some((arrivals, bell)) = self.0.lock().unwrap().listeners.get(&address.socket) {
            // If the listener has gone, the wire is dropped, which the host sees as a hang-up.
            let _ = arrivals.send(Wire { from_host, to_host, doorbell: doorbell.clone() });
            bell.ring();
        }
        let (to_target, (unsent, to_fetch)) = (Some(to_target), Default::default());
        Box::new(HostEnd { to_target, from_target, doorbell, unsent, to_fetch })
    }
}

impl Link for HostEnd {
    fn submit(&mut self, mut command: Command, data: Data) {
        command.sgl.length.set(data.sgl_bytes());
        let mut in_capsule = Vec::new();
        match data {
            Data::InCapsule(bytes) => in_capsule = bytes,
            Data::Out(bytes) => drop(self.to_fetch.insert(command.cid.get(), bytes)),
            Data::None | Data::In(_) => {}
        }
        self.unsent.push(ToTarget::Command(command, in_capsule));
    }

    fn send(&mut self) -> bool {
        let Some(to_target) = &self.to_target else { return false };
        let sent = self.unsent.drain(..).flat_map(|message| to_target.send(message)).count();
        if sent > 0 {
            self.doorbell.ring_if_armed();
        }
        sent > 0
    }

    fn receive(&mut self, replies: &mut Vec<Reply>) -> bool {
        match self.from_target.try_recv() {
            Ok(ToHost::Fetch(id, cid)) => {
                self.unsent
                    .push(ToTarget::Data(id, self.to_fetch.remove(&cid).unwrap_or_default()));
            }
            Ok(ToHost::Reply(reply)) => {
                self.to_fetch.remove(&reply.completion.cid.get());
                replies.push(reply);
            }
            Err(TryRecvError::Empty) => return false,
            Err(TryRecvError::Disconnected) => return self.to_target.take().is_some(),
        }
        true
    }

    fn is_closed(&self) -> bool {
        self.to_target.is_none()
    }
}

impl Drop for HostEnd {
    fn drop(&mut self) {
        self.to_target = None;
        self.doorbell.ring();
    }
}

/// Sends a command to a target that runs on threads of its own, and waits for its success.
fn call(link: &mut dyn Link, command: Command, data: Data) -> Result<Reply, Box<dyn Error>> {
    link.submit(command, data);
    let mut replies = Vec::new();
    while replies.is_empty() && !link.is_closed() {
        if !(link.send() | link.receive(&mut replies)) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    let reply = replies.pop().ok_or("the target hung up")?;
    if reply.status().is_success() { Ok(reply) } else { Err(reply.status().into()) }
}

fn main() -> Result<(), Box<dyn Error>> {
    let (target, mut switch) = (Target::start(&Options::default())?, Switch::default());
    let address = switch.listen(&target);
    target.add_subsystem(NQN, &SubsystemOptions::default())?;
    target.allow_any_host(NQN, true)?;
    let disk = Arc::new(MemoryDisk::new(1 << 20, 512)?);
    target.add_namespace(NQN, disk, &NamespaceOptions::default())?;
    target.add_listener(NQN, &address)?;

    let connect = |link: &mut dyn Link, Identity { connect, data }| {
        call(link, connect.into(), Data::InCapsule(data.as_bytes().to_vec()))
    };
    let [mut admin, mut io] = [1, 2].map(|seed| switch.dial(&address, DEPTH, seed));
    let mut identity = Identity::default();
    identity.data.cntlid.set(connect(&mut *admin, identity)?.result().try_into()?);
    call(&mut *admin, property_set(property::CC, cc::ENABLE.into()), Data::None)?;
    connect(&mut *io, identity.queue(1))?;

    let written = b"Longbus ".repeat(1024);
    call(&mut *io, blocks(nvm::WRITE, 0, written.len()), Data::Out(written.clone()))?;
    let read = call(&mut *io, blocks(nvm::READ, 0, written.len()), Data::In(written.len()))?;
    assert!(read.data == written);
    println!("Wrote and read {} bytes at {address}", written.len());
    for (index, group) in target.statistics(std::time::Duration::from_secs(30))?.iter().enumerate()
    {
        println!("Poll group {index}: {}", json!(group.transports));
    }
    Ok(target.shutdown()?)
}

#[cfg(test)]
mod tests {
    use longbus_conformance::{HOST_NQN, Model, Rig, abort};
    use longbus_target::{Error, Protection};
    use longbus_wire::protection::{Format, Guard, Type};

    use super::*;

    longbus_conformance::conformance_tests!(Switch::default());

    #[test]
    fn the_example_runs_on_threads_that_sleep() {
        main().unwrap();
    }

    #[test]
    fn it_reads_the_protection_context_of_a_request() {
        let (mut rig, mut options) = (Rig::new(Switch::default()), NamespaceOptions::default());
        options.protection = Some(Protection::new(Format::new(Type::Two, Guard::Crc64), false));
        let disk = Arc::new(MemoryDisk::new(1 << 20, 4096).unwrap());
        let (nsid, io) = (rig.target.add_namespace(NQN, disk, &options).unwrap(), rig.host().io);
        let command = |opcode, prinfo| {
            let mut command = Command::blocks(opcode, nsid, 5, 2);
            Tags::new(prinfo, 77).apply(&mut command);
            command
        };
        rig.call(io, command(nvm::WRITE, Tags::ACTION), Data::Out(vec![3; 3 * 4096])).ok();
        let checks = Tags::CHECK_GUARD | Tags::CHECK_REFERENCE;
        rig.call(io, command(nvm::READ, checks), Data::In(3 * 4112)).ok();
        // A request for a plain namespace has none, even in the slot that has just had one.
        rig.read(io, 0, 4096);
        let checked = |(_, own): &(String, Value)| own["checked_blocks"].as_u64().unwrap();
        let groups = rig.statistics();
        assert_eq!(groups.iter().flat_map(|it| &it.transports).map(checked).sum::<u64>(), 3);
    }

    #[test]
    fn it_sees_the_state_addresses_and_controller_of_a_queue() {
        let mut rig = Rig::new(Switch::default());
        let host = rig.host();
        rig.hang_up(host.io);
        rig.until(|rig| rig.total(|group| group.queues) == 1);
        let groups = rig.statistics();
        let all = groups.iter().flat_map(|it| &it.transports).map(|(_, own)| &own["last_removed"]);
        let id = host.identity.data.cntlid.get();
        let expected = json!({
            "qid": 1,
            "failed": false,
            "peer": "127.0.0.1:2",
            "local": "127.0.0.1:1",
            "listener": "inprocess://127.0.0.1:1",
            "controller": { "id": id, "subsystem": NQN, "host": HOST_NQN, "enabled": true },
        });
        assert_eq!(all.filter(|it| !it.is_null()).collect::<Vec<_>>(), [&expected]);
    }

    #[test]
    fn it_vetoes_and_hears_of_removals() {
        let switch = Switch::default();
        let mut rig = Rig::new(switch.clone());
        let far = rig.target.listen(&"inprocess://192.0.2.1".parse().unwrap(), &Value::Null);
        assert!(matches!(rig.target.add_listener(NQN, &far.unwrap()), Err(Error::Vetoed { .. })));
        let add = |rig: &Rig| rig.target.add_namespace(NQN, Model::new(512), &Default::default());
        (2..=17).for_each(|nsid| assert_eq!(add(&rig).unwrap(), nsid));
        let veto = add(&rig).unwrap_err().to_string();
        assert_eq!(veto, "transport inprocess refuses: it has no room for model");
        rig.control(|target| target.remove_namespace(NQN, 5)).unwrap();
        assert_eq!(add(&rig).unwrap(), 5);

        assert_eq!(switch.0.lock().unwrap().offers.len(), 1);
        rig.control(|target| target.remove_subsystem(NQN)).unwrap();
        let board = switch.0.lock().unwrap();
        assert!(board.offers.is_empty() && board.namespaces.is_empty());
    }

    #[test]
    fn it_chooses_the_group() {
        let mut rig = Rig::new(Switch::default());
        for _ in 0..3 {
            rig.dial();
        }
        rig.until(|rig| rig.total(|group| group.queues) == 3);
        assert_eq!(rig.statistics().iter().map(|it| it.queues).collect::<Vec<_>>(), [1, 2]);
    }

    #[test]
    fn an_abort_need_not_wait_for_the_data() {
        let mut rig = Rig::new(Switch::default());
        let host = rig.host();
        rig.stall(host.io, true);
        let write = rig.start_write(host.io, 0, &[1; 512]);
        rig.settle();
        assert_eq!(rig.result(host.admin, abort(1, write)), 0);
    }

    #[test]
    fn a_write_goes_straight_into_lent_memory() {
        let mut rig = Rig::new(Switch::default());
        let host = rig.host();
        rig.disk.set(|it| it.lend = true);
        rig.write(host.io, 0, &[1; 512]);
        assert_eq!((rig.disk.commits(), rig.disk.contents(0..512)), (1, vec![1; 512]));
    }
}
