//! A veth pair: `near` in the test's namespace, `far` in another.

use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::process::{self, Command};
use std::thread;
use std::time::{Duration, Instant};

pub use longbus_testing::eventually;
use longbus_vi::{
    Buffer, Discard, Domain, DomainOptions, Event, Mac, Mode, SendError, UdpHeaders, Vi, ViOptions,
};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

pub const NEAR: Mac = Mac([2, 0, 0, 0, 0, 1]);
pub const FAR: Mac = Mac([2, 0, 0, 0, 0, 2]);
/// Every mode that veth has.
pub const MODES: [Mode; 3] = [Mode::Native, Mode::Generic, Mode::Packet];
pub const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Lab {
    far: File,
}

fn enter_new_namespace() -> File {
    // SAFETY: only the network namespace is unshared, not the descriptor table.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }.expect("this test needs root");
    File::open("/proc/thread-self/ns/net").unwrap()
}

/// Runs a command in the calling thread's namespace, and returns what it printed.
pub fn run(line: &str) -> String {
    let mut words = line.split_whitespace();
    let output = Command::new(words.next().unwrap()).args(words).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

impl Lab {
    /// Moves the calling thread into a new namespace. `settings` apply to both ends.
    pub fn new(settings: &str) -> Self {
        println!("a new pair: {settings}");
        let lab = Self { far: enter_new_namespace() };
        enter_new_namespace();
        lab.add_pair("near", "far", settings);
        lab
    }

    pub fn add_pair(&self, near: &str, far: &str, settings: &str) {
        let namespace = format!("/proc/{}/fd/{}", process::id(), self.far.as_raw_fd());
        run(&format!(
            "ip link add {near} address {NEAR} {settings} type veth \
             peer name {far} address {FAR} {settings} netns {namespace}"
        ));
        // Without a link-local address, IPv6 sends nothing of its own accord.
        let raise = |name| {
            run(&format!("ip link set {name} addrgenmode none"));
            run(&format!("ip link set {name} up"))
        };
        raise(near);
        self.far(|| raise(far));
    }

    /// Gives the ends 192.0.2.1 and .2, and 2001:db8::1 and ::2.
    pub fn add_addresses(&self) {
        let add = |name, host| {
            run(&format!("ip address add 192.0.2.{host}/24 dev {name}"));
            run(&format!("ip address add 2001:db8::{host}/64 dev {name} nodad"))
        };
        add("near", 1);
        self.far(|| add("far", 2));
    }

    /// Runs `work` in the far namespace. Sockets that it opens stay there.
    pub fn far<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let there = || {
            let network = Some(LinkNameSpaceType::Network);
            rustix::thread::move_into_link_name_space(self.far.as_fd(), network).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(there).join().unwrap())
    }

    /// A sender on the far end.
    pub fn injector(&self) -> Vi {
        self.far(|| vi(&open("far", Mode::Packet), 0, 512))
    }
}

pub fn options(mode: Mode) -> DomainOptions {
    println!("mode {mode}");
    let mut options = DomainOptions::default();
    options.mode = Some(mode);
    options
}

pub fn open(name: &str, mode: Mode) -> Domain {
    Domain::open(name, &options(mode)).unwrap()
}

pub fn rings(receive: usize, transmit: usize) -> ViOptions {
    let mut options = ViOptions::default();
    options.receive_ring = Some(receive);
    options.transmit_ring = Some(transmit);
    options
}

/// A virtual interface whose receive ring is full.
pub fn vi(domain: &Domain, receive: usize, transmit: usize) -> Vi {
    filled(domain, &rings(receive, transmit))
}

pub fn filled(domain: &Domain, options: &ViOptions) -> Vi {
    let mut vi = domain.vi(options).unwrap();
    while vi.receive_space() > 0 {
        vi.receive_post(domain.memory().alloc().unwrap()).unwrap();
    }
    vi
}

/// A virtual interface that receives whatever no other filter takes.
pub fn catch_all(domain: &Domain, receive: usize) -> Vi {
    let mut vi = vi(domain, receive, 0);
    for filter in ["unicast", "multicast"] {
        vi.add_filter(filter.parse().unwrap()).unwrap();
    }
    vi
}

/// A datagram from port 7 of the far end.
pub fn udp(mac: Mac, vlan: Option<u16>, to: &str, payload: &[u8]) -> Vec<u8> {
    let to: SocketAddr = to.parse().unwrap();
    let from = if to.is_ipv4() { "192.0.2.2:7" } else { "[2001:db8::2]:7" }.parse().unwrap();
    let headers = UdpHeaders::new((FAR, from), (mac, to)).unwrap().with_vlan(vlan).unwrap();
    let mut frame = [&vec![0; headers.bytes()], payload].concat();
    headers.write(&mut frame);
    frame
}

/// A datagram for the near end that carries a number.
pub fn numbered(number: usize) -> Vec<u8> {
    udp(NEAR, None, "192.0.2.1:9", &number.to_be_bytes())
}

pub fn buffer(vi: &Vi, bytes: &[u8]) -> Buffer {
    let mut buffer = vi.domain().memory().alloc().unwrap();
    buffer.assign(bytes);
    buffer
}

/// Waits on the descriptor, and polls one frame at a time, until there are events.
pub fn next_events(vi: &mut Vi) -> Vec<Event> {
    let mut events = Vec::new();
    let deadline = Instant::now() + TIMEOUT;
    while events.is_empty() {
        assert!(vi.wait(TIMEOUT).unwrap() && Instant::now() < deadline, "{vi:?} has no event");
        vi.poll(&mut events, 1);
    }
    events
}

/// Waits until the transmit ring is empty, and returns each buffer's id and fate.
pub fn finish_sending(vi: &mut Vi) -> Vec<(u64, Option<SendError>)> {
    let mut fates = Vec::new();
    while vi.transmit_fill_level() > 0 {
        for event in next_events(vi) {
            let (bundle, fate) = match event {
                Event::Sent(bundle) => (bundle, None),
                Event::SendFailed(bundle, error) => (bundle, Some(error)),
                other => panic!("{other:?}"),
            };
            fates.extend(vi.unbundle(bundle).map(|buffer| (buffer.id(), fate)));
        }
    }
    fates
}

pub fn send(vi: &mut Vi, frame: &[u8]) {
    let mut buffers = frame.chunks(2048).map(|piece| buffer(vi, piece)).collect();
    vi.transmitv(&mut buffers).unwrap();
    assert!(finish_sending(vi).iter().all(|(_, fate)| fate.is_none()));
}

/// The next frame and its verdict. Its buffers are posted again.
pub fn receive(vi: &mut Vi) -> (Vec<u8>, Option<Discard>) {
    let mut frame = Vec::new();
    let mut verdict = None;
    let events = next_events(vi);
    for (left, event) in (0..events.len()).rev().zip(events) {
        let (buffer, more, reason) = match event {
            Event::Received { buffer, more, .. } => (buffer, more, None),
            Event::Discarded { buffer, more, reason, .. } => (buffer, more, Some(reason)),
            other => panic!("{other:?}"),
        };
        assert_eq!(more, left > 0);
        frame.extend_from_slice(&buffer);
        verdict = reason;
        vi.receive_post(buffer).unwrap();
    }
    (frame, verdict)
}

/// On veth a frame has arrived by the time its sender's system call returns, unless the kernel is
/// overloaded; tests that must not miss a stray one also count frames at the end.
#[track_caller]
pub fn assert_silent(vi: &mut Vi) {
    let mut events = Vec::new();
    assert_eq!(vi.poll(&mut events, 64), 0, "{vi:?}: {events:?}");
}
