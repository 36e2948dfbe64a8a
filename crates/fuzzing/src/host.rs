//! A target's replies into our NVMe/TCP host.
//!
//! The first message chooses the host's options. A scripted target sends each later one in answer to
//! the host's next PDU. The seeds are recordings of a real target.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread::{self, Scope};
use std::time::Duration;

use longbus_block::MemoryDisk;
use longbus_conformance::tcp::{Tcp, dword};
use longbus_conformance::{Fabric, HOST_NQN, NQN};
use longbus_host::{Controller, Options, Result};
use longbus_target::{NamespaceOptions, SubsystemOptions, Target};
use longbus_wire::Address;
use longbus_wire::fabrics::DISCOVERY_NQN;

use crate::input::{front, pack, unpack};
use crate::{Harness, mutate_bytes};

/// The harness.
pub const HARNESS: Harness = Harness { run, seeds, mutate: mutate_bytes };

const DIGESTS: u8 = 1;
const NO_FLOW_CONTROL: u8 = 2;
const DISCOVERY: u8 = 4;
/// Many inputs leave the host waiting, so it must give up soon.
const IMPATIENCE: Duration = Duration::from_millis(20);
const PATIENCE: Duration = Duration::from_secs(60);

fn run(input: &[u8]) {
    // Any error is a right answer to some input.
    let _ = replay(input, IMPATIENCE);
}

/// All that a host does with a controller.
fn session(address: SocketAddr, flags: u8, timeout: Duration) -> Result<()> {
    let mut options = Options::new();
    (options.host_nqn, options.timeout, options.send_keep_alive) =
        (HOST_NQN.into(), timeout, false);
    (options.header_digest, options.data_digest) = (flags & DIGESTS != 0, flags & DIGESTS != 0);
    (options.disable_flow_control, options.max_in_capsule_bytes) =
        (flags & NO_FLOW_CONTROL != 0, 512);
    let address: Address = format!("tcp://{address}").parse().unwrap();
    if flags & DISCOVERY != 0 {
        return Controller::connect(&address, DISCOVERY_NQN, &options)?.discovery_log().map(drop);
    }
    let mut controller = Controller::connect(&address, NQN, &options)?;
    controller.namespace_ids()?;
    let namespace = controller.namespace(1)?;
    std::hint::black_box((namespace.size_bytes(), controller.max_transfer_bytes()));
    // A subsystem need not report these.
    let _ = controller.ana_groups();
    let mut queue = controller.io_queue(4)?;
    queue.write(&namespace, 0, &[1; 512])?;
    queue.write(&namespace, 1, &[0; 8192])?;
    queue.read(&namespace, 0, &mut [0; 1024])?;
    queue.reservation(&namespace)?;
    controller.reservation_notification()?;
    controller.shutdown()
}

/// Runs a session against a listener whose connections `serve` takes, each on a thread.
fn against(
    (flags, timeout): (u8, Duration),
    serve: impl for<'a> Fn(&'a Scope<'a, '_>, TcpStream) -> io::Result<()> + Sync,
) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let talk = |socket: TcpStream| {
        // An error only says that the host has hung up.
        let _ = socket.set_nodelay(true).and_then(|()| thread::scope(|scope| serve(scope, socket)));
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            for socket in listener.incoming().map_while(io::Result::ok) {
                scope.spawn(move || talk(socket));
            }
        });
        let address = listener.local_addr().unwrap();
        let outcome = std::panic::catch_unwind(|| session(address, flags, timeout));
        rustix::net::shutdown(&listener, rustix::net::Shutdown::Read).unwrap();
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn read_pdu(mut socket: &TcpStream) -> io::Result<Vec<u8>> {
    let mut pdu = vec![0; 8];
    socket.read_exact(&mut pdu)?;
    pdu.resize(dword(&pdu, 4), 0);
    socket.read_exact(&mut pdu[8..]).map(|()| pdu)
}

/// Whether `bytes` end where a PDU does.
fn is_whole(mut bytes: &[u8]) -> bool {
    while bytes.len() >= 8 && (8..=bytes.len()).contains(&dword(bytes, 4)) {
        bytes = &bytes[dword(bytes, 4)..];
    }
    bytes.is_empty()
}

fn replay(input: &[u8], timeout: Duration) -> Result<()> {
    let mut messages = unpack(input).into_iter();
    let ([flags], _) = front(&messages.next().unwrap_or_default());
    let script = Mutex::new(messages);
    against((flags, timeout), |_, mut socket| {
        loop {
            read_pdu(&socket)?;
            let Some(reply) = script.lock().unwrap().next() else { return Ok(()) };
            socket.write_all(&reply)?;
            if !is_whole(&reply) {
                return Ok(());
            }
        }
    })
}

/// Stands between the host and a target, and notes what the target answers to each PDU.
fn record(target: SocketAddr, flags: u8) -> Vec<u8> {
    let script = Arc::new(Mutex::new(vec![vec![flags]]));
    let outcome = against((flags, PATIENCE), |scope, near| {
        let (far, answers) = (TcpStream::connect(target)?, Arc::clone(&script));
        let (mut back, from) = (near.try_clone()?, far.try_clone()?);
        far.set_nodelay(true)?;
        scope.spawn(move || -> io::Result<()> {
            loop {
                let pdu = read_pdu(&from)?;
                answers.lock().unwrap().last_mut().unwrap().extend(&pdu);
                back.write_all(&pdu)?;
            }
        });
        while let Ok(pdu) = read_pdu(&near) {
            script.lock().unwrap().push(Vec::new());
            (&far).write_all(&pdu)?;
        }
        far.shutdown(Shutdown::Both)
    });
    outcome.unwrap();
    pack(&*script.lock().unwrap())
}

fn seeds() -> Vec<Vec<u8>> {
    let target = Target::start(&longbus_target::Options::default()).unwrap();
    let mut open = SubsystemOptions::default();
    open.allow_any_host = true;
    target.add_subsystem(NQN, &open).unwrap();
    let disk = Arc::new(MemoryDisk::new(1 << 20, 512).unwrap());
    target.add_namespace(NQN, disk, &NamespaceOptions::default()).unwrap();
    let address = Tcp::default().listen(&target);
    target.add_listener(NQN, &address).unwrap();
    let seeds = [0, DIGESTS, NO_FLOW_CONTROL, DISCOVERY].map(|flags| record(address.socket, flags));
    target.shutdown().unwrap();
    seeds.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_recordings_satisfy_the_host_and_their_mutations_harm_nothing() {
        seeds().iter().for_each(|seed| replay(seed, PATIENCE).unwrap());
        HARNESS.run_seeded(150);
    }
}
