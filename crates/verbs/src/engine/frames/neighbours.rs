//! Where frames for each peer go, kept in step with the kernel's tables.
//!
//! Only the peers of queue pairs and address handles are listed, so no packet makes the table grow.
//! Asking the kernel can wait for its locks, so a lane only ever reads a finished copy.

use std::collections::HashMap;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use longbus_vi::Mac;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::netlink::Netlink;
use crate::Result;
use crate::engine::interface;
use crate::engine::signal::Signal;
use crate::engine::socket::Local;
use crate::event::{lock, sleep_on};

/// Refreshing pauses for this many times as long as it took, however often the tables change.
const REST_FACTOR: u32 = 20;
const LONGEST_REST: Duration = Duration::from_secs(1);
/// `RTNLGRP_IPV6_RULE` has no mask in the C headers.
const RTMGRP_IPV6_RULE: i32 = 1 << 18;

/// The next hop of each peer that frames can reach.
type Hops = Arc<HashMap<IpAddr, Mac>>;

struct Resolver {
    netlink: Netlink,
    /// How many holds each peer has.
    peers: HashMap<IpAddr, usize>,
}

pub struct Neighbours {
    local: Local,
    resolver: Mutex<Resolver>,
    hops: Mutex<Hops>,
    /// Counts the changes to `hops`.
    version: AtomicU64,
    changes: OwnedFd,
    stop: Signal,
}

impl Neighbours {
    pub fn new(local: Local) -> Result<Arc<Self>> {
        let routes = libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV6_ROUTE;
        let rules = libc::RTMGRP_IPV4_RULE | RTMGRP_IPV6_RULE;
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_NEIGH | routes | rules;
        Ok(Arc::new(Self {
            local,
            resolver: Mutex::new(Resolver { netlink: Netlink::new()?, peers: HashMap::new() }),
            hops: Mutex::default(),
            version: AtomicU64::new(0),
            changes: interface::netlink_socket(groups)?,
            stop: Signal::new()?,
        }))
    }

    /// Lists `peer` for as long as the result lives.
    pub fn hold(self: &Arc<Self>, peer: IpAddr) -> Hold {
        let Resolver { netlink, peers } = &mut *lock(&self.resolver);
        let holds = peers.entry(peer).or_default();
        *holds += 1;
        if *holds == 1 {
            self.set(peer, self.resolve(netlink, peer));
        }
        Hold { neighbours: Arc::clone(self), peer }
    }

    fn resolve(&self, netlink: &mut Netlink, peer: IpAddr) -> Option<Mac> {
        let Local { address, interface } = self.local;
        let hop = netlink.next_hop(address, peer, interface)?;
        netlink.neighbour(hop, interface)
    }

    /// The caller holds the resolver's lock.
    fn set(&self, peer: IpAddr, hop: Option<Mac>) {
        let mut hops = lock(&self.hops);
        if hops.get(&peer) != hop.as_ref() {
            let hops = Arc::make_mut(&mut hops);
            match hop {
                Some(mac) => hops.insert(peer, mac),
                None => hops.remove(&peer),
            };
            self.version.fetch_add(1, Ordering::Release);
        }
    }

    /// The body of the thread that follows the kernel's changes.
    pub fn run(&self) {
        let mut fds =
            [PollFd::new(&self.stop, PollFlags::IN), PollFd::new(&self.changes, PollFlags::IN)];
        while fds[0].revents().is_empty() {
            // What changed does not matter, nor that the socket overflowed.
            while let Ok(_) | Err(Errno::NOBUFS) = rustix::io::read(&self.changes, &mut [0; 1]) {}
            let start = Instant::now();
            self.refresh();
            let rest = (start.elapsed() * REST_FACTOR).min(LONGEST_REST);
            // After a failure to sleep, the next round is merely early.
            let _ = sleep_on(&mut fds[..1], Some(Instant::now() + rest));
            let _ = sleep_on(&mut fds, None);
        }
    }

    fn refresh(&self) {
        let listed: Vec<_> = lock(&self.resolver).peers.keys().copied().collect();
        for peer in listed {
            let Resolver { netlink, peers } = &mut *lock(&self.resolver);
            if peers.contains_key(&peer) {
                self.set(peer, self.resolve(netlink, peer));
            }
        }
    }

    pub fn stop(&self) {
        self.stop.raise();
    }
}

/// Keeps a peer listed.
pub struct Hold {
    neighbours: Arc<Neighbours>,
    peer: IpAddr,
}

impl Drop for Hold {
    fn drop(&mut self) {
        let peers = &mut lock(&self.neighbours.resolver).peers;
        let holds = peers.get_mut(&self.peer).expect("a held peer is listed");
        *holds -= 1;
        if *holds == 0 {
            peers.remove(&self.peer);
            self.neighbours.set(self.peer, None);
        }
    }
}

/// One lane's copy of the table.
pub struct View {
    neighbours: Arc<Neighbours>,
    hops: Hops,
    version: u64,
}

impl View {
    pub fn new(neighbours: &Arc<Neighbours>) -> Self {
        Self { neighbours: Arc::clone(neighbours), hops: Hops::default(), version: 0 }
    }

    /// Takes up the latest changes.
    #[inline]
    pub fn update(&mut self) {
        let version = self.neighbours.version.load(Ordering::Acquire);
        if std::mem::replace(&mut self.version, version) != version {
            self.hops = Arc::clone(&lock(&self.neighbours.hops));
        }
    }

    #[inline]
    pub fn next_hop(&self, peer: IpAddr) -> Option<Mac> {
        self.hops.get(&peer).copied()
    }
}
